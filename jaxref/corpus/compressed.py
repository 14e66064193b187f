"""Unpacks gzip, bzip2, xz and zstd. Every stream of a file is read, or the file is refused."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from typing import IO, Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)


class _Streams(io.RawIOBase):
    """`bz2.open` and `lzma.open` take a later stream that is damaged, or follows padding, for the file's end."""

    def __init__(self, file: IO[bytes], decompressor: Callable[[], Any]) -> None:
        self._file, self._decompressor, self._stream = file, decompressor, decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data
                while not (data := data.lstrip(b"\0")):
                    if not (data := self._file.read(io.DEFAULT_BUFFER_SIZE)):
                        return 0
                self._stream = self._decompressor()
            elif self._stream.needs_input and not (data := self._file.read(io.DEFAULT_BUFFER_SIZE)):
                raise EOFError("it is cut short")
            if plain := self._stream.decompress(data, len(buffer)):
                buffer[: len(plain)] = plain
                return len(plain)


COMPRESSIONS: dict[str, tuple[bytes, Callable[..., Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", lambda file: io.BufferedReader(_Streams(file, bz2.BZ2Decompressor))),
    "xz": (rb"\xfd7zXZ\x00", lambda file: io.BufferedReader(_Streams(file, lzma.LZMADecompressor))),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", zstd.open),
}


def unpacked(file: io.BufferedReader) -> tuple[str, IO[bytes]]:
    """The name of its compression, if it has one, and its plain bytes."""
    head = file.peek(16)
    return next(
        ((name, read(file)) for name, (magic, read) in COMPRESSIONS.items() if re.match(magic, head)), ("", file)
    )


def without_compression(name: str) -> str:
    return re.sub(r"\.(gz|gzip|bz2|xz|zst|zstd)$", "", name)
