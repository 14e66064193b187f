"""Reads text or token ids as people save them, a piece at a time."""

import codecs
import contextlib
import io
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from unicodedata import category

import numpy as np

from jaxref.boundary.writing import writing
from jaxref.checkpoint.files import LFS_POINTER
from jaxref.corpus.compressed import DAMAGE, unpacked
from jaxref.errors import InputError

STANDARD_INPUT = "-"
BLOCK_BYTES = 1 << 16
BUFFER_BYTES = 1 << 13  # `peek` copies all that is buffered, which by default is 128 KiB from Python 3.14 on

Item = TypeVar("Item")
EXAMINED, MOST_STRAY = 512, 4  # of its first characters, text has this few that stand for nothing
USUAL_CONTROLS = "\t\n\v\f\r\x1b\x85"


@dataclass(frozen=True)
class Text:
    """Text, or token ids that stand for it. `normalised` lists what was changed on the way."""

    name: str
    content: str | np.ndarray
    normalised: tuple[str, ...] = ()


def read_text(path: str | os.PathLike[str], encoding: str | None = None, *, raw: bool = False) -> Text:
    """The whole of a text file, a `.npy` file of token ids, or "-" for either on standard input."""
    file = InputFile(os.fspath(path), name_of(path), encoding or ("utf-8" if raw else None))
    if file.holds_ids:
        text = Text(file.name, np.concatenate([np.zeros(0, np.int64), *file.ids()]))
    else:
        changes: set[str] = set()
        if not raw:
            file.require_text()
        text = Text(file.name, "".join(file.text(changes, raw=raw)), tuple(sorted(changes)))
    if not len(text.content):
        raise InputError(f"{file.name} is empty")
    return text


def name_of(path: str | os.PathLike[str]) -> str:
    return "standard input" if path == STANDARD_INPUT else os.fspath(path)


def is_regular(path: str) -> bool:
    """Whether it can be read twice, as a pipe cannot."""
    return path != STANDARD_INPUT and os.path.isfile(path)


def with_first(items: Iterable[Item]) -> tuple[Item | None, Iterator[Item]]:
    """The first item, if there is one, and all the items."""
    remaining = iter(items)
    first = list(itertools.islice(remaining, 1))
    return next(iter(first), None), itertools.chain(first, remaining)


