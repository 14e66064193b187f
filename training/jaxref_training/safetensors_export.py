"""Writes an export as transformers lays a model out: safetensors, a config and the base's tokenizer files."""

import json
from pathlib import Path
from typing import Any

from safetensors.numpy import save

from jaxref.checkpoint.quantised.methods import CONFIG_KEYS
from jaxref.checkpoint.safetensors_file import INDEX, SINGLE
from jaxref.input_files import COMPANIONS
from jaxref.loading.opening import Checkpoint
from jaxref.weights.matrix import FLOAT_KINDS
from jaxref_training.export import Export

SHARD_BYTES = 1 << 30  # a shard is made in memory


def read_companions(base: Checkpoint) -> dict[str, bytes]:
    """The files that go with the weights, and do not change."""
    files = {name: base.location.folder.find(name) for name in COMPANIONS}
    return {name: file.read(0, file.size).tobytes() for name, file in files.items() if file is not None}


def write_safetensors(folder: Path, base: Checkpoint, export: Export, companions: dict[str, bytes]) -> None:
    shards = _shards(export)
    files = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for file, names in zip(files if len(shards) > 1 else [SINGLE], shards, strict=True):
        (folder / file).write_bytes(save({name: export.read(name) for name in names}, {"format": "pt"}))
    if len(shards) > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        total = sum(info.nbytes for info in export.tensors.values())
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))
    (folder / "config.json").write_text(json.dumps(_config(base, export), indent=2) + "\n")
    for name, content in companions.items():
        (folder / name).write_bytes(content)


def _shards(export: Export) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    filled = 0
    for name, info in export.tensors.items():
        if filled and filled + info.nbytes > SHARD_BYTES:
            shards, filled = [*shards, []], 0
        shards[-1].append(name)
        filled += info.nbytes
    return shards


def _config(base: Checkpoint, export: Export) -> dict[str, Any]:
    """transformers casts every tensor to the config's dtype, which must therefore hold all their types exactly."""
    kinds = {info.kind for info in export.tensors.values() if info.kind in FLOAT_KINDS}
    retyped = any(base.source.tensors.get(name, info).kind != info.kind for name, info in export.tensors.items())
    dtype = "float64" if "F64" in kinds else {"F16": "float16", "BF16": "bfloat16"}.get("+".join(kinds), "float32")

    def edited(config: dict[str, Any]) -> dict[str, Any]:
        config = {key: value for key, value in config.items() if key not in CONFIG_KEYS}
        keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
        return config | dict.fromkeys(keys, dtype) if retyped else config

    config = edited(export.settings)
    return config | {"text_config": edited(config["text_config"])} if config.get("text_config") else config
