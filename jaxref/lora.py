"""Low-rank adaptation (LoRA): a frozen matrix W acts as W + scale * up @ down, and only the two factors train.

The factors are a plain dict of arrays, so optax and orbax take them as they are.
"""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxref.boundary.writing import FileName, new_folder
from jaxref.errors import InputError, UnsupportedError
from jaxref.kernels.precision import compute_dtype
from jaxref.layers.declaration import Weight
from jaxref.loading.adapter import NamesOnly, takes_adapters
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.peft_writing import write_adapter
from jaxref.model import Model, Patterns
from jaxref.weights.matrix import LowRank

__all__ = ["apply", "init", "save"]


def init(
    model: Model, key: Array, pattern: Patterns = "*", *, rank: int = 16, dtype: Any = np.float64
) -> dict[str, Array]:
    """Makes factors that change nothing yet: `up` is zero, and `down` is uniform within ±1 / √columns, as in PEFT.

    Every projection of the layers can have them, but for the routers and Mamba-2's output, which PEFT cannot adapt.

    Args:
        model: From `jaxref.load` or `jaxref.init`. It may be quantised.
        key: A key from `jax.random.key`.
        pattern: Which of those projections, as in `Model.parameters`.
        rank: The number of rows of `down`, and of columns of `up`.
        dtype: float64, which needs x64 mode, or float32.

    Returns:
        For the weight "3.query", "3.query.down" is [rank, columns] and "3.query.up" is [rows, rank]. Experts have one
        more axis in front.

    Examples:
        >>> factors = jaxref.lora.init(model, jax.random.key(0), ["*.query", "*.value"], rank=8)
    """
    adaptable, dtype = _adaptable(model), compute_dtype(dtype)
    if isinstance(rank, bool) or not isinstance(rank, int | np.integer) or rank < 1:
        raise InputError(f"rank must be a whole number from 1 up, not {rank!r}")
    try:
        jax.random.fold_in(key, 0)
    except (TypeError, ValueError):
        raise InputError(f"lora.init needs one key such as jax.random.key(0); got {key!r}") from None
    chosen = set[str]()
    for each in [pattern] if isinstance(pattern, str) else pattern:
        if not (found := adaptable.keys() & {f"{at}.{role}" for at, role in model._chosen(each, False)[0]}):
            raise InputError(f"{each!r} matches no projection of a layer that can have factors")
        chosen |= found
    factors = {}
    for name in filter(chosen.__contains__, adaptable):
        *stack, rows, columns = adaptable[name].shape
        own, bound = jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode()))), 1 / math.sqrt(columns)
        factors[f"{name}.down"] = jax.random.uniform(own, (*stack, rank, columns), dtype, -bound, bound)
        factors[f"{name}.up"] = jnp.zeros((*stack, rows, rank), dtype)
    return factors


def apply(model: Model, factors: Mapping[str, Any], scale: float = 1.0) -> Model:
    """Gives the model with the factors beside its weights. It is safe under `jit` and `grad`.

    Nothing is merged: each weight stays as it is stored, and `up @ down` is never formed. An adapter that the model
    already has stays too. `jaxref.save` writes the result merged, and `jaxref.lora.save` writes only the factors.

    Args:
        model: The model that the factors were made for.
        factors: As from `jaxref.lora.init`.
        scale: Multiplies `up @ down`. It is PEFT's `lora_alpha / r`.

    Examples:
        >>> gradient = jax.grad(lambda factors: jaxref.loss(jaxref.lora.apply(model, factors), tokens))(factors)
    """
    adaptable, changed = _adaptable(model), {}
    for name in (name for name in adaptable if f"{name}.down" in factors and f"{name}.up" in factors):
        down, up, (*stack, rows, columns) = factors[f"{name}.down"], factors[f"{name}.up"], adaptable[name].shape
        if (down.shape, up.shape) != ((*stack, *up.shape[-1:], columns), (*stack, rows, *up.shape[-1:])):
            raise InputError(
                f"the weight {name!r} is {adaptable[name].shape}, so factors of {up.shape} @ {down.shape} do not fit it"
            )
        layer, role = name.split(".", 1)
        changed[int(layer), role] = model.blocks[int(layer)][role].plus(LowRank(down, up * scale))
    used = {f"{layer}.{role}.{part}" for layer, role in changed for part in ("down", "up")}
    if unused := [key for key in factors if key not in used]:
        raise InputError(f"{unused[0]!r} is not one of a pair of factors, .down and .up, for a projection of the model")
    in_float32 = any(isinstance(each, Tracer) and each.dtype == np.float32 for each in factors.values())
    return model._with_weights(changed, in_float32)  # type: ignore[arg-type]


def save(model: Model, folder: FileName) -> None:
    """Writes a model's factors as a PEFT adapter, in float32, for `PeftModel.from_pretrained` or `adapter=`.

    The adapter fits any format or quantisation of the base. Its `lora_B` includes the scale, so its `lora_alpha`
    equals its `r`. A module that fuses several projections has the sum of their ranks.

    Args:
        model: From `jaxref.lora.apply`. Changes to its other weights are not written.
        folder: A new or empty folder. It is written whole or not at all.

    Examples:
        >>> jaxref.lora.save(jaxref.lora.apply(model, factors, scale=2), "adapter")
    """
    named: dict[str, np.ndarray] = {}
    for name in _adaptable(model):
        layer, role = name.split(".", 1)
        if term := model.blocks[int(layer)][role].low_rank:
            named |= {f"{name}.down": np.asarray(term.down), f"{name}.up": np.asarray(term.up)}
    if not named:
        raise InputError("this model has no factors to save: give it what jaxref.lora.apply returns")
    if laid_over := model.origin.adapter or model.origin.skill:
        raise UnsupportedError(f"the factors lie over {laid_over}, which their base lacks: use jaxref.save")
    if not takes_adapters(model.spec):
        raise UnsupportedError(f"a {model.spec.family} GGUF has its multipliers in its weights, so no adapter fits it")
    if broken := [name for name, factor in named.items() if not (np.abs(factor) <= np.finfo(np.float32).max).all()]:
        raise InputError(f"{broken[0]!r} has values that are not finite in float32")
    tensors = NamesOnly(name for _, _, at in model.layout for name in at.names)
    with new_folder(folder) as partial:
        write_adapter(partial, Checkpoint(model.spec, model.layout, tensors), named, model.origin.name)


def _adaptable(model: Model) -> dict[str, Weight]:
    if not isinstance(model, Model):
        raise InputError(f"jaxref.lora needs a Model, as from jaxref.load; got a {type(model).__name__}")
    weights = ((layer, each) for layer in range(model.spec.layers) for each in model.spec.weights_of(layer).values())
    return {f"{layer}.{each.name}": each for layer, each in weights if each.trained and each.is_matrix}
