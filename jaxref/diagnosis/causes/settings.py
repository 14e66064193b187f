"""A setting of the model that the engine has another value for."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxref.diagnosis.causes.hypotheses import Change, Dial, Hypothesis, Part, Proposal, Variants, instead, setting
from jaxref.diagnosis.engine.faults import Faults
from jaxref.hooks.sites import Holds, Site
from jaxref.kernels.attention import UNLIMITED
from jaxref.layers.declaration import Layer, fields_of, with_each

ACTIVATION_NAMES = {
    "silu": "SiLU",
    "gelu": "exact GELU",
    "gelu_tanh": "tanh GELU",
    "gelu_sigmoid": "sigmoid GELU",
    "relu": "ReLU",
}
NO_CAP = 1e12


def numbers(parts: Sequence[Part]) -> Iterator[Proposal]:
    for own in sorted({part.sound.epsilon for part in parts if part.sound.epsilon})[:1]:
        yield Dial(functools.partial(_epsilon, own), own, (1.01 * own, 1e-3))
    for cap in (caps := sorted({part.sound.softcap for part in parts if part.sound.softcap})):
        yield Hypothesis("softcap", f"the softcap of {cap:g} is left out", instead("softcap", cap, NO_CAP))
        yield Dial(functools.partial(_softcap, cap), cap, (1.01 * cap,))
    if len(caps) > 1:
        yield Hypothesis("softcap", "every softcap is left out", setting(softcap=NO_CAP))


def _epsilon(own: float, value: float) -> Hypothesis:
    return Hypothesis("norm_epsilon", f"the norms' epsilon is {value:g} instead of {own:g}", setting(epsilon=value))


def _softcap(own: float, cap: float) -> Hypothesis:
    return Hypothesis("softcap", f"the softcap is {cap:g} instead of {own:g}", instead("softcap", own, cap))


def windows(parts: Sequence[Part], starts: Sequence[int]) -> Iterator[Proposal]:
    def other(own: int, window: int) -> Hypothesis:
        given, model = ("unlimited" if each == UNLIMITED else f"{each} keys" for each in (window, own))
        return Hypothesis("window", f"attention's window is {given} instead of {model}", instead("window", own, window))

    owns = sorted({part.sound.window for part in parts if part.sound.window})
    for own in owns:
        near = [] if own == UNLIMITED else [own + 1, own - 1, own + 2, 2 * own, UNLIMITED]
        # A wrong window shows no sooner than the shorter of the two ends.
        yield from (other(own, each) for each in sorted({*near, *owns} - {own}) if 0 < min(own, each) <= max(starts))
        if shorter := [other(own, start) for start in starts if 0 < start < own]:
            yield Variants(shorter)


def lost_states(starts: Sequence[int]) -> Iterator[Proposal]:
    def lost(position: int, what: str, fields: Sequence[str]) -> Hypothesis:
        change = setting(**dict.fromkeys(fields, position))
        return Hypothesis("lost_state", f"{what} lost before position {position}", change)

    for what, *fields in (
        ("the recurrent memory is", "memory_lost_at"),
        ("the convolution's inputs are", "ring_lost_at"),
        ("the recurrent memory and the convolution's inputs are", "memory_lost_at", "ring_lost_at"),
    ):
        if variants := [lost(start, what, fields) for start in starts if start]:
            yield Variants(variants)


def conventions(width: int) -> Iterator[Hypothesis]:
    """Each compiles a program."""

    def sites(layer: Any) -> list[Site]:
        return [each for each in layer.declare(width) if isinstance(each, Site)] if isinstance(layer, Layer) else []

    def shares_keys(layer: Any) -> bool:
        """With one key head, or one for each head, the two orders are the same."""
        counts = {dict(site.axes).get("heads") or 1 for site in sites(layer)}
        return any(1 < count < max(counts) for count in counts)

    def activates(layer: Any) -> bool:
        return any(site.holds is Holds.ACTIVATED for site in sites(layer))

    for pairing, other in (("halves", "neighbours"), ("neighbours", "halves")):
        yield Hypothesis("rope_pairing", f"rope pairs {other} instead of {pairing}", _in_spec("pairing", other))
    for order, other in (("grouped", "tiled"), ("tiled", "grouped")):
        words = f"heads share their keys {other} instead of {order}"
        yield Hypothesis("head_grouping", words, _in_spec("head_order", other, shares_keys))
    for normalise in (False, True):
        words = f"the chosen experts' weights are {'' if normalise else 'not '}renormalised"
        yield Hypothesis("renormalisation", words, _in_spec("normalise", normalise))
    for activation, name in ACTIVATION_NAMES.items():
        yield Hypothesis("activation", f"the activation is {name}", _in_spec("activation", activation, activates))


def _in_spec(name: str, value: Any, applies: Callable[[Any], bool] = lambda layer: True) -> Change:
    """Sets a field of the spec, wherever there is one of that name."""

    def changed(each: Any) -> Any:
        return replace(each, **{name: value}) if name in fields_of(each) and applies(each) else each

    def change(part: Part) -> Faults | None:
        other = with_each(part.sound.part, changed)
        return None if other == part.sound.part else part.sound.replace(part=other)

    return change
