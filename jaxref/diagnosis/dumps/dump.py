"""What an engine computed, in whatever form it came, as plain arrays that fit the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxref.boundary.arrays import as_numpy
from jaxref.boundary.tokens import check_range, whole_numbers
from jaxref.diagnosis.dumps.logits import ANOTHER_MODEL, as_logits, spread_over
from jaxref.diagnosis.dumps.padding import Padding
from jaxref.diagnosis.dumps.sampling_rule import Rule
from jaxref.diagnosis.dumps.sites import as_sites, stream_after
from jaxref.diagnosis.dumps.values import Values, as_values, contexts_of, require_same, without_batch
from jaxref.diagnosis.reports.parts import NonFinite
from jaxref.errors import InputError
from jaxref.running.patches import Patches
from jaxref.running.watching import named_sites
from jaxref.spec import Spec


class PackedRow(NamedTuple):
    """A row of several sequences, and where one of them starts."""

    number: int
    tokens: np.ndarray
    start: int


@dataclass(frozen=True, eq=False)
class GivenImages:
    """Those of all the sequences that came together."""

    patches: Patches | None  # without them, the sites are the vectors that the text model reads
    sites: Mapping[str, Values]  # of the vision tower, each with all its rows


@dataclass(frozen=True)
class DumpImages:
    given: GivenImages
    rows: slice  # which of all their tokens are this sequence's
    grids: np.ndarray | None  # the rows and columns of each of its images, if rope sees those
    # The first token with wrong position_ids, and then the engine's and the model's.
    misplaced: tuple[int, list[int], list[int]] | None = None


@dataclass(frozen=True)
class Dump:
    """Each array is of the last positions of the tokens, or of all."""

    tokens: np.ndarray
    logits: Values | None
    layers: tuple[Values, ...] = ()  # after each block; the last may be normed already
    embedding: Values | None = None
    notes: tuple[str, ...] = ()
    sites: Mapping[str, Values] = field(default_factory=dict)  # in the order of computation
    positions: np.ndarray | None = None  # of the rows of logits that were given, if the others are only filled in
    padding: int = 0  # positions that the engine may have counted before the first token
    origin: int = 0  # the position of the first token, before which there is nothing
    unjudged: tuple[str, ...] = ()  # what its file holds besides
    excused: frozenset[int] = frozenset()  # tokens that a sound top k may lack
    untold: Mapping[int, int] = field(default_factory=dict)  # by position, entries of a top k whose token is not known
    greedy_from: int | None = None  # the first of the tokens that the engine chose greedily
    sampling: Rule | None = None  # after which its log-probabilities were taken
    images: DumpImages | None = None
    unbroken: int = 0  # its first so many tokens cannot be run without each other, since some see ahead
    packed: PackedRow | None = None
    drafts: Mapping[str, Any] = field(default_factory=dict)  # the drafter's arrays, by their names in it alone


@dataclass(frozen=True)
class GradientDump:
    """A dump's arrays that are named grad/NAME."""

    tokens: np.ndarray
    grads: Mapping[Any, Any]
    mask: np.ndarray | None
    position_ids: np.ndarray | None = None  # where the row is packed

    @classmethod
    def of(
        cls, tokens: np.ndarray, grads: Mapping[Any, Any], mask: Any, attention_mask: Any, position_ids: Any = None
    ) -> "GradientDump":
        tokens = without_batch("tokens", tokens, 1)
        padding = Padding.of(attention_mask, len(tokens))
        if mask is not None and padding.length < len(tokens):
            weights = without_batch("mask", mask, 1)
            mask = weights[padding.start : padding.stop]
            if len(weights) != len(tokens) or np.count_nonzero(mask) < np.count_nonzero(weights):
                raise InputError("mask must have a weight for each token, which is 0 wherever attention_mask is")
        starts, position_ids = padding.sequences_in(position_ids)
        if position_ids is not None:
            if padding.origin_of(position_ids):
                raise InputError("gradients are judged only for position_ids that start at 0")
            padding.rows_named_by(position_ids, 0)
        depths = np.arange(padding.length) - starts.repeat(np.diff(starts, append=padding.length))
        return cls(padding.removed("tokens", tokens), grads, mask, depths if len(starts) > 1 else None)


