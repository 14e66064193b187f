"""What a checkpoint holds, and what a run of it needs, from its headers alone."""

import dataclasses
import math
from typing import Any

from jaxref.checkpoint.source import Source
from jaxref.kernels.tiles import tiles
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.implied import ImpliedSource
from jaxref.loading.layout import Layout
from jaxref.running.budget import activation_elements, least_budget, model_bytes, state_elements
from jaxref.spec import Spec, shown_fields


def inventory(checkpoint: Checkpoint, window: int) -> dict[str, Any]:
    spec, layout, source = checkpoint.spec, checkpoint.layout, checkpoint.source
    tensors = []
    types: dict[str, dict[str, int]] = {}
    for name, info in source.tensors.items():
        tensors.append({"name": name, "type": info.kind, "shape": info.shape, "bytes": info.nbytes})
        total = types.setdefault(info.kind, {"tensors": 0, "parameters": 0, "bytes": 0})
        total["tensors"] += 1
        total["parameters"] += math.prod(info.shape)
        total["bytes"] += info.nbytes
    return {
        "family": spec.family,
        "format": spec.format,
        "layers": spec.layers,
        "width": spec.width,
        "vocab": spec.vocab,
        "parameters": sum(total["parameters"] for total in types.values()),
        "bytes": sum(total["bytes"] for total in types.values()),
        "types": types,
        "window": window,
        "weights_found": not isinstance(source, ImpliedSource),
        "memory": _memory(spec, layout, source, window),
        "notes": spec.notes,
        "spec": _as_json(spec),
        "tensors": tensors,
    }


def _memory(spec: Spec, layout: Layout, source: Source, window: int) -> dict[str, int]:
    tile = min(tiles().weight_elements, spec.vocab * spec.width)
    logits = min(tiles().logit_elements, window * spec.vocab)
    parts = {
        "weights": model_bytes(layout, source),
        "state": 8 * state_elements(spec, window),
        "activations": 8 * (activation_elements(spec, min(window, tiles().chunk)) + tile + logits),
    }
    return parts | {
        "total": sum(parts.values()),
        "cache_per_token": 8 * (state_elements(spec, 1) - state_elements(spec, 0)),
        "least_budget": least_budget(layout, source),
    }


def _as_json(part: Any) -> Any:
    if dataclasses.is_dataclass(part):
        return {"type": type(part).__name__} | {name: _as_json(value) for name, value in shown_fields(part).items()}
    if isinstance(part, tuple):
        return [_as_json(item) for item in part]
    return part if isinstance(part, str | int | float | None) else repr(part)
