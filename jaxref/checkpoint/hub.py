"""Repositories on the Hugging Face hub. A file is fetched when it is asked for, and not before."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub as hub
import numpy as np
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from jaxref.checkpoint.files import File, LocalFile, require_bytes
from jaxref.checkpoint.folders import Folder
from jaxref.errors import CheckpointError


@contextlib.contextmanager
def _plain_failures(repository: str) -> Iterator[None]:
    """One message for whatever the client raises, in place of its log of retries."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    except (errors.RemoteEntryNotFoundError, CheckpointError):
        raise
    except errors.GatedRepoError:
        raise CheckpointError(f"{repository} is gated: accept its terms on the hub, then run `hf auth login`") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise CheckpointError(f"{repository} is neither a local path nor a model that the hub will show you") from None
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        cause = str(error.__cause__ or error).strip().splitlines() or [type(error).__name__]
        raise CheckpointError(
            f"{repository} is not a local path, and the hub cannot be reached or refused it ({cause[0]})"
        ) from None
    finally:
        logger.setLevel(level)


class HubFolder(Folder):
    """With `headers_only`, weights that are not in the local cache are read in place, a range at a time."""

    def __init__(self, repository: str, revision: str | None = None, *, headers_only: bool = False) -> None:
        self.repository, self.revision, self._headers_only = repository, revision, headers_only
        self._snapshot: Path | None = None

    def __str__(self) -> str:
        return self.repository

    def find(self, name: str) -> File | None:
        try:
            with _plain_failures(self.repository):
                path = Path(hub.hf_hub_download(self.repository, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except CheckpointError:
            if self._known_absent(name):
                return None
            raise
        # Later files come from the same commit, even if the repository moves on meanwhile.
        self._snapshot = path.parents[len(Path(name).parts) - 1]
        self.revision = self._snapshot.name
        return LocalFile(path)

    def _cached(self, name: str) -> object:
        with _plain_failures(self.repository):
            return hub.try_to_load_from_cache(self.repository, name, revision=self.revision)

    def _known_absent(self, name: str) -> bool:
        """Without a hub, the cache stands for the repository: it noted the file's absence, or holds shards instead."""
        sharded = self._snapshot is not None and (self._snapshot / f"{name}.index.json").exists()
        return sharded or not isinstance(self._cached(name), str | None)

    def weights(self, name: str) -> File | None:
        if not self._headers_only or isinstance(self._cached(name), str):
            return self.find(name)
        return self._remote(name)

    def has(self, name: str) -> bool:
        return self._remote(name) is not None

    def _remote(self, name: str) -> File | None:
        try:
            with _plain_failures(self.repository):
                url = hub.hf_hub_url(self.repository, name, revision=self.revision)
                return RemoteFile(f"{self.repository}:{name}", url, hub.get_hf_file_metadata(url).size or 0)
        except errors.RemoteEntryNotFoundError:
            return None


class RemoteFile:
    def __init__(self, name: str, url: str, size: int) -> None:
        self.name, self.size, self._url = name, size, url

    def read(self, offset: int, size: int) -> np.ndarray:
        require_bytes(self, offset + size)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}"}
        data = bytearray()
        with (
            _plain_failures(self.name),
            get_session().stream("GET", self._url, headers=headers, follow_redirects=True, timeout=60) as response,
        ):
            hf_raise_for_status(response)
            skipped = 0 if response.status_code == 206 else offset  # a mirror may ignore the range
            for piece in response.iter_bytes():
                data += piece
                if len(data) >= skipped + size:
                    return np.frombuffer(data, np.uint8, size, skipped)
        raise CheckpointError(f"the hub sent too few bytes of {self.name}")
