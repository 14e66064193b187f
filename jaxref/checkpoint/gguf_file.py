"""GGUF files, whole or split. The header is parsed here because `gguf.GGUFReader` maps the file, and takes seconds."""

import math
import re
import struct
from dataclasses import replace
from typing import Any

import gguf
import numpy as np

from jaxref.checkpoint.files import File, require_bytes
from jaxref.checkpoint.folders import Folder
from jaxref.checkpoint.scaled_tensors import pack_mxfp4
from jaxref.checkpoint.source import Extent, FileSource, TensorInfo, check_extents
from jaxref.errors import CheckpointError, UnsupportedError

HEADER_LIMIT = 128 << 20
MOST_ENTRIES = 1 << 18  # keys, or tensors
MOST_ELEMENTS = 1 << 22  # in all the metadata arrays together
PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)

SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
FLOAT32, STRING, ARRAY = 6, 8, 9
OLLAMA_MXFP4 = 4  # the type in its first gpt-oss files, whose codes are in the order of the safetensors
LENGTH = struct.Struct("<Q")


class _Header:
    """A cursor that reads ahead, and never past the file or the limits."""

    def __init__(self, file: File) -> None:
        self.file, self.offset, self._data, self._elements = file, 0, b"", 0
        self.types: dict[str, int] = {}  # of each value read, or of its elements

    def damaged(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.file.name} is damaged: {reason}")

    def take(self, size: int) -> bytes:
        end = self.offset + size
        if end > len(self._data):
            require_bytes(self.file, end)
            if end > HEADER_LIMIT:
                raise self.damaged(f"its header is over the limit of {HEADER_LIMIT} bytes")
            ahead = min(max(end, 2 * len(self._data), 1 << 20), self.file.size, HEADER_LIMIT)
            self._data += self.file.read(len(self._data), ahead - len(self._data)).tobytes()
        self.offset = end
        return self._data[end - size : end]

    def whole(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, limit: int, size: int = 8) -> int:
        if (count := self.whole(size)) > limit:
            raise self.damaged(f"it claims {count} {what}, and the limit is {limit}")
        return count

    def string(self) -> str:
        return self.take(self.whole(8)).decode(errors="surrogateescape")

    def value(self, key: str) -> Any:
        kind = self.types[key] = self.whole(4)
        if kind != ARRAY:
            (value,) = self._values(key, kind, 1)
            # 1e-5 was meant, not the 9.99999974e-6 that float32 made of it.
            return float(str(np.float32(value))) if kind == FLOAT32 else value
        kind, count = self.whole(4), self.count(f"elements in {key!r}", MOST_ELEMENTS - self._elements)
        self._elements, self.types[key] = self._elements + count, kind
        return self._values(key, kind, count)

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return self._strings(count)
        if kind not in SCALARS:
            raise self.damaged(f"{key!r} has the value type {kind}, which is unknown or nested")
        layout = f"<{count}{SCALARS[kind]}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout))))

    def _strings(self, count: int) -> list[str]:
        """A vocabulary is most of a header, so strings that were already read ahead skip the cursor."""
        require_bytes(self.file, self.offset + 8 * count)
        strings: list[str] = []
        while len(strings) < count:
            strings.append(self.string())
            data, offset, held = self._data, self.offset, len(self._data)
            for _ in range(count - len(strings)):
                start = offset + 8
                if start > held or (end := start + LENGTH.unpack_from(data, offset)[0]) > held:
                    break
                strings.append(data[start:end].decode("utf-8", "surrogateescape"))
                offset = end
            self.offset = offset
        return strings


def read_header(file: File) -> tuple[dict[str, Any], list[Extent]]:
    return _read(_Header(file))


def metadata_types(file: File) -> dict[str, gguf.GGUFValueType]:
    """The type of each key's value, or of its elements."""
    _read(header := _Header(file))
    return {key: gguf.GGUFValueType(kind) for key, kind in header.types.items()}


