"""What an engine computed, in whatever form it came, as plain arrays that fit the model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxref.arrays import as_numpy
from jaxref.diagnosis.precisions import BF16_UNIT, F16_UNIT, F32_UNIT
from jaxref.diagnosis.report_parts import NonFinite
from jaxref.errors import InputError
from jaxref.spec import Spec
from jaxref.tokens import check_range, whole_numbers

UNITS = {"float64": 0.0, "float32": F32_UNIT, "float16": F16_UNIT, "bfloat16": BF16_UNIT}
MOST_PADDING = 1024  # entries by which an engine's vocabulary may differ from the model's
ANOTHER_MODEL = "the dump seems to be of another model"


@dataclass(frozen=True)
class Values:
    """[positions, channels], with what was lost when they were stored."""

    array: np.ndarray
    unit: float = 0.0  # the largest relative error of the stored type
    normalised: bool = False  # log-probabilities, which stand for logits up to a constant in each row
    step: np.ndarray | None = None  # of each row's codes, in a llama.cpp base file
    known: np.ndarray | None = None  # such a file clips the others

    def head(self, rows: int) -> "Values":
        arrays = {name: getattr(self, name) for name in ("array", "step", "known")}
        return replace(self, **{name: array[:rows] for name, array in arrays.items() if array is not None})


@dataclass(frozen=True)
class Dump:
    tokens: np.ndarray
    logits: Values  # at the last positions
    layers: tuple[Values, ...] = ()  # after each block; the last may be normed already
    embedding: Values | None = None
    notes: tuple[str, ...] = ()


def as_dump(spec: Spec, tokens: Any, logits: Any, layers: Any = None) -> Dump:
    tokens = _without_batch("tokens", whole_numbers("tokens", tokens), 1)
    logits = logits if isinstance(logits, Values) else _values("logits", logits)
    rows, entries = logits.array.shape
    if abs(entries - spec.vocab) > MOST_PADDING or 2 * entries <= spec.vocab:
        swapped = ", or its axes are swapped" * (rows == spec.vocab)
        raise InputError(f"{ANOTHER_MODEL}{swapped}: it has {entries} logits a position, and the model {spec.vocab}")
    try:
        check_range(tokens, spec.vocab)
    except InputError as error:
        raise InputError(f"{error}; {ANOTHER_MODEL}") from None
    if rows > len(tokens):
        raise InputError(f"the dump has logits at {rows} positions, but only {len(tokens)} tokens")

    notes = []
    logits = replace(logits, normalised=logits.normalised or _sum_to_one(logits))
    if entries != spec.vocab:
        known = None if logits.known is None else logits.known[:, : spec.vocab]
        logits = replace(logits, array=logits.array[:, : spec.vocab], known=known)
        notes.append(f"The dump has {entries} logits a position and the model {spec.vocab}; the surplus is not judged.")
    if logits.normalised:
        notes.append("The dump holds log-probabilities, so an error common to all of a position's logits cannot show.")
    streams = () if layers is None else _streams(spec, layers, len(tokens))
    embedding = streams[0] if len(streams) > spec.layers else None
    return Dump(tokens.astype(np.int32), logits, streams[-spec.layers :], embedding, tuple(notes))


def _streams(spec: Spec, layers: Any, time: int) -> tuple[Values, ...]:
    if not isinstance(layers, list | tuple):
        layers = as_numpy("layers", layers)
        if layers.ndim == 4 and len(layers) == 1 and layers.shape[1] > 1:
            layers = layers[0]
        if layers.ndim not in (3, 4):
            raise InputError(f"layers must have the shape [layers, time, width], not {list(layers.shape)}")
    if len(layers) not in (spec.layers, spec.layers + 1):
        own = f"{spec.layers}, or one more with the embedding"
        raise InputError(f"{ANOTHER_MODEL}: it has {len(layers)} layers, and the model {own}")
    streams = tuple(_values(f"layers[{number}]", layer) for number, layer in enumerate(layers))
    for number, stream in enumerate(streams):
        (rows, width), expected = stream.array.shape, spec.width * spec.streams
        if width != expected and (width != spec.width or number < len(streams) - 1):
            raise InputError(f"{ANOTHER_MODEL}: its layers are {width} wide, and the model's {expected}")
        if rows != time:
            raise InputError(f"layers must hold every position: layers[{number}] has {rows}, for {time} tokens")
    return streams


def _values(name: str, given: Any) -> Values:
    array = as_numpy(name, given)
    if array.dtype.name not in UNITS:
        raise InputError(f"{name} must be floats of 16, 32 or 64 bits, not {array.dtype}")
    if not array.size:
        raise InputError(f"{name} is empty")
    array = _without_batch(name, array[None] if array.ndim == 1 else array, 2)
    return Values(array.astype(np.float64 if array.itemsize == 8 else np.float32), UNITS[array.dtype.name])


def _without_batch(name: str, array: np.ndarray, axes: int) -> np.ndarray:
    if array.ndim == axes + 1 and len(array) == 1:
        return array[0]
    if array.ndim != axes:
        raise InputError(f"{name} must be of one sequence, but has the shape {list(array.shape)}: check each row alone")
    return array


def _sum_to_one(values: Values) -> bool:
    """Loosely, since the engine may have normalised in 16 bits. To be wrong here costs one constant a position."""
    with np.errstate(all="ignore"):
        totals = np.log(np.exp(values.array[:64]).sum(axis=-1))
    return bool((np.abs(totals) < 0.1).mean() > 0.75)


def first_non_finite(dump: Dump) -> NonFinite | None:
    """In the first array that has any, at the first position."""
    arrays: list[tuple[str, int | None, Values | None]] = [("embedding", None, dump.embedding)]
    arrays += [("layers", layer, values) for layer, values in enumerate(dump.layers)]
    for name, layer, values in [*arrays, ("logits", None, dump.logits)]:
        if values is not None and not (finite := np.isfinite(values.array)).all():
            row, channel = map(int, np.unravel_index(finite.argmin(), finite.shape))
            position = len(dump.tokens) - len(finite) + row
            return NonFinite(name, layer, position, channel, str(values.array[row, channel]))
    return None
