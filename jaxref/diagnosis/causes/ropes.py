"""Rope that turns by the wrong angles."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.diagnosis.causes.casts import NARROW_TYPES, significant_bits
from jaxref.diagnosis.causes.hypotheses import GENERAL, Change, Dial, Hypothesis, Part, Proposal, Variants, joined
from jaxref.diagnosis.engine.faults import Faults
from jaxref.hooks.sites import Holds
from jaxref.kernels.attention import UNLIMITED
from jaxref.layers.rope import Rope, axes_in_runs, axes_in_turn

BASES = (1e3, 1e4, 1e5, 1e6, 1e7)
FAR_OFFSETS = (*range(2, 17), 32, 64)

# Of a part's rope and its context. None where the fault cannot be.
Frequencies = Callable[[Rope, int], np.ndarray | None]


def frequencies(parts: Sequence[Part]) -> Iterator[Proposal]:
    ropes = [part.sound.rope for part in parts if part.sound.rope]
    yield Hypothesis("rope_scaling", "rope's scaling is ignored", _turning(_unscaled))
    for gain in sorted({rope.gain for rope in ropes if rope.scaling}):
        yield Dial(_unscaled_with_gain, None, (0.99 * gain**-2,))
    for sound in [part.sound for part in parts if part.sound.rope and part.sound.rope.short_context][:1]:
        used, own = ("short", "long") if sound.context else ("long", "short")
        words = f"LongRope takes its {used} factors instead of its {own} ones"
        yield Hypothesis("rope_scaling", words, _turning(_other_set))
    for base in sorted({rope.base for rope in ropes}):
        yield Dial(functools.partial(_base, base), base, (1.001 * base, *BASES))
    yield Dial(_stretched, 1.0, (1.001, 0.25))
    for dtype in NARROW_TYPES.values():
        words = f"rope's frequencies are stored as {np.dtype(dtype).name}"
        yield Hypothesis("precision", words, _turning(functools.partial(_stored_as, dtype)))


def sections(own: Sequence[int]) -> Iterator[Hypothesis]:
    """`own` has the axis that each pair follows: time, row or column, or in a tower only row or column."""
    axes, counts = np.array(own, np.int32), np.bincount(own, minlength=2).tolist()
    last = len(counts) - 1
    others: dict[str, Any] = {
        "rope has an image's rows and columns exchanged": np.where(axes >= last - 1, 2 * last - 1 - axes, axes)
    }
    if len(counts) == 3:
        in_runs, in_turn = axes_in_runs(counts), axes_in_turn(counts, len(own))
        others |= {
            "rope gives time, row and column a run of frequencies each, and does not interleave them": in_runs,
            "rope interleaves time, row and column, and does not give each a run of frequencies": in_turn,
            "rope turns every pair by a token's time, and none by its row or column": 0 * axes,
            "rope counts an image's tokens as it does text, and knows no rows or columns": 0 * axes - 1,
        }
    for words, other in others.items():
        if not np.array_equal(other, axes):
            yield Hypothesis("rope_sections", words, functools.partial(_on_axes, np.array(other, np.int32)))


def _on_axes(axes: np.ndarray, part: Part) -> Faults | None:
    return part.sound.replace(axis_of_pair=axes) if part.sound.rope else None


def _turning(make: Frequencies) -> Change:
    def change(part: Part) -> Faults | None:
        made = make(part.sound.rope, part.sound.context) if part.sound.rope else None
        return None if made is None else part.sound.replace(frequencies=np.stack([made, made]))

    return change


def _unscaled(rope: Rope, context: int) -> np.ndarray | None:
    return replace(rope, scaling=None).frequencies() if rope.scaling else None


def _unscaled_with_gain(factor: float) -> Hypothesis:
    """YaRN and LongRope also sharpen attention, by a gain in the rope or by the layer's scale."""

    def change(part: Part) -> Faults | None:
        factors = np.where([site.holds is Holds.QUERY for site in part.sites], factor, 1.0)
        return (faults := _turning(_unscaled)(part)) and faults.replace(factors=factors)

    words = f"rope's scaling is ignored, and with it a factor of {1 / factor:.4g} in attention's scale"
    return Hypothesis("rope_scaling", words, change)


def _other_set(rope: Rope, context: int) -> np.ndarray | None:
    return rope.frequencies(UNLIMITED - context) if rope.short_context else None


def _base(own: float, base: float) -> Hypothesis:
    def make(rope: Rope, context: int) -> np.ndarray | None:
        return replace(rope, base=base).frequencies(context) if rope.base == own and base > 1 else None

    return Hypothesis("rope_base", f"rope's base is {base:.10g} instead of {own:.10g}", _turning(make))


def _stretched(factor: float) -> Hypothesis:
    change = _turning(lambda rope, context: factor * rope.frequencies(context))
    return Hypothesis("rope_scaling", f"rope turns {factor:.9g} times as fast as the model's", change, GENERAL)


def _stored_as(dtype: Any, rope: Rope, context: int) -> np.ndarray:
    return rope.frequencies(context).astype(dtype).astype(np.float64)


def offset(start: int, by: int) -> Hypothesis:
    words = f"positions are {abs(by)} too {'high' if by > 0 else 'low'} from position {start} on"
    shifted = {"offset": by, "rope_changes_at": start}
    return Hypothesis("position_offset", words, lambda part: part.sound.replace(**shifted) if part.sound.rope else None)


def from_a_position(starts: Sequence[int], far: bool, origin: int) -> Iterator[Proposal]:
    def switched(start: int) -> Hypothesis:
        def change(part: Part) -> Faults | None:
            if not ((rope := part.sound.rope) and rope.short_context):
                return None
            both = np.stack([rope.frequencies(0), rope.frequencies(UNLIMITED)])
            return part.sound.replace(frequencies=both, rope_changes_at=start)

        words = f"LongRope takes its short factors before position {start}, and its long ones from there on"
        return Hypothesis("rope_scaling", words, change)

    if origin and 0 in starts:
        yield offset(0, -origin)
    if starts := [start for start in starts if start]:
        yield from (Variants([offset(start, by) for start in starts]) for by in (1, -1, 2))
        # A far offset does not point the way of a near one, but it shows at once.
        yield from (offset(starts[0], sign * by) for by in FAR_OFFSETS * far for sign in (-1, 1))
        yield from (Variants([offset(start, times * start) for start in starts]) for times in (-1, 1))
        if origin:
            yield Variants([offset(start, -origin) for start in starts])
        yield Variants([switched(start) for start in starts])


def narrow_angles() -> Iterator[Hypothesis]:
    """An engine that keeps to its own type in rope may round the frequencies, the positions or their product."""

    def rounded(dtype: Any, what: Sequence[str]) -> Hypothesis:
        def change(part: Part) -> Faults | None:
            if not (rope := part.sound.rope):
                return None
            bits, angles = significant_bits(dtype), np.array([site.holds is Holds.ANGLE for site in part.sites])
            faults = part.narrowed(
                site_bits=bits * angles * ("angles" in what), position_bits=bits * ("positions" in what)
            )
            stored = np.stack([_stored_as(dtype, rope, faults.context)] * 2)
            return faults.replace(frequencies=stored) if "frequencies" in what else faults

        return Hypothesis("precision", f"rope's {joined(what, 'and')} are rounded to {np.dtype(dtype).name}", change)

    for dtype in NARROW_TYPES.values():
        for what in (["angles"], ["positions"], ["frequencies", "angles"], ["frequencies", "positions", "angles"]):
            yield rounded(dtype, what)
