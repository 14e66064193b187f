"""Writes an export as transformers lays a model out: safetensors, a config and the base's tokenizer files."""

import json
from pathlib import Path
from typing import Any

from safetensors.numpy import save

from jaxref.checkpoint.quantised.methods import CONFIG_KEYS
from jaxref.checkpoint.safetensors_file import INDEX, SINGLE
from jaxref.checkpoint.source import Source
from jaxref.corpus.input_files import COMPANIONS
from jaxref.loading.opening import Checkpoint
from jaxref.text.tokenizer_settings import TEMPLATE_FILES
from jaxref.weights.matrix import FLOAT_KINDS
from jaxref_training.export import Export
from jaxref_training.tokenizer_export import TOKENIZER_FILES, read_files, write_files
from jaxref_training.transformers_layout import InTransformersLayout

SHARD_BYTES = 1 << 30  # a shard is made in memory


def read_companions(base: Checkpoint, tokenizer: dict[str, bytes] | None = None) -> dict[str, bytes]:
    """The files that go with the weights. The files of another `tokenizer` take the place of the base's."""
    names = [name for name in (*COMPANIONS, *TEMPLATE_FILES.values()) if not (tokenizer and name in TOKENIZER_FILES)]
    return read_files(base.origin.location.folder, names) | (tokenizer or {})


def write_safetensors(folder: Path, base: Checkpoint, export: Export, companions: dict[str, bytes]) -> None:
    source = InTransformersLayout(base, export)
    shards = _shards(source)
    files = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for file, names in zip(files if len(shards) > 1 else [SINGLE], shards, strict=True):
        (folder / file).write_bytes(save({name: source.read(name) for name in names}, {"format": "pt"}))
    if len(shards) > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        total = sum(info.nbytes for info in source.tensors.values())
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))
    (folder / "config.json").write_text(json.dumps(_config(base, export, source), indent=2) + "\n")
    write_files(folder, companions)


def _shards(source: Source) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    filled = 0
    for name, info in source.tensors.items():
        if filled and filled + info.nbytes > SHARD_BYTES:
            shards, filled = [*shards, []], 0
        shards[-1].append(name)
        filled += info.nbytes
    return shards


def _config(base: Checkpoint, export: Export, written: Source) -> dict[str, Any]:
    """transformers casts every tensor to the config's dtype, which must therefore hold all their types exactly."""
    kinds = {info.kind for info in written.tensors.values() if info.kind in FLOAT_KINDS}
    retyped = any(base.source.tensors.get(name, info).kind != info.kind for name, info in export.tensors.items())
    retyped |= not kinds <= {info.kind for info in export.tensors.values()}
    dtype = "float64" if "F64" in kinds else {"F16": "float16", "BF16": "bfloat16"}.get("+".join(kinds), "float32")

    def edited(config: dict[str, Any]) -> dict[str, Any]:
        config = {key: value for key, value in config.items() if key not in CONFIG_KEYS}
        keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
        return config | dict.fromkeys(keys, dtype) if retyped else config

    config = edited(export.settings)
    return config | {"text_config": edited(config["text_config"])} if config.get("text_config") else config
