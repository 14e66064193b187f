"""As much of the hub as a download needs, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

REPOSITORY = "owner/repo"
LISTING = "(listing)"  # in place of a file's name


class MockHub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        self.requests = []  # (method, file, whether for a range)
        self.refusal = None  # (status, error code)
        self.mishaps = {}  # for a (method, file), the statuses that answer its next requests
        self.honours_ranges = self.explains_absence = True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def commit(self, files, branch="main"):
        self.branches[branch] = f"{len(self.commits) + 1:040x}"
        self.commits[self.branches[branch]] = files

    def downloads(self):
        return sorted(
            file for verb, file, partial in self.requests if verb == "GET" and not partial and file != LISTING
        )

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that has enough of a file hangs up."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, found = self.server, re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path)
        listed = re.fullmatch(r"/api/models/([^/]+/[^/]+)", self.path)
        if not found and not listed:
            return self.reply(404, {})
        repository, revision, file = map(unquote, found.groups()) if found else (listed[1], "main", LISTING)
        hub.requests.append((self.command, file, "Range" in self.headers))
        commit = hub.branches.get(revision, revision)
        if statuses := hub.mishaps.get((self.command, file)):
            return self.reply(statuses.pop(0), {})
        if hub.refusal:
            return self.reply(hub.refusal[0], {"X-Error-Code": hub.refusal[1]})
        if repository != REPOSITORY:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if listed:
            return self.reply(
                200, {}, json.dumps({"siblings": [{"rfilename": n} for n in hub.commits[commit]]}).encode()
            )
        if (data := hub.commits[commit].get(file)) is None:
            return self.reply(
                404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit} if hub.explains_absence else {}
            )
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if hub.honours_ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.reply(206, headers, data[int(span[1]) : int(span[2]) + 1])
        return self.reply(200, headers, data)

    do_HEAD = do_GET

    def reply(self, status, headers, data=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(data))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)
