"""Writes any source as safetensors or as GGUF, a tensor at a time, so that it may be larger than memory."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import gguf
import numpy as np

from jaxref.checkpoint.folders import Folder
from jaxref.checkpoint.gguf_file import PART_NAME, metadata_types
from jaxref.checkpoint.locate import Location
from jaxref.checkpoint.safetensors_file import INDEX, SINGLE
from jaxref.checkpoint.source import PLAIN_TYPES, Source
from jaxref.errors import InputError

SHARD_BYTES = 4 << 30
GGUF_NAME = "model.gguf"
# Keys that llama.cpp reads as floats, even when their value is a whole number.
FLOAT_KEY = re.compile(r"factor|eps|freq_base|scale$|softcapping|beta_|multiplier|clamp")


def read_files(folder: Folder, names: Iterable[str]) -> dict[str, bytes]:
    """Those of them that the folder has."""
    files = {name: folder.find(name) for name in names}
    return {name: file.read(0, file.size).tobytes() for name, file in files.items() if file is not None}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def write_safetensors(folder: Path, config: Mapping[str, Any], source: Source) -> None:
    shards = _shards(source)
    files = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for file, names in zip(files if len(shards) > 1 else [SINGLE], shards, strict=True):
        _write_shard(folder / file, source, names)
    if len(shards) > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        total = sum(info.nbytes for info in source.tensors.values())
        (folder / INDEX).write_bytes(as_json({"metadata": {"total_size": total}, "weight_map": weight_map}))
    (folder / "config.json").write_bytes(as_json(config))


def _shards(source: Source) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    filled = 0
    for name, info in source.tensors.items():
        if filled and filled + info.nbytes > SHARD_BYTES:
            shards, filled = [*shards, []], 0
        shards[-1].append(name)
        filled += info.nbytes
    return shards


def _write_shard(path: Path, source: Source, names: list[str]) -> None:
    """The library would need all the tensors at once. As there, wide types come first, which aligns every tensor."""
    names = sorted(names, key=lambda name: -np.dtype(PLAIN_TYPES.get(source.info(name).kind, np.uint8)).itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        info = source.info(name)
        header[name] = {"dtype": info.kind, "shape": info.shape, "data_offsets": [end, end := end + info.nbytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            _write_tensor(file, source, name)


def _write_tensor(file: IO[bytes], source: Source, name: str) -> None:
    written = file.write(np.ascontiguousarray(source.read(name)).reshape(-1).view(np.uint8).data)
    assert written == source.info(name).nbytes, name


def write_gguf(folder: Path, settings: Mapping[str, Any], source: Source, like: Location) -> None:
    """The keys keep the types that they have in the file `like`."""
    metadata, types = dict(settings), _metadata_types(like, settings)
    writer = gguf.GGUFWriter(folder / GGUF_NAME, metadata.pop("general.architecture"))
    writer.data_alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    for key, value in metadata.items():
        # The library cannot write an empty array, which says no more than an absent one.
        if not key.startswith("split.") and value not in ([], None):
            kind = _type_of(key, value, types.get(key))
            if isinstance(value, list):
                writer.add_key_value(key, list(map(_raw, value)), gguf.GGUFValueType.ARRAY, kind)
            else:
                writer.add_key_value(key, _raw(value), kind)
    for name, info in source.tensors.items():
        kind_code = gguf.GGMLQuantizationType[info.kind]
        # Any dtype but uint8 tells the library that the shape counts values.
        writer.add_tensor_info(name, info.shape, np.dtype(np.float32), info.nbytes, kind_code)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        assert writer.fout
        (file,) = writer.fout
        writer.write_padding(file, file.tell())
        for name in source.tensors:
            # Not the library's `write_tensor_data`, whose error on a full disk does not say so.
            _write_tensor(file, source, name)
            writer.write_padding(file, file.tell())
    finally:
        writer.close()


def _metadata_types(location: Location, settings: Mapping[str, Any]) -> dict[str, gguf.GGUFValueType]:
    """Of each value, or of its elements. llama.cpp refuses a key of another type than it expects."""
    name = location.file or ""
    if settings.get("split.count", 0) > 1 and (part := PART_NAME.fullmatch(name)):
        name = f"{part[1]}-00001-of-{part[3]}.gguf"
    file = location.folder.weights(name)
    return metadata_types(file) if file else {}


def _type_of(key: str, value: Any, stored: gguf.GGUFValueType | None) -> gguf.GGUFValueType:
    """The stored type, unless an override added the key or gave it a value that does not fit."""
    types, values = gguf.GGUFValueType, value if isinstance(value, list) else [value]
    kinds = set(map(type, values))
    if kinds in ({str}, {bool}):
        return types.STRING if kinds == {str} else types.BOOL
    if not kinds <= {int, float}:
        raise InputError(f"GGUF cannot hold the value of {key!r}: it has only numbers, switches, text and lists of one")
    if stored in (types.FLOAT32, types.FLOAT64):
        return stored
    if float in kinds or (stored is None and FLOAT_KEY.search(key)):
        return types.FLOAT32
    for kind in (stored, types.UINT32, types.INT32, types.INT64):
        if kind is not None and "INT" in kind.name:
            limits = np.iinfo(kind.name.lower())
            if limits.min <= min(values) and max(values) <= limits.max:
                return kind
    raise InputError(f"GGUF cannot hold the value of {key!r}: it is too large")


def _raw(value: Any) -> Any:
    """A vocabulary can hold bytes that are not UTF-8."""
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value
