"""Writes files whole or not at all, and never over what the same run reads."""

import contextlib
import json
import math
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from jaxref.errors import InputError

FileName = str | os.PathLike[str]
Identity = tuple[int, int]  # a device and an inode, which all the names of one file share
FORMAT_SUFFIX = re.compile(
    r"\.(np[yz]|safetensors|gguf|pth?|pkl|h5|hdf5|parquet|arrow|jsonl?|[ct]sv|txt|md|html?|pdf|png|svg|zip|tar|gz|bz2|xz|zst)"
)


def require_suffix(path: Path, *own: str) -> None:
    """Refuses a name that promises another format than the file would have. Other suffixes promise nothing."""
    if FORMAT_SUFFIX.fullmatch(suffix := path.suffix.lower()) and suffix not in own:
        raise InputError(f"cannot write {path}: it would not be a {suffix} file. End its name in {' or '.join(own)}")


def writable(path: Path) -> Path:
    """Checks, before long work, that `path` can be written. A symbolic link is followed, not replaced."""
    target = _resolved(path)
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: its folder does not exist")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is read-only")
    return target


def require_apart(outputs: Iterable[FileName], inputs: Iterable[FileName], stream: IO[Any] | None = None) -> None:
    """Refuses an output that is an input, the file behind the input `stream`, or another output, under any name.

    A folder, on either side, stands for all that it holds or will hold. Standard output counts as an output.
    """
    taken = [_Place(f"the input {name}", name) for name in inputs]
    streams = {"the file on standard input": stream, "the file that standard output goes to": sys.stdout}
    for name in outputs:
        place = _Place(f"the output {name}", name)
        clashes = [other.label for other in taken if place.overlaps(other)]
        clashes += [label for label, each in streams.items() if _behind(each) in place.files]
        if clashes:
            raise InputError(f"cannot write {name}: that would overwrite {clashes[0]}")
        taken.append(place)


@contextlib.contextmanager
def locked(path: Path, busy: str, name: FileName | None = None) -> Iterator[None]:
    """Makes a folder and holds it, or refuses with `busy`. The lock goes with the process, however that ends."""
    import fcntl  # which Windows lacks, and nothing else here needs

    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        except OSError as error:
            reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"cannot write to {name or path}: {reason}") from None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(busy) from None
        except OSError:
            pass  # some network file systems have no locks
        yield


class _Place:
    def __init__(self, label: str, name: FileName) -> None:
        self.label, self.path = label, _resolved(name)
        held = (os.path.join(folder, file) for folder, _, files in os.walk(self.path) for file in files)
        self.files = {identity for file in (str(self.path), *held) if (identity := _identity(file))}

    def overlaps(self, other: "_Place") -> bool:
        return self._holds(other) or other._holds(self) or not self.files.isdisjoint(other.files)

    def _holds(self, other: "_Place") -> bool:
        return other.path.is_relative_to(self.path) and not os.path.isfile(self.path)


def _resolved(name: FileName) -> Path:
    return Path(os.path.realpath(os.path.expanduser(name)))


def _identity(file: FileName | int) -> Identity | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _behind(stream: IO[Any] | None) -> Identity | None:
    try:
        return None if stream is None else _identity(stream.fileno())
    except (AttributeError, OSError, ValueError):  # a notebook's stream, or a closed one
        return None


@contextlib.contextmanager
def writing(what: FileName, kept: str = "") -> Iterator[None]:
    """The error of a full disk does not say which file was being written, so this does."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {what}: {error.strerror or error}. {kept}".rstrip(". ")) from None


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` only if the block ends well."""
    target = writable(path)
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with writing(path):
            yield partial
            with open(partial, "rb") as written:
                os.fsync(written.fileno())
            os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: FileName) -> Iterator[Path]:
    """Yields a folder to fill, which appears at `path` only if the block ends well. It replaces no file."""
    target = _resolved(path)
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        with writing(path):
            if target.exists() and (not target.is_dir() or any(target.iterdir())):
                raise InputError(f"cannot write {path}: it exists, and is not an empty folder")
            if target == Path.cwd():
                raise InputError(f"cannot write {path}: it is the current folder, so name a new one")
            partial.mkdir(parents=True)
            yield partial
            for file in filter(Path.is_file, partial.rglob("*")):
                with open(file, "rb") as written:
                    os.fsync(written.fileno())
            os.replace(partial, target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def sort_metadata(path: Path) -> None:
    """The safetensors library writes metadata in a random order. Once it is sorted, equal contents are equal bytes."""
    with open(path, "r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(text) <= size
        file.seek(8)
        file.write(text.ljust(size))


def as_json(content: Mapping[str, Any], indent: int | None = 2) -> str:
    """JSON that any parser reads: a number that is not finite is null."""
    return json.dumps(_finite(content), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
