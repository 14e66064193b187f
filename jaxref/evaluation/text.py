"""Reads text or token ids as people save them."""

import codecs
import io
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxref.errors import InputError
from jaxref.tokens import whole_numbers

STANDARD_INPUT = "-"
NPY_MAGIC = b"\x93NUMPY"
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


@dataclass(frozen=True)
class Text:
    """Text, or token ids that stand for it. `normalised` lists what was changed on the way."""

    name: str
    content: str | np.ndarray
    normalised: tuple[str, ...] = ()


def read_text(path: str | os.PathLike[str], encoding: str | None = None, *, raw: bool = False) -> Text:
    """A text file, a `.npy` file of token ids, or "-" for either on standard input."""
    name = "standard input" if path == STANDARD_INPUT else os.fspath(path)
    try:
        data = sys.stdin.buffer.read() if path == STANDARD_INPUT else Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    if not data:
        raise InputError(f"{name} is empty")
    if data.startswith(NPY_MAGIC) or name.lower().endswith(".npy"):
        return Text(name, token_ids(data, name))
    return decode_text(data, name, encoding, raw=raw)


def token_ids(data: bytes, name: str) -> np.ndarray:
    try:
        array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # a damaged header is Python source, and fails in as many ways
        raise InputError(f"{name} is not a usable .npy file: {error}") from None
    array = whole_numbers(name, array)
    if array.size != max(array.shape, default=1):
        raise InputError(f"{name} should hold one sequence of token ids, not an array of shape {array.shape}")
    return array.reshape(-1)


def guess_encoding(head: bytes) -> str:
    """From a byte-order mark, or from the zeros that UTF-16 puts in every other byte of Latin text."""
    for mark, encoding in BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > max(len(head[:4096]) // 8, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def decode_text(data: bytes, name: str, encoding: str | None = None, *, raw: bool = False) -> Text:
    """With `raw` the bytes are kept: they are read as UTF-8 unless told otherwise, with their mark and line ends."""
    encoding = encoding or ("utf-8" if raw else guess_encoding(data))
    try:
        text = data.decode(encoding)
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not a known text encoding") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{name} is not valid {encoding} at byte {error.start} (line {line}): name its encoding with --encoding"
        ) from None
    normalised = [] if codecs.lookup(encoding).name == "utf-8" else [f"decoded from {encoding}"]
    if not raw and text.startswith("\ufeff"):
        text, normalised = text[1:], [*normalised, "byte-order mark removed"]
    if not raw and "\r" in text:
        text, normalised = text.replace("\r\n", "\n").replace("\r", "\n"), [*normalised, "line ends changed to \\n"]
    if not text:
        raise InputError(f"{name} is empty")
    return Text(name, text, tuple(normalised))
