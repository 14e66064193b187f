"""Writes an export as one GGUF file, with the base's metadata and tokenizer."""

import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jaxref.checkpoint.gguf_file import PART_NAME, metadata_types
from jaxref.errors import InputError
from jaxref.loading.opening import Checkpoint
from jaxref_training.export import Export

FILE_NAME = "model.gguf"
# Keys that llama.cpp reads as floats, even when their value is a whole number.
FLOAT_KEY = re.compile(r"factor|eps|freq_base|scale$|softcapping|beta_|multiplier|clamp")


def write_gguf(folder: Path, base: Checkpoint, export: Export, changes: dict[str, Any] | None = None) -> None:
    metadata, types = export.settings | (changes or {}), _metadata_types(base)
    writer = gguf.GGUFWriter(folder / FILE_NAME, metadata.pop("general.architecture"))
    writer.data_alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    for key, value in metadata.items():
        # The library cannot write an empty array, which says no more than an absent one.
        if not key.startswith("split.") and value not in ([], None):
            kind = _type_of(key, value, types.get(key))
            if isinstance(value, list):
                writer.add_key_value(key, list(map(_raw, value)), gguf.GGUFValueType.ARRAY, kind)
            else:
                writer.add_key_value(key, _raw(value), kind)
    for name, info in export.tensors.items():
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
        for name in export.tensors:
            # Not the library's `write_tensor_data`, whose error on a full disk does not say so.
            file.write(export.read(name).reshape(-1).view(np.uint8).data)
            writer.write_padding(file, file.tell())
    finally:
        writer.close()


def _metadata_types(base: Checkpoint) -> dict[str, gguf.GGUFValueType]:
    """Of each value, or of its elements. llama.cpp refuses a key of another type than it expects."""
    name = base.origin.location.file or ""
    if base.origin.settings.get("split.count", 0) > 1 and (part := PART_NAME.fullmatch(name)):
        name = f"{part[1]}-00001-of-{part[3]}.gguf"
    return metadata_types(base.origin.location.folder.require(name, weights=True))


def _type_of(key: str, value: Any, stored: gguf.GGUFValueType | None) -> gguf.GGUFValueType:
    """The base's type, unless an override added the key or gave it a value that does not fit."""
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
