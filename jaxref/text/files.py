"""Reads text or token ids as people save them, a piece at a time."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import math
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import numpy as np

from jaxref.errors import InputError
from jaxref.text.binary import binary_kind

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STANDARD_INPUT = "-"
BLOCK_BYTES = 1 << 16
BUFFER_BYTES = 1 << 13  # `peek` copies all that is buffered, which by default is 128 KiB from Python 3.14 on
NPY_MAGIC = b"\x93NUMPY"
COMPRESSIONS: dict[str, tuple[bytes, Callable[..., Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", zstd.open),
}
COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$")
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)

Item = TypeVar("Item")


@dataclass(frozen=True)
class Text:
    """Text, or token ids that stand for it. `normalised` lists what was changed on the way."""

    name: str
    content: str | np.ndarray
    normalised: tuple[str, ...] = ()


def read_text(path: str | os.PathLike[str], encoding: str | None = None, *, raw: bool = False) -> Text:
    """The whole of a text file, a `.npy` file of token ids, or "-" for either on standard input."""
    name = name_of(path)
    head, blocks = with_head(read_blocks(path, name))
    if holds_ids(head, name):
        text = Text(name, np.concatenate([np.zeros(0, np.int64), *id_pieces(blocks, name)]))
    else:
        changes: set[str] = set()
        text = Text(name, "".join(text_pieces(blocks, name, encoding, raw, changes)), tuple(sorted(changes)))
    if not len(text.content):
        raise InputError(f"{name} is empty")
    return text


def name_of(path: str | os.PathLike[str]) -> str:
    return "standard input" if path == STANDARD_INPUT else os.fspath(path)


def is_regular(path: str) -> bool:
    """Whether it can be read twice, as a pipe cannot."""
    return path != STANDARD_INPUT and os.path.isfile(path)


def without_compression(name: str) -> str:
    return COMPRESSED_SUFFIX.sub("", name)


def read_blocks(path: str | os.PathLike[str], name: str, account: dict[str, Any] | None = None) -> Iterator[bytes]:
    """A file's bytes, unpacked if it is compressed, which is then noted in `account`."""
    try:
        with contextlib.ExitStack() as stack:
            file: Any = sys.stdin.buffer
            if path != STANDARD_INPUT:
                file = stack.enter_context(open(os.path.expanduser(path), "rb", buffering=BUFFER_BYTES))
            head = file.peek(16)
            for compression, (magic, unpacked) in COMPRESSIONS.items():
                if re.match(magic, head):
                    file = stack.enter_context(unpacked(file))
                    (account or {}).update(compression=compression)
            while block := file.read(BLOCK_BYTES):
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def with_first(items: Iterable[Item]) -> tuple[Item | None, Iterator[Item]]:
    """The first item, if there is one, and all the items."""
    remaining = iter(items)
    first = list(itertools.islice(remaining, 1))
    return next(iter(first), None), itertools.chain(first, remaining)


def with_head(blocks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head, blocks = with_first(blocks)
    return head or b"", blocks


def holds_ids(head: bytes, name: str) -> bool:
    return head.startswith(NPY_MAGIC) or (bool(head) and name.lower().endswith(".npy"))


def id_pieces(blocks: Iterator[bytes], name: str) -> Iterator[np.ndarray]:
    head = io.BytesIO(next(blocks))
    shape, dtype = _npy_header(head, name)
    if dtype.kind not in "iu":
        raise InputError(f"{name} should hold token ids, which are whole numbers, not {dtype}")
    if (left := math.prod(shape)) not in (0, max(shape, default=1)):
        raise InputError(f"{name} should hold one sequence of token ids, not an array of shape {shape}")
    data = b""
    for block in itertools.chain([head.read()], blocks):
        data += block
        count = min(len(data) // dtype.itemsize, left)
        yield np.frombuffer(data, dtype, count).astype(np.int64)
        data, left = data[count * dtype.itemsize :], left - count
        if data and not left:
            raise InputError(f"{name} is not a usable .npy file: more bytes follow its array")
    if left:
        raise InputError(f"{name} is cut short: {left} token ids are missing")


def _npy_header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], np.dtype]:
    try:
        first_version = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(file)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
    except Exception as error:  # a damaged header is Python source, and fails in as many ways
        raise InputError(f"{name} is not a usable .npy file: {error}") from None
    return shape, dtype


def guess_encoding(head: bytes, *, wide: bool = True) -> str:
    """From a byte-order mark, or from the zeros that UTF-16 puts in Latin text and, with `wide`, UTF-32 in any."""
    for mark, encoding in BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    for encoding in ("utf-32-le", "utf-32-be") if wide and len(head) >= 4 else ():
        if _decodes(head, encoding):
            return encoding
    even, odd = head[:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > max(len(head[:4096]) // 8, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _decodes(head: bytes, encoding: str) -> bool:
    try:
        codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeError:
        return False
    return True


def known_encoding(encoding: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)  # unlike codecs.lookup, it refuses "hex" and its like
    except (LookupError, ValueError):
        raise InputError(f"--encoding {encoding!r} is not a known text encoding") from None
    return encoding


def text_pieces(
    blocks: Iterable[bytes], name: str, encoding: str | None, raw: bool, changes: set[str]
) -> Iterator[str]:
    """Adds what it normalises to `changes`. With `raw` the bytes are kept: UTF-8 unless told otherwise."""
    head, blocks = with_head(blocks)
    encoding = known_encoding(encoding or ("utf-8" if raw else guess_encoding(head)))
    if not _decodes(head, encoding) and (kind := binary_kind(head, encoding, name)):
        raise InputError(f"{name} is {kind}, not text")
    if codecs.lookup(encoding).name != "utf-8":
        changes.add(f"decoded from {encoding}")
    pieces = _decoded(blocks, name, encoding)
    return pieces if raw else _normalised(pieces, changes)


def _decoded(blocks: Iterable[bytes], name: str, encoding: str) -> Iterator[str]:
    decoder, done, lines = codecs.getincrementaldecoder(encoding)(), 0, 1
    for block in itertools.chain(filter(None, blocks), [b""]):
        done += len(block)
        try:
            piece = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            lines += error.object[: error.start].decode(encoding, "replace").count("\n")
            place = f"byte {done - len(error.object) + error.start} (line {lines})"
            raise InputError(f"{name} is not valid {encoding} at {place}: name its encoding with --encoding") from None
        except UnicodeError as error:
            raise InputError(f"{name} is not valid {encoding} ({error}): name its encoding with --encoding") from None
        lines += piece.count("\n")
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