def _read(header: _Header) -> tuple[dict[str, Any], list[Extent]]:
    file = header.file
    if header.take(4) != b"GGUF":
        raise CheckpointError(f"{file.name} is not a GGUF file: it does not begin with 'GGUF'")
    if (version := header.whole(4)) not in (2, 3):
        raise UnsupportedError(f"{file.name} has GGUF version {version}; little-endian versions 2 and 3 are handled")
    tensor_count, key_count = header.count("tensors", MOST_ENTRIES), header.count("keys", MOST_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := header.string()) in metadata:
            raise header.damaged(f"it has the key {key!r} twice")
        metadata[key] = header.value(key)
    entries = [_read_tensor_entry(header, metadata.get("general.architecture")) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise header.damaged(f"general.alignment is {alignment!r}, not a power of two")
    start = header.offset + -header.offset % alignment
    extents = [replace(entry, offset=start + entry.offset) for entry in entries]
    check_extents(file, extents, start, alignment)
    return metadata, extents


def _read_tensor_entry(header: _Header, architecture: Any) -> Extent:
    """Its offset counts from the start of the data."""
    name = header.string()
    shape = tuple(header.whole(8) for _ in range(header.count(f"axes in {name!r}", 4, size=4)))[::-1]
    number, repack = header.whole(4), None
    if number == OLLAMA_MXFP4 and architecture == "gptoss":
        number, repack = gguf.GGMLQuantizationType.MXFP4, _repack_mxfp4
    if number not in gguf.GGML_QUANT_SIZES:
        raise UnsupportedError(f"the tensor {name!r} in {header.file.name} has the unknown type {number}")
    kind = gguf.GGMLQuantizationType(number)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if not shape or shape[-1] % block_size:
        raise header.damaged(f"{name!r} has the shape {shape}, which does not fit {kind.name}'s blocks of {block_size}")
    info = TensorInfo(shape, kind.name, math.prod(shape) // block_size * block_bytes)
    return Extent(name, info, header.file, header.whole(8), repack)


def _repack_mxfp4(raw: np.ndarray) -> np.ndarray:
    blocks = raw.reshape(-1, 17)
    return pack_mxfp4(blocks[:, 1:], blocks[:, 0])


def open_gguf(folder: Folder, name: str) -> tuple[dict[str, Any], FileSource]:
    """The metadata and tensors of a file. Any part of a split file stands for all of it."""
    named_file = folder.require(name, weights=True)
    metadata, extents = named_header = read_header(named_file)
    if metadata.get("general.architecture") == "gptoss" and metadata.get("tokenizer.ggml.pre") == "default":
        metadata["tokenizer.ggml.pre"] = "gpt-4o"  # Ollama's converter leaves a placeholder, which Ollama replaces so
    count = metadata.get("split.count", 0)
    if count in (0, 1):
        return metadata, FileSource(extents)
    if not (named := PART_NAME.fullmatch(name)) or int(named[3]) != count:
        raise CheckpointError(
            f"{name} is one of {count!r} parts, so its name should end in -NNNNN-of-NNNNN.gguf to match"
        )
    extents = []
    for number in range(int(named[3])):
        part_name = f"{named[1]}-{number + 1:05}-of-{named[3]}.gguf"
        file = named_file if part_name == name else folder.require(part_name, weights=True)
        part, part_extents = named_header if part_name == name else read_header(file)
        if (part.get("split.no"), part.get("split.count")) != (number, count):
            raise CheckpointError(f"{file.name} is not part {number + 1} of {count}, by its own header")
        metadata = part if number == 0 else metadata
        extents += part_extents
    if (promised := metadata.get("split.tensors.count", len(extents))) != len(extents):
        raise CheckpointError(f"the parts of {name} should hold {promised!r} tensors, but hold {len(extents)}")
    return metadata, FileSource(extents)
