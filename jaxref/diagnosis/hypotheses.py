"""Faults that engines are known to have, each as a change to a block's or the head's `Tweaks`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from jaxref.diagnosis.faults import NEVER, Tweaks
from jaxref.layers.rope import frequencies
from jaxref.spec import Attention, Block, Experts, FeedForward, GatedDelta

# Gives None for a part that cannot have the fault.
Change = Callable[[Tweaks], Tweaks | None]

ROPE_BASES = (1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 1e7)
EPSILONS = (1e-12, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3)
SCALE_FACTORS = (0.25, 0.5, 0.5**0.5, 0.95, 1.05, 2**0.5, 2.0, 4.0, 8.0)
ACTIVATION_NAMES = {
    "silu": "SiLU",
    "gelu": "exact GELU",
    "gelu_tanh": "tanh GELU",
    "gelu_sigmoid": "sigmoid GELU",
    "relu": "ReLU",
}
NO_CAP = 1e12
ONSET_SLACK = range(-6, 2)  # a weak fault shows a few positions after it begins


@dataclass(frozen=True)
class Hypothesis:
    cause: str
    words: str  # what the engine does, to follow "The dump fits if"
    change: Change


@dataclass(frozen=True)
class Dial:
    """Hypotheses that differ by one positive number, with the values to start from."""

    at: Callable[[float], Hypothesis]
    starts: Sequence[float]


def without_compiling(parts: Sequence[Tweaks], onset: int) -> Iterator[Hypothesis | Dial]:
    """For these parts of a model, and a fault that shows from the position `onset`."""
    starts = [onset + shift for shift in ONSET_SLACK if onset + shift > 0]
    yield Dial(functools.partial(_epsilon, parts[0].epsilon), EPSILONS)
    yield Dial(_attention_scale, SCALE_FACTORS)
    for base in {_rope(part).base for part in parts if _rope(part)}:
        yield Dial(functools.partial(_rope_base, base), (0.99 * base, 1.2 * base, *ROPE_BASES))
    for cap in {part.softcap for part in parts if part.softcap}:
        yield Hypothesis("softcap", f"the softcap of {cap:g} is left out", _softcap(cap, NO_CAP).change)
        yield Dial(functools.partial(_softcap, cap), (0.6 * cap, 1.5 * cap))
    if any(part.softcap for part in parts):
        yield Hypothesis("softcap", "every softcap is left out", lambda part: _set(part, "softcap", NO_CAP))
    yield from _windows(parts, starts)
    yield from _vectors(parts)
    yield from map(_narrow_frequencies, (np.float16, ml_dtypes.bfloat16))
    for start in starts:
        yield from (_position_offset(start, offset) for offset in dict.fromkeys((1, -1, 2, -start)))
        yield _lost(start, "the gated-delta memory is", "memory_lost_at")
        yield _lost(start, "the convolution's inputs are", "ring_lost_at")
        yield _lost(start, "the gated-delta memory and the convolution's inputs are", "memory_lost_at", "ring_lost_at")


def with_compiling() -> Iterator[Hypothesis]:
    for pairing, other in (("halves", "neighbours"), ("neighbours", "halves")):
        yield Hypothesis("rope_pairing", f"rope pairs {other} instead of {pairing}", functools.partial(_pairing, other))
    for order, other in (("grouped", "tiled"), ("tiled", "grouped")):
        words = f"heads share their keys {other} instead of {order}"
        yield Hypothesis("head_grouping", words, functools.partial(_head_order, other))
    for normalise in (False, True):
        words = f"the chosen experts' weights are {'' if normalise else 'not '}renormalised"
        yield Hypothesis("renormalisation", words, functools.partial(_renormalisation, normalise))
    for activation, name in ACTIVATION_NAMES.items():
        yield Hypothesis("activation", f"the activation is {name}", functools.partial(_activation, activation))


def _mixer(part: Tweaks) -> Any:
    return part.spec.mixer if isinstance(part.spec, Block) else None


def _rope(part: Tweaks) -> Any:
    return getattr(_mixer(part), "rope", None)


def _set(part: Tweaks, name: str, value: Any) -> Tweaks | None:
    return None if getattr(part, name) is None else part.replace(**{name: value})


def _epsilon(own: float, value: float) -> Hypothesis:
    words = f"the norms' epsilon is {value:g} instead of {own:g}"
    return Hypothesis("norm_epsilon", words, lambda part: part.replace(epsilon=value))


def _attention_scale(factor: float) -> Hypothesis:
    words = f"attention's scale is {factor:g} times the model's"
    return Hypothesis("attention_scale", words, lambda part: _set(part, "scale", factor * (part.scale or 0)))


def _rope_base(own: float, base: float) -> Hypothesis:
    def change(part: Tweaks) -> Tweaks | None:
        rope = _rope(part)
        matches = rope and rope.base == own and base > 1
        return part.replace(frequencies=frequencies(replace(rope, base=base))) if matches else None

    return Hypothesis("rope_base", f"rope's base is {base:.10g} instead of {own:.10g}", change)


def _softcap(own: float, cap: float) -> Hypothesis:
    words = f"the softcap is {cap:g} instead of {own:g}"
    return Hypothesis("softcap", words, lambda part: part.replace(softcap=cap) if part.softcap == own else None)


def _windows(parts: Sequence[Tweaks], starts: list[int]) -> Iterator[Hypothesis]:
    def change(own: int, window: int, part: Tweaks) -> Tweaks | None:
        return part.replace(window=window) if part.window == own else None

    def name(window: int) -> str:
        return "unlimited" if window == NEVER else f"{window} keys"

    owns = sorted({part.window for part in parts if part.window})
    for own in owns:
        near = [] if own == NEVER else [own + 1, own - 1, own + 2, 2 * own, NEVER]
        for window in sorted({*near, *owns, *(start for start in starts if start < own)} - {own, 0}):
            words = f"attention's window is {name(window)} instead of {name(own)}"
            yield Hypothesis("window", words, functools.partial(change, own, window))


def _vectors(parts: Sequence[Tweaks]) -> Iterator[Hypothesis]:
    def edit(roles: Sequence[str], factor: float, term: float) -> Change:
        def change(part: Tweaks) -> Tweaks | None:
            edits = {role: np.array([factor, term], np.float64) for role in roles if role in part.vectors}
            return part.replace(vectors=part.vectors | edits) if edits else None

        return change

    def groups(suffix: str, *together: tuple[str, list[str]]) -> Iterator[tuple[str, list[str]]]:
        roles = sorted({role for part in parts for role in part.vectors if role.endswith(suffix)})
        yield from ((f"the {'final norm' if role == 'norm' else role.replace('_', ' ')}", [role]) for role in roles)
        if len(roles) > 1:
            # A gated-delta layer's own gain is stored whole in every family.
            yield from (*together, (f"every {suffix}", [role for role in roles if role != "memory_norm"]))

    for name, roles in groups("norm", ("every query and key norm", ["query_norm", "key_norm"])):
        yield Hypothesis("norm_offset", f"the gain of {name} lacks its 1", edit(roles, 1, -1))
        yield Hypothesis("norm_offset", f"the gain of {name} has a 1 added", edit(roles, 1, 1))
    for name, roles in groups("bias", ("every query, key and value bias", ["query_bias", "key_bias", "value_bias"])):
        yield Hypothesis("dropped_bias", f"{name} is dropped", edit(roles, 0, 0))
    yield Hypothesis("sinks", "attention's sinks are left out", edit(["sinks"], 0, -1e4))
    yield Hypothesis("sinks", "attention's sinks are 0", edit(["sinks"], 0, 0))


def _narrow_frequencies(dtype: Any) -> Hypothesis:
    def change(part: Tweaks) -> Tweaks | None:
        own = part.frequencies
        return None if own is None else part.replace(frequencies=own.astype(dtype).astype(np.float64))

    return Hypothesis("precision", f"rope's frequencies are stored as {np.dtype(dtype).name}", change)


def _position_offset(start: int, offset: int) -> Hypothesis:
    words = f"positions are {abs(offset)} too {'high' if offset > 0 else 'low'} from position {start} on"
    return Hypothesis(
        "position_offset", words, lambda part: part.replace(offset=offset, offset_from=start) if _rope(part) else None
    )


def _lost(position: int, what: str, *fields: str) -> Hypothesis:
    def change(part: Tweaks) -> Tweaks | None:
        return part.replace(**dict.fromkeys(fields, position)) if isinstance(_mixer(part), GatedDelta) else None

    return Hypothesis("lost_state", f"{what} lost before position {position}", change)


def _with_block(part: Tweaks, **changes: Any) -> Tweaks | None:
    spec = replace(part.spec, **changes)
    return None if spec == part.spec else part.replace(spec=spec)


def _pairing(pairing: str, part: Tweaks) -> Tweaks | None:
    rope = _rope(part)
    return _with_block(part, mixer=replace(_mixer(part), rope=replace(rope, pairing=pairing))) if rope else None


def _head_order(order: Any, part: Tweaks) -> Tweaks | None:
    if not isinstance(mixer := _mixer(part), Attention | GatedDelta):
        return None
    shared = 1 < mixer.key_heads < (mixer.heads if isinstance(mixer, Attention) else mixer.value_heads)
    return _with_block(part, mixer=replace(mixer, head_order=order)) if shared else None


def _renormalisation(normalise: bool, part: Tweaks) -> Tweaks | None:
    layer = getattr(part.spec, "feed_forward", None)
    return _with_block(part, feed_forward=replace(layer, normalise=normalise)) if isinstance(layer, Experts) else None


def _activation(activation: Any, part: Tweaks) -> Tweaks | None:
    match layer := getattr(part.spec, "feed_forward", None):
        case FeedForward():
            return _with_block(part, feed_forward=replace(layer, activation=activation))
        case Experts():
            expert, shared = (each and replace(each, activation=activation) for each in (layer.expert, layer.shared))
            return _with_block(part, feed_forward=replace(layer, expert=expert, shared=shared))  # type: ignore[arg-type]
    return None
