"""Writes tensors that came from a checkpoint in that checkpoint's format, so that other engines compute the same."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxref.architectures.registry import spec_from_config
from jaxref.checkpoint.quantised.methods import CONFIG_KEYS
from jaxref.checkpoint.source import Source
from jaxref.checkpoint.writing import write_files, write_safetensors
from jaxref.loading.constants import with_constants
from jaxref.loading.transformers_layout import InTransformersLayout
from jaxref.spec import Spec
from jaxref.weights.matrix import FLOAT_KINDS

DTYPE_KEYS = "dtype", "torch_dtype"


def write_for_transformers(
    folder: Path,
    config: Mapping[str, Any],
    source: Source,
    held: Spec,
    companions: Mapping[str, bytes],
    base: Source | None = None,
) -> None:
    """The source's tensors are plain, and its gains are stored as `held` has them.

    If every tensor has the type that it has in `base`, the config keeps its dtype.
    """
    spec = with_constants(spec_from_config(config), source)[0]
    arranged = InTransformersLayout(source, spec, held, wrapped=bool(config.get("text_config")))
    retyped = base is None or any(
        base.tensors.get(name, info).kind != info.kind for name, info in source.tensors.items()
    )
    retyped |= not _float_kinds(arranged) <= _float_kinds(source)
    write_safetensors(folder, _with_dtype(config, _dtype_for(arranged) if retyped else None), arranged)
    write_files(folder, companions)


def _float_kinds(source: Source) -> set[str]:
    return {info.kind for info in source.tensors.values() if info.kind in FLOAT_KINDS}


def _dtype_for(source: Source) -> str:
    """transformers casts every tensor to the config's dtype. Its usual kernels for experts do not run in float64."""
    return {"F16": "float16", "BF16": "bfloat16"}.get("+".join(_float_kinds(source)), "float32")


def _with_dtype(config: Mapping[str, Any], dtype: str | None) -> dict[str, Any]:
    """And with no quantisation."""
    edited = {key: value for key, value in config.items() if key not in CONFIG_KEYS}
    if config.get("text_config"):
        edited["text_config"] = _with_dtype(config["text_config"], dtype)
    keys = [key for key in DTYPE_KEYS if key in config] or DTYPE_KEYS[:1]
    return edited | dict.fromkeys(keys, dtype) if dtype else edited
