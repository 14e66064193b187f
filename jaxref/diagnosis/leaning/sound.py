"""The ways in which a sound engine's errors lean, since every position meets the same ones."""

import functools
from collections.abc import Callable, Collection

import numpy as np

from jaxref.diagnosis.engine.nudges import NarrowWeights, Nudges
from jaxref.diagnosis.engine.simulator import Simulator
from jaxref.diagnosis.leaning.errors import EvenErrors
from jaxref.diagnosis.precisions import F16_UNIT, F32_UNIT, Precision, Profile
from jaxref.hooks.modes import EXACT
from jaxref.hooks.scope import Hook
from jaxref.hooks.sites import Holds
from jaxref.layers.declaration import Weight
from jaxref.running.provenance import kinds_of
from jaxref.spec import MainPlace, Spec

FEWEST_UNITS = 16  # that fast exponentials, and long sums which lose their small terms, can take from a scale
SLIGHT = 0.1  # of the error's length
BITS = {Precision.BF16: 8, Precision.F16: 11, Precision.TF32: 11}


def allowed_change(profile: Profile, context: int) -> float:
    """In any one factor. A constant may be rounded to the engine's type, and a tensor core may cut two operands."""
    if profile.precision == Precision.F32 or profile.precision.is_llama_cpp:  # which sums attention in float16
        return max(FEWEST_UNITS, context**0.5) * (F32_UNIT if profile.precision == Precision.F32 else F16_UNIT)
    return profile.unit if profile.unit > F16_UNIT else 2 * F16_UNIT


def sound_effects(errors: EvenErrors, profile: Profile) -> list[np.ndarray]:
    """Those of each change that a sound engine may make, to any extent up to the whole."""
    simulator, effects = errors.simulator, list[np.ndarray]()

    def of(*changes: Callable[[MainPlace], Hook]) -> list[np.ndarray]:
        return list(errors.changes({"hooks": {at: (change(at),) for at in simulator.sound}} for change in changes))

    if bits := BITS.get(profile.precision):
        if kinds_of(simulator.executor.weights) - {"BF16", "F16" if bits > 8 else "BF16"}:
            effects += of(lambda _: NarrowWeights(bits, True, {}))
        vectors = {each.name: each for at in simulator.sound for each in _vectors(simulator.spec, at)}
        narrow = functools.partial(_with_narrow_vectors, simulator.spec, bits)
        for with_offset in {bool(each.offset) for each in vectors.values()} | {False}:
            together = of(functools.partial(narrow, vectors.keys(), with_offset))
            if np.linalg.norm(together) > SLIGHT:  # engines differ in which of them they keep wide
                together = of(*(functools.partial(narrow, [role], with_offset) for role in vectors))
            effects += together
    if profile.unit == F32_UNIT or profile.roundings != EXACT:
        effects += of(functools.partial(_with_shrunk_products, simulator, allowed_change(profile, simulator.context)))
    return [each for each in effects if each.any()]


def _vectors(spec: Spec, place: MainPlace) -> list[Weight]:
    return [each for each in spec.weights_of(place).values() if not each.is_matrix]


def _with_narrow_vectors(spec: Spec, bits: int, roles: Collection[str], with_offset: bool, place: MainPlace) -> Hook:
    own = _vectors(spec, place)
    return NarrowWeights(
        bits, False, {each.name: (each.name in roles, with_offset * (each.offset or 0.0)) for each in own}
    )


def _with_shrunk_products(simulator: Simulator, loss: float, place: MainPlace) -> Nudges:
    nudges, sites = Nudges.none(simulator.spec, place, simulator.context), simulator.spec.sites_of(place)
    for knob in nudges.knobs:
        if knob.setting == "scale" and sites[knob.name].holds is Holds.PRODUCT:
            nudges = nudges.turned(knob, -loss)
    return nudges
