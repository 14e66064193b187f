"""What a checkpoint holds, and what a run of it needs, from its headers alone."""

import dataclasses
import math
from typing import Any

from jaxref.architectures.shapes import block_shapes
from jaxref.checkpoint.opening import bind
from jaxref.checkpoint.source import Source
from jaxref.running.budget import is_sliced, least_budget, model_bytes
from jaxref.spec import Spec
from jaxref.state import state_shapes
from jaxref.tuning import tiles


def inventory(spec: Spec, source: Source, window: int) -> dict[str, Any]:
    tensors = [
        {"name": name, "type": info.kind, "shape": info.shape, "bytes": info.nbytes}
        for name, info in source.tensors.items()
    ]
    types: dict[str, dict[str, int]] = {}
    for info in source.tensors.values():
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
        "memory": _memory(spec, source, window),
        "notes": spec.notes,
        "spec": _as_json(spec),
        "tensors": tensors,
    }


def _memory(spec: Spec, source: Source, window: int) -> dict[str, int]:
    def state_bytes(capacity: int) -> int:
        return 8 * sum(math.prod(shape) for block in state_shapes(spec, 1, capacity) for shape in block)

    def outputs(shapes: Any) -> int:
        return sum(shape.axes[-2] for role, shape in shapes.items() if shape.is_matrix and not is_sliced(role))

    layout = bind(spec, source)[1]
    # Every projection's output twice over, for one chunk of tokens; a widened tile of weights; a tile of logits.
    widest = max(outputs(block_shapes(block, spec.width)) for block in set(spec.blocks))
    tile = min(tiles().weight_elements, spec.vocab * spec.width)
    activations = 8 * (
        2 * widest * min(window, tiles().chunk) + tile + min(tiles().logit_elements, window * spec.vocab)
    )
    parts = {"weights": model_bytes(layout, source), "state": state_bytes(window), "activations": activations}
    return parts | {
        "total": sum(parts.values()),
        "cache_per_token": state_bytes(1) - state_bytes(0),
        "least_budget": least_budget(layout, source),
    }


def _as_json(part: Any) -> Any:
    if dataclasses.is_dataclass(part):
        return {"type": type(part).__name__} | {
            field.name: _as_json(getattr(part, field.name)) for field in dataclasses.fields(part)
        }
    return [_as_json(item) for item in part] if isinstance(part, tuple) else part
