"""What the names and shapes of a checkpoint's tensors do not tell an engine's author, for `inspect --layout`."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxref.layers.declaration import fields_of
from jaxref.layers.rope import Rope
from jaxref.loading.layout import Layout
from jaxref.loading.placement import Placement
from jaxref.spec import Block, Spec


def conventions(spec: Spec, layout: Layout) -> list[dict[str, Any]]:
    """One entry for the ends, and one for each set of layers that are alike, under the names of its first."""
    entries = [{"layers": [], "ropes": [], "head_orders": {}, **_of_tensors(layout.outer)}]
    for block in dict.fromkeys(spec.blocks):
        layers = [layer for layer, other in enumerate(spec.blocks) if other == block]
        own = {"layers": layers, "ropes": list(_ropes(block)), "head_orders": _head_orders(block)}
        entries.append(own | _of_tensors(layout.blocks[layers[0]]))
    return entries


def _of_tensors(placements: Mapping[str, Placement]) -> dict[str, Any]:
    by_tensor: dict[str, list[Placement]] = {}
    for at in placements.values():
        by_tensor.setdefault(at.names[0], []).append(at)
    return {
        "fused": [fused for name, held in by_tensor.items() if (fused := _fused(name, held))],
        "gains_minus_one": [name for name, held in by_tensor.items() if held[0].declared.offset],
        "transposed": [name for name, held in by_tensor.items() if held[0].transposed],
    }


def _fused(name: str, held: list[Placement]) -> dict[str, Any] | None:
    """Along its `axis`, the tensor `repeats` these `runs`. Each symbol's rows are in their own order."""
    first, shape = held[0], held[0].stored_shapes[0]
    if first.sharded or not (first.rows or len(first.declared.parts) > 1):
        return None
    axis = len(shape) - (1 if first.transposed or not first.is_matrix else 2) if first.rows else 0
    symbols = np.full(shape[axis], "unused", object)
    for at in held:
        rows = at.rows.index() if at.rows else np.arange(len(symbols))
        names, counts = zip(*at.declared.parts or [(at.declared.name, 1)], strict=True)
        symbols[rows] = np.resize(np.repeat(names, counts), len(rows))
    runs = [{"symbol": symbol, "count": len(list(run))} for symbol, run in itertools.groupby(symbols)]
    period = next(count for count in range(1, len(runs) + 1) if runs[:count] * (len(runs) // count) == runs)
    return {"tensor": name, "axis": axis, "repeats": len(runs) // period, "runs": runs[:period]}


def _ropes(block: Block) -> Iterator[dict[str, Any]]:
    for sublayer in block.sublayers:
        owners = {sublayer.name: sublayer.layer, f"{sublayer.name}.indexer": getattr(sublayer.layer, "indexer", None)}
        for name, owner in owners.items():
            if isinstance(rope := getattr(owner, "rope", None), Rope):
                turned = "each head" if hasattr(owner, "head_dim") else "each rotated query and key"
                pairs = {"channels": rope.dims, "pairing": rope.pairing, "trailing": rope.trailing}
                yield {"site": f"{name} rope", "of": turned, **pairs}


def _head_orders(block: Block) -> dict[str, str]:
    settings = {sublayer.name: fields_of(sublayer.layer) for sublayer in block.sublayers}
    return {name: own["head_order"] for name, own in settings.items() if "head_order" in own}
