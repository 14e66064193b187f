"""safetensors files and shards. The header is parsed here because the library maps the file."""

import math
from collections.abc import Callable, Collection
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from jaxref.checkpoint.files import File, read_json, require_bytes
from jaxref.checkpoint.folders import Folder
from jaxref.checkpoint.locate import PICKLE_SUFFIXES
from jaxref.checkpoint.source import PLAIN_TYPES, Extent, FileSource, TensorInfo, can_decode, check_extents
from jaxref.errors import CheckpointError, UnsupportedError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.00.pth")
MOST_AXES = 8
Wanted = Callable[[Collection[str]], list[str]]  # picks from the names of all the tensors


class NoWeightsError(CheckpointError):
    """A config lies alone."""


def open_safetensors(folder: Folder, named: str | None = None, wanted: Wanted = list) -> FileSource:
    """The folder's weights. `named` is the file that the user pointed at, if any. Shards not `wanted` stay shut."""
    if named and named.endswith(".index.json"):
        named_index = folder.require(named)
        return _open_shards(folder, _read_index(named_index), named_index.name, wanted)
    named = named if named and named.endswith(".safetensors") else None
    if named in (None, SINGLE) and (single := folder.weights(SINGLE)):
        return FileSource(read_extents(single))
    if index := folder.find(INDEX):
        shard_of = _read_index(index)
        if named is None or named in shard_of.values():
            return _open_shards(folder, shard_of, index.name, wanted)
    if named is not None:
        return FileSource(read_extents(folder.require(named, weights=True)))
    for pickled in PICKLES:
        if folder.has(pickled):
            raise UnsupportedError(
                f"{folder} has only pickled weights ({pickled}), which can run code: convert them to safetensors"
            )
    raise NoWeightsError(f"{folder} has no weights: neither {SINGLE} nor {INDEX}")


def _read_index(index: File) -> dict[str, str]:
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise CheckpointError(f"{index.name} needs a weight_map from tensor names to file names")
    for shard in sorted(set(shard_of.values())):
        path = PurePosixPath(shard.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or ":" in shard:
            raise CheckpointError(f"{index.name} points outside its folder, to {shard!r}")
        if shard.endswith(PICKLE_SUFFIXES):
            raise UnsupportedError(f"{shard} holds pickled weights, which can run code: convert them to safetensors")
    return shard_of


def _open_shards(folder: Folder, shard_of: dict[str, str], index_name: str, wanted: Wanted) -> FileSource:
    shard_of = {name: shard_of[name] for name in wanted(shard_of)}
    shards = sorted(set(shard_of.values()))
    source = FileSource(extent for shard in shards for extent in read_extents(folder.require(shard, weights=True)))
    for name, shard in shard_of.items():
        if name not in source.tensors:
            raise CheckpointError(f"the tensor {name!r} is missing: {index_name} puts it in {shard}")
    return source


def read_extents(file: File) -> list[Extent]:
    header_size = int(file.read(0, 8).view("<u8")[0])
    require_bytes(file, 8 + header_size)
    header = read_json(file, 8, header_size)
    header.pop("__metadata__", None)
    extents = [_extent(file, name, entry, 8 + header_size) for name, entry in header.items()]
    check_extents(file, extents, 8 + header_size)
    return extents


def _extent(file: File, name: str, entry: Any, data_start: int) -> Extent:
    def whole_numbers(values: Any) -> bool:
        return isinstance(values, list) and all(type(value) is int and 0 <= value < 1 << 62 for value in values)

    match entry:
        case {"dtype": str(kind), "shape": shape, "data_offsets": [begin, end] as offsets} if (
            whole_numbers(shape) and len(shape) <= MOST_AXES and whole_numbers(offsets)
        ):
            # A type that we lack matters only if the model uses the tensor. Its name must not pass for a packed one.
            is_opaque = not can_decode(kind) and end >= begin
            if is_opaque or (
                kind in PLAIN_TYPES and end - begin == math.prod(shape) * np.dtype(PLAIN_TYPES[kind]).itemsize
            ):
                return Extent(name, TensorInfo(tuple(shape), kind, end - begin), file, data_start + begin)
    raise CheckpointError(f"{file.name} is damaged: the type, shape and offsets of {name!r} do not agree")
