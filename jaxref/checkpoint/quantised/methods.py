"""Finds a checkpoint's quantisation config, and the method that reads it."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxref.checkpoint.files import CONFIG_LIMIT, read_json
from jaxref.checkpoint.folders import Folder
from jaxref.checkpoint.quantised.awq import Awq
from jaxref.checkpoint.quantised.bitsandbytes import BitsAndBytes
from jaxref.checkpoint.quantised.compressed_tensors import CompressedTensors
from jaxref.checkpoint.quantised.fields import Fields
from jaxref.checkpoint.quantised.fp8 import FbgemmFp8, Fp8
from jaxref.checkpoint.quantised.gptq import Gptq
from jaxref.checkpoint.quantised.mlx import Mlx
from jaxref.checkpoint.quantised.modelopt import MIXED, ModelOpt
from jaxref.checkpoint.quantised.module import Method
from jaxref.checkpoint.source import Source

# The keys of a config that this package reads, and no family does.
CONFIG_KEYS = ("quantization_config", "quantization", "expert_dtype")
MODELOPT_FILE, GPTQ_FILE = "hf_quant_config.json", "quantize_config.json"


def _fp8(fields: Fields) -> Method:
    return ModelOpt(fields, Fp8(fields, mixed=True)) if fields.values.get("quant_algo") == MIXED else Fp8(fields)


def _mxfp4(fields: Fields) -> None:
    """`ScaledSource` knows its tensors by their names."""
    fields.finish("modules_to_not_convert", "dequantize")


METHODS: dict[str, Callable[[Fields], Method | None]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": FbgemmFp8,
    "fp8": _fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": _mxfp4,
}
ROUNDED = {"activations": "activations", "kv": "keys and values"}  # by each mode


def method_of(config: Mapping[str, Any]) -> Method | None:
    def given(key: str) -> Any:
        inner = config.get("text_config")
        return config.get(key) or (inner.get(key) if isinstance(inner, dict) else None)

    if given("quantization"):
        return Mlx(Fields(given("quantization"), "quantization"))
    if not given("quantization_config"):
        return None
    fields = Fields(given("quantization_config"), "quantization_config")
    if given("expert_dtype") and fields.values.get("quant_method") == "fp8":
        fields.values = {"expert_dtype": given("expert_dtype")} | fields.values
    if fields.values.get("quant_method") is None:
        if fields.values.get("load_in_4bit") or fields.values.get("load_in_8bit"):
            return BitsAndBytes(fields)
        if "quant_algo" in fields.values:
            return ModelOpt(fields)
        if {"bits", "group_size"} <= fields.values.keys():
            return Mlx(fields)
    return METHODS[fields.choice("quant_method", METHODS)](fields)


def method_beside(folder: Folder, source: Source) -> Method | None:
    """Older writers leave config.json as it was, and put their settings in a file of their own."""

    def settings(name: str, *telltales: str) -> Fields | None:
        file = folder.find(name) if any(tensor.endswith(telltales) for tensor in source.tensors) else None
        return Fields(read_json(file, limit=CONFIG_LIMIT), name) if file else None

    if fields := settings(MODELOPT_FILE, ".weight_scale", ".weight_scale_inv", ".k_scale", ".kv_scale"):
        return ModelOpt(fields.within("quantization"))
    if fields := settings(GPTQ_FILE, ".qweight"):
        return METHODS[fields.choice("quant_method", ("gptq", "awq"), "gptq")](fields)
    return None


def notes_on(method: Method | None) -> tuple[str, ...]:
    if method is None:
        return ()
    asked = {"activations": method.rounds_operands, "kv": method.cache}
    return tuple(note_on(mode) for mode, rounds in asked.items() if rounds)


def note_on(mode: str) -> str:
    what = ROUNDED[mode]
    return f"the checkpoint asks an engine to round its {what}; they stay exact unless {mode} is set to 'checkpoint'"
