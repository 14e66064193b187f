"""Tiny checkpoints to alter. Files are read and written here by the formats' own libraries, not by jaxref."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, so that safetensors can read it)
import numpy as np
from safetensors.numpy import load_file, save_file

import jaxref
from jaxref.checkpoint.source import decode
from jaxref.loading.checkpoint import Checkpoint
from jaxref.weights.matrix import Matrix

DATA = Path(__file__).resolve().parents[1] / "data" / "conformance"
LLAMA_GGUF = DATA / "llama" / "model.gguf"
SPLIT = [f"model-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
ABSENT = object()  # as a value, removes its key


def changed(mapping, changes):
    return {key: value for key, value in (mapping | (changes or {})).items() if value is not ABSENT}


def config_of(case, changes=None):
    return changed(json.loads((DATA / case / "config.json").read_text()), changes)


def tensors_of(case):
    return load_file(DATA / case / "model.safetensors")


def copy_of(case, folder):
    return Path(shutil.copytree(DATA / case, folder / case, copy_function=shutil.copyfile))


def write_folder(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: np.array(tensor, order="C") for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def altered_folder(folder, case, config=None, tensors=None):
    return write_folder(folder, config_of(case, config), changed(tensors_of(case), tensors))


def altered_gguf(path, original=LLAMA_GGUF, keys=None, tensors=None):
    """A tensor is float32 values, or (bytes, the name of their type)."""
    reader = gguf.GGUFReader(original)
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    fields = changed(fields, keys)
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"))
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32,
              str: writer.add_string, list: writer.add_array}  # fmt: skip
    for key, value in fields.items():
        adders[type(value)](key, value)
    stored = {tensor.name: (np.array(tensor.data), tensor.tensor_type.name) for tensor in reader.tensors}
    for name, tensor in changed(stored, tensors).items():
        data, kind = tensor if isinstance(tensor, tuple) else (np.asarray(tensor, np.float32), "F32")
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_float64(weight):
    if isinstance(weight, Matrix):
        weight = decode(weight.data, weight.kind, weight.columns, weight.shared) if weight.packed else weight.data
    return weight.astype(np.float64)


def is_packed(weight):
    return isinstance(weight, Matrix) and weight.packed


def weights_of(model):
    """Every weight as a layer would see it, by (layer, role)."""
    spec, source = jaxref.open(model)
    return {
        (layer, role): as_float64(placement.read(source))
        for layer, role, placement in Checkpoint.of(spec, source).layout
    }


def assert_same_model(model, other):
    assert replace(jaxref.open(model)[0], vision=None) == replace(jaxref.open(other)[0], vision=None)
    np.testing.assert_equal(weights_of(model), weights_of(other))