def as_dump(
    spec: Spec,
    tokens: Any,
    logits: Any = None,
    layers: Any = None,
    top_ids: Any = None,
    sites: Any = None,
    attention_mask: Any = None,
    positions: Any = None,
    position_ids: Any = None,
) -> Dump:
    tokens, notes = without_batch("tokens", whole_numbers("tokens", tokens), 1), list[str]()
    padding = Padding.of(attention_mask, len(tokens))
    tokens = padding.removed("tokens", tokens)
    if isinstance(sites, Mapping) and "logits" in sites:
        if logits is not None:
            require_same("logits", as_values("logits", logits), as_values("logits", sites["logits"]))
        logits = sites["logits"] if logits is None else logits
        sites = {name: array for name, array in sites.items() if name != "logits"}
    if logits is not None:
        logits = logits if isinstance(logits, Values) else as_values("logits", logits)
    elif top_ids is not None:
        raise InputError("top_ids needs their log-probabilities, as logits")
    origin = 0 if position_ids is None else padding.origin_of(position_ids)
    if position_ids is not None and not origin:
        if positions is None:
            positions = position_ids
        elif not np.array_equal(positions, position_ids):
            padding.rows_named_by(position_ids, 0)
    counted = padding.counted(positions)
    if positions is not None:
        positions = padding.rows_named_by(positions, len(logits.array) if logits else 0)
    if logits:
        rows = Padding.of(None, len(logits.array)) if positions is not None else padding
        logits, notes = as_logits(spec.vocab, logits, top_ids, rows)
    try:
        check_range(tokens, spec.vocab, spared=spec.placeholder)
    except InputError as error:
        raise InputError(f"{error}; {ANOTHER_MODEL}") from None
    streams = () if layers is None else _streams(spec, layers, padding)
    sites = {} if sites is None else as_sites(spec, sites, padding)
    if logits is None and not streams and not sites:
        raise InputError("there is nothing to judge: give logits, layers or sites")
    if positions is not None:
        if any(len(each.array) < len(tokens) for each in (*streams, *sites.values())):
            raise InputError("positions skips some tokens, so layers and sites must have a row for every token")
        logits = spread_over(logits, positions - positions[0], len(tokens) - positions[0])

    contexts = contexts_of(tokens)

    def placed(values: Values) -> Values:
        return replace(values, contexts=contexts[len(tokens) - len(values.array) :])

    streams, sites = tuple(map(placed, streams)), {name: placed(values) for name, values in sites.items()}
    embedding = streams[0] if len(streams) > spec.layers else None
    logits, streams = logits and placed(logits), streams[-spec.layers :]
    return Dump(tokens.astype(np.int32), logits, streams, embedding, (*notes,), sites, positions, counted, origin)


def by_layer(layers: Any, *, one_sequence: bool = True) -> Any:
    if not isinstance(layers, list | tuple):
        layers = as_numpy("layers", layers)
        if one_sequence and layers.ndim == 4 and len(layers) == 1 and layers.shape[1] > 1:
            layers = layers[0]
        if layers.ndim not in (3, 4):
            raise InputError(f"layers must have the shape [layers, time, width], not {list(layers.shape)}")
    return layers


def _streams(spec: Spec, layers: Any, padding: Padding) -> tuple[Values, ...]:
    if len(layers := by_layer(layers)) not in (spec.layers, spec.layers + 1):
        own = f"{spec.layers}, or one more with the embedding. Only a dump without logits may stop short"
        raise InputError(f"{ANOTHER_MODEL}: it has {len(layers)} layers, and the model {own}")
    streams = []
    for number, layer in enumerate(layers):
        stream = as_values(name := f"layers[{number}]", _side_by_side(spec, layer))
        width, expected = stream.array.shape[1], spec.width * spec.streams
        if width != expected and (width != spec.width or number < len(layers) - 1):
            raise InputError(f"{ANOTHER_MODEL}: its layers are {width} wide, and the model's {expected}")
        streams.append(replace(stream, array=padding.removed(name, stream.array)).rows())
    return tuple(streams)


def _side_by_side(spec: Spec, layer: Any) -> Any:
    """transformers gives each of DeepSeek-V4's streams its own row: [batch, time, streams, width]."""
    shape = tuple(getattr(layer, "shape", ()))
    return layer.reshape(*shape[:2], -1) if shape[2:] == (spec.streams, spec.width) else layer


def first_non_finite(spec: Spec, dump: Dump) -> NonFinite | None:
    """In the first array that has any, at the first position. `array` is a site's name, or the dump's own."""
    arrays: list[tuple[str, int | None, Values | None]] = [("embedding", None, dump.embedding)]
    for name, (place, _) in named_sites(spec).items():
        arrays.append((name, place, dump.sites.get(name)))
        if dump.layers and name == stream_after(place):
            arrays.append(("layers", place, dump.layers[place or 0]))
    for name, layer, values in [*arrays, ("logits", None, dump.logits)]:
        for start, stop in values.tiles() if values else ():
            array = values.rows(start, stop).array  # type: ignore[union-attr]
            if not (finite := np.isfinite(array)).all():
                row, channel = map(int, np.unravel_index(finite.argmin(), finite.shape))
                position = len(dump.tokens) - len(values.array) + start + row  # type: ignore[union-attr]
                return NonFinite(name, layer, position, channel, str(array[row, channel]))
    return None
