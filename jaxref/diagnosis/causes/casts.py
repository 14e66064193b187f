"""Arithmetic that is narrower than the engine declared.

Any small fault hides under a wider floor, so fitting one proves nothing. A rounding is named only if making it
predicts the error: its size, the position from which it shows, and its direction.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from jaxref.diagnosis.causes.hypotheses import Estimate
from jaxref.diagnosis.causes.screen import Places, Screen, at_floor
from jaxref.diagnosis.engine.noise import among, error_at
from jaxref.diagnosis.engine.simulator import Trial
from jaxref.diagnosis.floors.judgement import Judgement
from jaxref.diagnosis.floors.routes import judge
from jaxref.diagnosis.floors.scores import NOTICEABLE, RUN
from jaxref.diagnosis.precisions import Points, Precision, Profile
from jaxref.errors import UnsupportedError
from jaxref.hooks.sites import Holds

NARROW_TYPES = {Precision.BF16: ml_dtypes.bfloat16, Precision.F16: np.float16}
FP8_TYPES = ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn
STRAY_CASTS: dict[str, Points] = {
    "the output of the mixer's norm is": ("mixer.in",),
    "the output of the feed-forward's norm is": ("ffn.in",),
    "the output of each norm is": (Holds.NORMED,),
    "keys and values are": (Holds.CACHED,),
    "attention's scores are": (Holds.SCORES,),
    "attention's output is": (Holds.ATTENDED,),
    "each layer's output is": (Holds.UPDATE,),
    "the residual stream is": (Holds.STREAM,),
    "what each product reads is": (Holds.OPERAND,),
    "what each product gives is": (Holds.PRODUCT,),
}
TF32_PRODUCTS: tuple[Points, ...] = (Holds.OPERAND,), (Holds.OPERAND, Holds.QUERY, Holds.CACHED, Holds.CONVOLVED)
# Modes that can be declared. Each compiles a program, so it is tried only if the error is within its range: the least
# and the most that it makes, as multiples of what bfloat16 would at the same sites. The ranges are fitted.
INT8, FP8, FOUR_BITS = (1.6, 9.0), (10.0, 26.0), (26.0, 200.0)
MODES = {
    ("kv", Holds.CACHED): {
        "f16": (0.06, 0.25),
        "bf16": (0.5, 1.6),
        "fp8": FP8,
        "q8_0,q4_0": (9.0, 60.0),
        **dict.fromkeys(("q8_0", "q8_0+rotated", "int8_head", "int8_token"), INT8),
        **dict.fromkeys(("q4_0", "q4_0+rotated"), FOUR_BITS),
    },
    ("activations", Holds.OPERAND): {
        **dict.fromkeys(("int8", "int8_token"), INT8),
        **dict.fromkeys(("fp8", "fp8_tensor", "fp8_block"), FP8),
        **dict.fromkeys(("nvfp4", "mxfp4"), FOUR_BITS),
    },
}
# All fitted.
ALIGNED = 0.2  # the least cosine between two errors
CHANCE = 5.0  # standard deviations of a cosine that chance is allowed
COMMONER = 0.97  # times the misfit of TF32, since casts to float16 at many sites are much like it, and rarer
TRUNCATING = 3.0  # times the error of rounding: it is twice as large, and its sums do not cancel
SOUND = 0.7  # the usual score of a sound engine
SIZES = 0.55, 1.45  # of the error, over what is predicted
RUN_SIZES = 0.25, 3.0  # the same in each stretch of positions
AS_LARGE = 0.25, 2.0  # of the error, over a floor. The two types' ranges meet


def significant_bits(dtype: Any) -> int:
    return int(ml_dtypes.finfo(dtype).nmant) + 1


def sizes_against_types(screen: Screen) -> dict[Precision, float]:
    """The error, over what an engine of each narrower type would make."""
    profiles = (replace(screen.profile, precision=each) for each in NARROW_TYPES)
    narrower = [each for each in profiles if each.unit > screen.profile.unit]
    return {each.precision: _size(screen, screen.response_to({}, profile=each, seed=1)) for each in narrower}


def as_large_as(sizes: dict[Precision, float]) -> str | None:
    found = [precision for precision, size in sizes.items() if AS_LARGE[0] < size < AS_LARGE[1]]
    return np.dtype(NARROW_TYPES[found[-1]]).name if found else None


def to_narrower_types(screen: Screen, scopes: Sequence[Places], sizes: dict[Precision, float]) -> Iterator[Estimate]:
    """A whole engine's roundings have no direction that could be predicted, but they leave its values on a grid."""
    declared, array = screen.profile, np.asarray(screen.stage.output.array)
    if not any(size < AS_LARGE[1] for size in sizes.values()):
        return
    for precision, size in sizes.items():
        with np.errstate(over="ignore"):
            on_grid = np.array_equal(array.astype(dtype := NARROW_TYPES[precision]).astype(array.dtype), array)
        if on_grid and AS_LARGE[0] < size < AS_LARGE[1]:
            yield _judged_as(replace(declared, precision=precision), f"the engine computes in {np.dtype(dtype).name}")
    for scope in scopes:
        yield from _casts(screen, scope, [NARROW_TYPES[each] for each in sizes], truncates=False)
    # TF32 keeps as many bits as float16. Attention and a recurrence may or may not be among its products.
    for points in TF32_PRODUCTS * (declared.precision == Precision.F32):
        if misfit := _predicts(screen, _cast(screen, screen.scope, points, significant_bits(np.float16))):
            words = 'what each product reads is rounded to 11 significant bits, as with precision="tf32"'
            yield _judged_as(replace(declared, precision=Precision.TF32), words, misfit=misfit * COMMONER)


