"""An engine may soundly change a quantised checkpoint's scales as it loads them. vLLM does so in two ways."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax.numpy as jnp

from jaxref.diagnosis.precisions import Profile
from jaxref.hooks.mode_names import operand_mode
from jaxref.hooks.modes import Activations
from jaxref.running.executor import Executor
from jaxref.running.provenance import asks_of
from jaxref.weights.matrix import Matrix
from jaxref.weights.schemes import OPERAND_SCALE, Asks, Scale, Scheme

STRAINED = 1.15  # times the floor: more than an engine has that keeps the scales
ALLOWED = "The error is larger than the checkpoint's own scales explain. So this verdict allows for an engine that"
BLOCKS = "rounds block-FP8 weights again, to scales that are powers of two, as vLLM does on Hopper and Blackwell"
EXPERTS = "gives all experts the largest of their activation scales, as vLLM does"

Measured = TypeVar("Measured")


def allowing_for_rescaling(
    executor: Executor, profile: Profile, measure: Callable[[Profile], Measured], strain: Callable[[Measured], float]
) -> tuple[Measured, list[str]]:
    """With a note, if the checkpoint's own scales left the error above the floor, and others had to be allowed for."""
    found, asks, ways = measure(profile), list(filter(None, asks_of(executor.weights))), list[str]()
    if operand_mode(profile.roundings.activations).format.codes in ("fp8", "checkpoint"):
        ways += [BLOCKS] * any(map(is_block_fp8, asks))
    if profile.roundings.activations == Activations.CHECKPOINT and executor.spec.routers:
        ways += [EXPERTS] * any(isinstance(each.operand, Scheme) and each.operand.is_stored for each in asks)
    if not ways or strain(found) <= STRAINED:
        return found, []
    note = f"{ALLOWED} {', or '.join(ways)}. If yours keeps the scales, it may have a small fault."
    return measure(replace(profile, rescales=True)), [note]


def is_block_fp8(asks: Asks | None) -> bool:
    """With scales that are not powers of two already. Its activations are scaled in groups, as its weights are."""
    operand = asks and asks.operand
    return (
        isinstance(operand, Scheme)
        and (operand.codes, operand.scale) == ("E4M3", Scale.LARGEST)
        and bool(operand.group)
    )


def with_largest_scale(weight: Any) -> Any:
    """For what a stack of experts reads. NVFP4 stores the inverse of its scale."""
    if not (isinstance(weight, Matrix) and weight.asks and OPERAND_SCALE in weight.shared):
        return weight
    scales, operand = weight.shared[OPERAND_SCALE], weight.asks.operand
    widest = scales.min() if isinstance(operand, Scheme) and operand.scale is Scale.TWO_LEVELS else scales.max()
    return weight.replace(shared=weight.shared | {OPERAND_SCALE: jnp.full_like(scales, widest)})
