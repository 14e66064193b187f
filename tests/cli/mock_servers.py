"""Servers on loopback that answer as the real ones do, from jaxref's own float32 path."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from scipy.special import log_softmax

import jaxref
from tests.cli.mock_replies import REPLIES, Answer, complaint
from tests.tiny import model_of

WORDS = "Nobody counted the blue boats."
LENGTHS = 128, 768  # every sequence is padded to one of these, so few programs serve them all
LETTERS = np.arange(97, 123)
LISTINGS = {"ollama": {"owned_by": "library"}, "llama-cpp-python": {"owned_by": "me"}, "mlx-lm": {}}
LISTINGS["transformers"] = {"owned_by": "local", "status": {"value": "loaded"}}
PATHS = {"llamacpp": ("/completion", "/v1/chat/completions"), "ollama": ("/api/generate", "/api/chat")}


@contextlib.contextmanager
def serving(answer):
    """`answer(handler, body)` gives a status and a JSON value, or None if it has replied by itself. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if found := answer(self, json.loads(body or "null")):
                self.send_response(found[0])
                self.end_headers()
                self.wfile.write(json.dumps(found[1]).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def logits_of(tokens):
    model, length = model_of("llama"), next(each for each in LENGTHS if each >= len(tokens))
    state = jaxref.init_state(model.spec, capacity=length, dtype=np.float32)
    padded = np.pad(tokens, (0, length - len(tokens)))[None]
    return np.asarray(jaxref.forward(model, state, padded).logits)[0, : len(tokens)]


class Engine:
    """`fault` names the exercise in which it misreads a token. `sampling` is what it applies unless a request says."""

    block, states_cache = 4, True  # of its cache. A block of None is no cache
    greedy_rank, most_listed, drafts = 0, 20, False
    sampled = None  # the tokens that it generates, unless it is asked for the likeliest

    def spoil(self, reply):
        """May change a reply in place."""

    def disturb(self, logits, prompt):
        return logits

    def spell(self, token):
        return bytes([token])

    def tokenise(self, text):
        return list(text.encode())

    def render(self, messages):
        turns = [[1, *self.tokenise(f"{each['role']}\n{each['content']}"), 2, 10] for each in messages]
        return [token for turn in turns for token in turn] + [1, *b"assistant\n"]

    def __init__(self, kind, fault=None, processes=False, sampling=None, **attributes):
        self.kind, self.fault, self.processes, self.sampling = kind, fault, processes, sampling or {}
        self.asked, self.refused, self.earlier, self.lock = [], [], [], threading.Lock()
        self.crowd = threading.Barrier(3)
        vars(self).update(attributes)

    def __call__(self, handler, body):
        self.asked.append((path := handler.path, handler.headers.get("Authorization")))
        if path == "/v1/models":
            return 200, {"data": [{"id": "tiny", "created": 0} | LISTINGS.get(self.kind, {"owned_by": self.kind})]}
        if path == "/api/version" and self.kind == "ollama":
            return 200, {"version": "0.24.0"}
        if path == "/tokenize" and self.kind in ("llamacpp", "vllm", "sglang"):
            return 200, {"tokens": self.tokenise(body.get("content") or body["prompt"])}
        if path not in PATHS.get(self.kind, ("/v1/completions", "/v1/chat/completions")):
            return 404, {"detail": "Not Found"}
        if refusal := complaint(self.kind, body, self.most_listed):
            self.refused.append(refusal)
            return refusal[0], {"error": refusal[1]}
        return 200, self.reply(body)

    def reply(self, body):
        body = body | body.get("options", {})
        prompt = self.render(body["messages"]) if "messages" in body else body["prompt"]
        prompt = self.tokenise(prompt) if isinstance(prompt, str) else prompt
        count = body.get("n_predict") or body.get("num_predict") or body["max_tokens"]
        with self.lock:
            shared = max((in_common(each, prompt) for each in self.earlier), default=0)
            reuses = self.block and body.get("cache_prompt", True) and not body.get("echo")
            cached = shared // self.block * self.block if reuses else 0
            crowded = self.fault == "together" and bool(self.earlier) and not shared and count > 1
            self.earlier.append(prompt)
        if crowded:
            self.crowd.wait(30)  # which breaks unless the requests really come together
        misread = {"prefill": 5, "decoding": len(prompt) + 3, "prefix": cached and 2, "together": crowded and 2}

        def logits_after(tokens):
            logits = logits_of([token ^ (at == (misread.get(self.fault) or -1)) for at, token in enumerate(tokens)])
            return self.disturb(logits, prompt)

        settings = (body if self.processes else {}) | self.sampling
        tokens = prompt + (self.sampled or np.random.default_rng(len(prompt)).choice(LETTERS, count).tolist())[:count]
        if body.get("temperature") == 0:
            tokens, settings = list(prompt), self.sampling
            for _ in range(count):
                tokens.append(int(np.argsort(-logits_after(tokens)[-1])[self.greedy_rank]))
        listed = int(body.get("n_probs") or body.get("top_logprobs") or body.get("logprobs") or 0)
        rows = [
            row_of(logits, listed, **(settings if at >= len(prompt) - 1 else {}))
            for at, logits in enumerate(logits_after(tokens)[:-1])
        ]
        answer = Answer(body, tokens, len(prompt), rows, cached if self.states_cache else None, self.spell, self.drafts)
        reply = REPLIES[self.kind](answer)
        return self.spoil(reply) or reply


def in_common(one, other):
    length = min(len(one), len(other))
    return next((at for at in range(length) if one[at] != other[at]), length)


def row_of(logits, listed, /, temperature=1.0, top_k=0, **_):
    """The log-probabilities of the whole vocabulary, and the ids of the likeliest."""
    order = np.argsort(-logits)[: top_k if top_k > 0 else None]
    values = np.full(len(logits), -9999.0)
    values[order] = log_softmax(logits[order] / np.float32(temperature))
    return values.tolist(), order[:listed].tolist()