def truncations(screen: Screen) -> Iterator[Estimate]:
    types = [
        each for each in (*FP8_TYPES, *NARROW_TYPES.values()) if 2.0 ** -significant_bits(each) >= screen.profile.unit
    ]
    return _casts(screen, screen.scope, types, truncates=True)


def _judged_as(profile: Profile, words: str, scope: Places = (), misfit: float = 0.0) -> Estimate:
    def fits(faulty: Judgement) -> bool:
        standard = faulty.standard.afresh(profile=profile, trial=Trial(faulty.standard.trial.faults))
        return at_floor(judge(standard, faulty.stage).scores, faulty.scores)

    return Estimate("precision", words, scope, fits, misfit=misfit)


def _casts(screen: Screen, scope: Places, types: Sequence[Any], truncates: bool) -> Iterator[Estimate]:
    """The coarsest of the `types` comes first."""
    casts = dict(STRAY_CASTS)
    if len(screen.stage.places) <= 2:
        sites = [site for part in screen.parts(scope) for site in part.sites if error_at(site) is not None]
        casts |= {f"the value at {site.name} is": (site.name,) for site in sites if (site.name,) not in casts.values()}
    for what, points in casts.items():
        for dtype in (each for each in types if each not in FP8_TYPES or points in ((Holds.CACHED,), (Holds.OPERAND,))):
            response = _cast(screen, scope, points, bits := significant_bits(dtype), truncates)
            if misfit := _predicts(screen, response):
                words = f"{what} {'truncated' if truncates else 'rounded'} to {np.dtype(dtype).name}"
                profile = replace(screen.profile, extra=(points, 2.0**-bits * (TRUNCATING if truncates else 1)))
                places = tuple(part.place for part in screen.parts(scope) if among(part.sites, points).any())
                yield _judged_as(profile, words, places, misfit)
            if _size(screen, response) > SIZES[0]:
                break  # a finer type would make too little


def _cast(screen: Screen, scope: Places, points: Points, bits: int, truncates: bool = False) -> np.ndarray:
    """What a rounding at some sites does to the output, over the floor."""
    found = [(part, among(part.sites, points)) for part in screen.parts(scope)]
    faults = {part.place: part.narrowed(site_bits=bits * at, truncates=truncates) for part, at in found if at.any()}
    return screen.response(faults)


def by_modes(screen: Screen) -> Iterator[Estimate]:
    """A cache whose error begins late may be one that only decoding reads."""
    for (setting, holds), modes in MODES.items():
        declared = getattr(screen.profile.roundings, setting) != "exact"
        if declared or not screen.sites(screen.scope, holds) or (screen.late and holds is not Holds.CACHED):
            continue
        usual = screen.squares(_cast(screen, screen.scope, (holds,), significant_bits(ml_dtypes.bfloat16)))
        size = math.sqrt(
            np.median(((screen.squares(screen.error) - SOUND**2).clip(0) / (usual + 1e-300))[screen.shown])
        )
        for name in (name for name, (least, most) in modes.items() if least < size < most):
            mode = name + f"+from:{screen.onset}" * screen.late
            roundings = replace(screen.profile.roundings, **{setting: mode})
            try:
                # Only a noisy run makes the declared roundings, and float32's noise is too small to move them.
                response = screen.response_to({}, profile=Profile(Precision.F32, roundings))
            except UnsupportedError:  # the model's rows do not divide into this mode's blocks
                continue
            if misfit := _predicts(screen, response):
                words = f'the engine rounds as with {setting}="{mode}"'
                yield _judged_as(replace(screen.profile, roundings=roundings), words, misfit=misfit)


def _size(screen: Screen, response: np.ndarray) -> float:
    """The error, over what a sound engine's and the response make together, at the median position."""
    ratios = screen.squares(screen.error) / (screen.squares(response) + SOUND**2)
    return math.sqrt(np.median(ratios[screen.shown]))


def _predicts(screen: Screen, response: np.ndarray) -> float:
    """The misfit that a rounding's response leaves, or 0 if that has another size, onset or direction."""
    own, predicted = screen.squares(screen.error), screen.squares(response)
    known = np.flatnonzero(screen.stage.output.counts())
    for rows in np.array_split(known, max(len(known) // RUN, 1)):
        # A sound engine can lie far below its floor, so a stretch is too quiet only where much was predicted.
        least = RUN_SIZES[0] * (np.median(predicted[rows]) > NOTICEABLE**2)
        if not least <= np.median(np.sqrt(own / (predicted + SOUND**2))[rows]) < RUN_SIZES[1]:
            return 0.0
    if not SIZES[0] < _size(screen, response) < SIZES[1]:
        return 0.0
    cosines = screen.products(screen.error, response) / np.sqrt(own * predicted + 1e-300)
    cosine = float(np.median(cosines[screen.shown]))
    # A repeated token repeats its roundings, and logits have no more directions than the stream has.
    tokens = len(set(screen.stage.tokens[screen.positions[screen.shown]].tolist()))
    elements = tokens * min(np.median(screen.counts[screen.shown]), screen.simulator.spec.width)
    return screen.misfit(screen.error - response) * (cosine > max(ALIGNED, CHANCE / math.sqrt(elements)))