class InputFile:
    """A file that is read once, unpacked if it is compressed. `head` is its first block, and `opening` as text."""

    def __init__(self, path: str, name: str, encoding: str | None) -> None:
        self._path, self.name, self.compression = path, name, ""
        head, self._blocks = with_first(self._read())
        self.head = head or b""
        # It goes by a byte-order mark, or by the zeros of a Latin first character, so it serves for any text.
        self.encoding = encoding or json.detect_encoding(self.head).removesuffix("-sig")
        if not encoding and self.encoding in ("utf-16", "utf-32"):  # these would drop the mark without our knowing
            self.encoding += "-le" if self.head[0] == 0xFF else "-be"
        try:
            self.opening = self.head.decode(self.encoding, "replace").removeprefix("\ufeff")
            io.TextIOWrapper(io.BytesIO(), self.encoding)  # `decode` checks no name if the file is empty
        except (LookupError, ValueError):
            raise InputError(f"--encoding {encoding!r} is not a known text encoding") from None
        if self.opening.startswith(LFS_POINTER.decode()) and len(self.opening) < 1024:
            raise InputError(f"{name} is a Git LFS pointer, not the file itself: run `git lfs pull`")

    def _read(self) -> Iterator[bytes]:
        try:
            with contextlib.ExitStack() as stack:
                file: Any = sys.stdin.buffer
                if self._path != STANDARD_INPUT:
                    file = stack.enter_context(open(os.path.expanduser(self._path), "rb", buffering=BUFFER_BYTES))
                self.compression, file = unpacked(file)
                while block := file.read(BLOCK_BYTES):
                    yield block
        except DAMAGE as error:
            reason = getattr(error, "strerror", None) or error
            damaged = f"its {self.compression} data is damaged: " if self.compression else ""
            raise InputError(f"cannot read {self.name}: {damaged}{reason}") from None

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[str]:
        """A path for a library that reads out of order. A pipe or a compressed file is copied."""
        if is_regular(self._path) and not self.compression:
            yield self._path
            return
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "input")
            with writing(f"a copy of {self.name} in {tempfile.gettempdir()}"), open(path, "wb") as copy:
                copy.writelines(self._blocks)
            yield path

    def require_text(self) -> None:
        """Names a binary file. A signature alone would not do: prose may begin as a bitmap does, with "BM"."""
        head, opening, name = self.head, self.opening, self.name
        stray = sum(category(each) in ("Cc", "Cn") for each in opening[:EXAMINED] if each not in USUAL_CONTROLS)
        if b"\0" in head[:2]:  # it was taken for UTF-16 or UTF-32, as raw numbers are too
            stray += opening.count("\ufffd", 0, EXAMINED)
        if stray <= MOST_STRAY and not opening.startswith("%PDF-"):  # a PDF may be all ASCII
            return
        import puremagic  # reads its tables as it is imported

        try:
            kinds = [f" ({match.name})" for match in puremagic.magic_string(head, name) if match.byte_match]
        except puremagic.PureError:
            kinds = []
        raise InputError(
            f"{name} is a binary file{''.join(kinds[:1])}, not text. Unpack an archive, save token ids as .npy, "
            "or if it is text, name its encoding with --encoding"
        )

    @property
    def holds_ids(self) -> bool:
        is_named_so = bool(self.head) and self.name.lower().endswith(".npy")
        return is_named_so or self.head.startswith(np.lib.format.MAGIC_PREFIX)

    def ids(self) -> Iterator[np.ndarray]:
        with self.on_disk() as path:
            try:
                array = np.lib.format.open_memmap(path, "r")
            except Exception as error:  # a damaged header is Python source, and fails in as many ways
                raise InputError(f"{self.name} is cut short, or is not a usable .npy file: {error}") from None
            if array.dtype.kind not in "iu":
                raise InputError(f"{self.name} should hold token ids, which are whole numbers, not {array.dtype}")
            if array.size not in (0, max(array.shape, default=1)):
                raise InputError(
                    f"{self.name} should hold one sequence of token ids, not an array of shape {array.shape}"
                )
            if os.path.getsize(path) > array.offset + array.nbytes:
                raise InputError(f"{self.name} is not a usable .npy file: more bytes follow its array")
            for start in range(0, array.size, BLOCK_BYTES):
                yield np.array(array.reshape(-1)[start : start + BLOCK_BYTES], np.int64)

    def text(self, changes: set[str], *, raw: bool = False) -> Iterator[str]:
        """Adds what it normalises to `changes`. With `raw`, the line ends and the byte-order mark are kept."""
        if codecs.lookup(self.encoding).name != "utf-8":
            changes.add(f"decoded from {self.encoding}")
        return self._decoded() if raw else _normalised(self._decoded(), changes)

    def _decoded(self) -> Iterator[str]:
        decoder, done, line = codecs.getincrementaldecoder(self.encoding)(), 0, 1
        for block in itertools.chain(self._blocks, [b""]):
            done += len(block)
            try:
                piece = decoder.decode(block, final=not block)
            except UnicodeError as error:
                place = f"({error})"
                if isinstance(error, UnicodeDecodeError):
                    line += error.object[: error.start].decode(self.encoding, "replace").count("\n")
                    place = f"at byte {done - len(error.object) + error.start} (line {line})"
                raise InputError(
                    f"{self.name} is not valid {self.encoding} {place}: name its encoding with --encoding"
                ) from None
            line += piece.count("\n")
            if piece:
                yield piece


def _normalised(pieces: Iterator[str], changes: set[str]) -> Iterator[str]:
    first, line_ends = next(pieces, ""), io.IncrementalNewlineDecoder(None, translate=True)
    if first.startswith("\ufeff"):
        changes.add("byte-order mark removed")
    for piece in itertools.chain([first.removeprefix("\ufeff")], pieces):
        if "\r" in piece:
            changes.add("line ends changed to \\n")
        yield line_ends.decode(piece)
    yield line_ends.decode("", final=True)
