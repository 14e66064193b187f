"""Repositories on the Hugging Face hub. The local cache is asked first, and a file is fetched only when needed.

A request that fails is tried again by the rules of `hf_hub_download`, and is then an error.
"""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
import numpy as np
from huggingface_hub import constants, errors
from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
    validate_repo_id,
)

from jaxref.checkpoint.files import File, LocalFile, require_bytes
from jaxref.checkpoint.folders import Folder
from jaxref.errors import CheckpointError

TIMEOUT = 60  # seconds without a byte
OFFLINE = "cannot be fetched from the hub, since HF_HUB_OFFLINE is set"


@contextlib.contextmanager
def _plain_failures(name: str) -> Iterator[None]:
    """One message for whatever the client raises, in place of its log of retries."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    except CheckpointError:
        raise
    except errors.GatedRepoError:
        raise CheckpointError(f"{name} is gated: accept its terms on the hub, then run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{name} has no such revision on the hub") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise CheckpointError(f"{name} is neither a local path nor a model that the hub will show you") from None
    except errors.OfflineModeIsEnabled:
        raise CheckpointError(f"{name} {OFFLINE}") from None
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        cause = str(error.__cause__ or error).strip().splitlines() or [type(error).__name__]
        raise CheckpointError(
            f"{name} cannot be fetched: the hub cannot be reached, or failed ({cause[0]}). "
            "Try again, or set HF_HUB_OFFLINE=1 to use only the files that are cached"
        ) from None
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    """Ends quietly if the file does not exist. The hub says so in a header; a mirror may give only the status."""
    try:
        yield
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        answer = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        response = answer.response if isinstance(answer, errors.HfHubHTTPError) else None
        # A 404 to the download that follows is about a file that the hub has just said is there.
        not_found = response is not None and (response.request.method, response.status_code) == ("HEAD", 404)
        if not not_found or isinstance(answer, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            raise


class HubFolder(Folder):
    """The first file found fixes the commit, so that a repository that moves on cannot give a mix of two models.

    With `headers_only`, weights that are not in the cache are read in place, a range at a time.
    """

    def __init__(
        self, repository: str, revision: str | None = None, *, subfolder: str = "", headers_only: bool = False
    ) -> None:
        self.repository, self.revision = repository, revision
        self._subfolder, self._headers_only = PurePosixPath(subfolder), headers_only
        self._pinned = False

    def __str__(self) -> str:
        name = str(self.repository / self._subfolder)
        return f"the cached part of {name} (the rest {OFFLINE})" if hub.is_offline_mode() else name

    def find(self, name: str) -> File | None:
        path = self._cached(name)
        if not isinstance(path, str):
            path = None if self._known_absent(name) else self._download(name)
        if path is None:
            return None
        self.revision, self._pinned = Path(path).parents[len((self._subfolder / name).parts) - 1].name, True
        return LocalFile(Path(path))

    def settle(self, *names: str) -> None:
        if cached := [name for name in names if isinstance(self._cached(name), str)]:
            self.find(cached[0])

    def weights(self, name: str) -> File | None:
        if not self._headers_only or isinstance(self._cached(name), str):
            return self.find(name)
        return None if self._known_absent(name) else self._remote(name)

    def has(self, name: str) -> bool:
        return isinstance(self._cached(name), str) or self._remote(name) is not None

    def _cached(self, name: str) -> object:
        """A path; None if the cache knows nothing; or the client's mark for a file that the commit lacks."""
        with _plain_failures(self.repository):
            return hub.try_to_load_from_cache(self.repository, str(self._subfolder / name), revision=self.revision)

    def _known_absent(self, name: str) -> bool:
        """The cache noted the file's absence, or holds shards instead. A branch may have gained the file since."""
        return self._pinned and (self._cached(name) is not None or isinstance(self._cached(f"{name}.index.json"), str))

    def _download(self, name: str) -> str | None:
        if self._may_ask():
            with _plain_failures(self.repository), _unless_absent():
                return hub.hf_hub_download(self.repository, str(self._subfolder / name), revision=self.revision)
        return None

    def _remote(self, name: str) -> File | None:
        name = str(self._subfolder / name)
        if self._may_ask():
            with _plain_failures(self.repository), _unless_absent():
                url = hub.hf_hub_url(self.repository, name, revision=self.revision)
                found = hub.get_hf_file_metadata(url, retry_on_errors=True)
                url = hub.hf_hub_url(self.repository, name, revision=found.commit_hash or self.revision)
                return RemoteFile(f"{self.repository}:{name}", url, found.size or 0)
        return None

    def _may_ask(self) -> bool:
        """Only on the user's word does the cache stand for the repository. A hub that fails proves no file absent."""
        if hub.is_offline_mode() and not self._pinned:
            raise CheckpointError(f"{self.repository} {OFFLINE}")
        return not hub.is_offline_mode()


def list_files(repository: str) -> list[str]:
    """The paths on the main branch. In offline mode, those that the cache has."""
    with _plain_failures(repository):
        validate_repo_id(repository)
        if hub.is_offline_mode():
            return _cached_files(repository)
        url = f"{constants.ENDPOINT}/api/models/{repository}"
        response = http_backoff("GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=TIMEOUT)
        hf_raise_for_status(response)
        return [sibling["rfilename"] for sibling in response.json()["siblings"]]


def _cached_files(repository: str) -> list[str]:
    cached = hub.scan_cache_dir(constants.HF_HUB_CACHE).repos if Path(constants.HF_HUB_CACHE).is_dir() else ()
    for each in cached:
        if (each.repo_type, each.repo_id) == ("model", repository) and (main := each.refs.get("main")):
            return [file.file_path.relative_to(main.snapshot_path).as_posix() for file in main.files]
    raise CheckpointError(f"{repository} {OFFLINE}")


class RemoteFile:
    def __init__(self, name: str, url: str, size: int) -> None:
        self.name, self.size, self._url = name, size, url

    def read(self, offset: int, size: int) -> np.ndarray:
        require_bytes(self, offset + size)
        if size == 0:  # a range cannot be empty
            return np.zeros(0, np.uint8)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        request = http_stream_backoff("GET", self._url, headers=headers, follow_redirects=True, timeout=TIMEOUT)
        data = bytearray()
        with _plain_failures(self.name), request as response:
            hf_raise_for_status(response)
            unwanted = 0 if response.status_code == 206 else offset  # a mirror may ignore the range
            for piece in response.iter_bytes():
                data += piece[unwanted:]
                unwanted = max(0, unwanted - len(piece))
                if len(data) >= size:
                    return np.frombuffer(data, np.uint8, size)
        raise CheckpointError(f"the hub sent too few bytes of {self.name}")
