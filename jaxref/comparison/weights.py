"""Compares two checkpoints weight by weight, whatever their formats, on the host and a slice at a time.

Their common form pairs rope's channels by halves, groups the heads that share a key, and holds whole gains and -A.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxref.checkpoint.source import decode
from jaxref.layers.declaration import Layer
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.placement import Placement
from jaxref.model import Key
from jaxref.spec import shown_fields
from jaxref.weights.matrix import Matrix

ELEMENTS_AT_ONCE = 1 << 22
# Settings that differ between formats of one model. A GGUF keeps its vision tower in another file.
CONVENTIONS = ("format", "notes", "offset", "tied", "vision")
SETTING_TOLERANCE = 1e-6  # GGUF holds settings as float32


def compare_weights(a: Checkpoint, b: Checkpoint, advance: Callable[[int], None]) -> dict[str, Any]:
    """`relative_error` is |b - a| / |a| in the Frobenius norm, over a weight or over all that both sides have."""
    both_tied = a.spec.head.tied and b.spec.head.tied
    first, second = _placements(a, both_tied), _placements(b, both_tied)
    weights, unmatched, totals = [], [], np.zeros(2)
    for key in first | second:
        sides = first.get(key), second.get(key)
        entry: dict[str, Any] = {"layer": key[0], "role": key[1]}
        for name, checkpoint, at in zip("ab", (a, b), sides, strict=True):
            entry[name] = at and {"tensors": at.names, "type": at.kind(checkpoint.source), "shape": at.shape}
        if sides[0] and sides[1] and sides[0].shape == sides[1].shape:
            largest, squares = _differences(_values(a, key, sides[0]), _values(b, key, sides[1]))
            weights.append(entry | {"max_error": largest, "relative_error": _relative(squares)})
            totals += squares
        else:
            unmatched.append(entry)
        advance(1)
    identical = sum(weight["max_error"] == 0 for weight in weights)
    return {
        "compared": len(weights),
        "identical": identical,
        "max_error": float(np.max([weight["max_error"] for weight in weights], initial=0)),
        "relative_error": _relative(totals),
        "unmatched": unmatched,
        "settings": list(_differing("spec", a.spec, b.spec)),
        "weights": weights,
    }


def _placements(checkpoint: Checkpoint, both_tied: bool) -> dict[Key, Placement]:
    placements = {(layer, role): at for layer, role, at in checkpoint.layout}
    return placements if both_tied else {(None, "head"): placements[None, "embedding"]} | placements


def _values(checkpoint: Checkpoint, key: Key, at: Placement) -> Iterator[np.ndarray]:
    layer, role = key
    sublayers = getattr(checkpoint.spec.part(layer), "sublayers", ())
    owners = [each for each in sublayers if each.name == at.declared.sublayer]
    step = max(1, ELEMENTS_AT_ONCE // math.prod(at.shape[1:]))
    slices = np.split(np.arange(at.shape[0]), range(step, at.shape[0], step)) if at.declared.sliced else [None]
    for chosen in slices:
        values: Any = at.read(checkpoint.source, chosen)
        added: Any = 0
        if isinstance(values, Matrix):
            added = values.low_rank.up.astype(np.float64) @ values.low_rank.down if values.low_rank else 0
            stored = np.asarray(values.data)
            values = decode(stored, values.kind, values.columns, values.shared) if values.packed else stored
        values = values.astype(np.float64) + added + (at.declared.offset or 0)
        yield owners[0].layer.in_common_form(role.removeprefix(owners[0].roles), values) if owners else values


def _differences(first: Iterator[np.ndarray], second: Iterator[np.ndarray]) -> tuple[float, np.ndarray]:
    """The largest difference, and the sums of the squares of the differences and of the first. NaN spreads."""
    largest, squares = np.float64(0), np.zeros(2)
    with np.errstate(all="ignore"):
        for x, y in zip(first, second, strict=True):
            largest = np.maximum(largest, np.abs(y - x).max())
            squares += np.square(y - x).sum(), np.square(x).sum()
    return float(largest), squares


def _relative(squares: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return 0.0 if squares[0] == 0 else float(np.sqrt(squares[0] / squares[1]))


def _differing(path: str, a: Any, b: Any) -> Iterator[dict[str, str]]:
    a, b = (part.common_form() if isinstance(part, Layer) else part for part in (a, b))
    if dataclasses.is_dataclass(a) and type(a) is type(b):
        first, second = shown_fields(a), shown_fields(b)
        for name in (name for name in first | second if name not in CONVENTIONS):
            yield from _differing(f"{path}.{name}", first.get(name), second.get(name))
    elif isinstance(a, tuple) and isinstance(b, tuple):
        if len(a) != len(b):
            yield {"name": f"len({path})", "a": str(len(a)), "b": str(len(b))}
        for index, pair in enumerate(zip(a, b, strict=False)):
            yield from _differing(f"{path}[{index}]", *pair)
    elif not (math.isclose(a, b, rel_tol=SETTING_TOLERANCE) if type(a) is type(b) is float else a == b):
        yield {"name": path, "a": str(a), "b": str(b)}
