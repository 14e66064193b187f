"""Which rounding a mode makes at a site."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxref.errors import UnsupportedError
from jaxref.hooks.calls import HEAD_IN
from jaxref.hooks.mode_names import BY_WEIGHT, FLOAT_CACHES, VectorFormat, cache_mode, operand_mode
from jaxref.hooks.modes import Activations, Arithmetic, KVStorage
from jaxref.hooks.rotation import rotation_size
from jaxref.hooks.roundings import CACHE_ROUNDINGS, HIGH_WORD, Flipped, Rounded, Rounding, activation_rounding
from jaxref.hooks.scaled_roundings import SCALE_WORD, affine, nvfp4_by_token, rounding_of, scaled
from jaxref.hooks.sites import Holds, Site
from jaxref.weights.matrix import FLOAT_KINDS
from jaxref.weights.schemes import Scale, Scheme

MICROSCALED_ROUNDINGS = {
    "nvfp4": Rounding(nvfp4_by_token, (HIGH_WORD, SCALE_WORD)),
    "mxfp4": rounding_of(Scheme("E2M1", Scale.MICROSCALING, 32)),
    "mxfp8": rounding_of(Scheme("E4M3", Scale.MICROSCALING, 32)),
}


def operand_rounding(arithmetic: Arithmetic, site: Site, weight: Any, stored: Array | None = None) -> Rounding | None:
    """Of the vector that `weight` reads, which is a `Matrix` or its `TensorInfo`."""
    mode = operand_mode(arithmetic.activations)
    if mode.format.codes not in BY_WEIGHT or mode.format.shared_by:
        rounded = weight.kind not in FLOAT_KINDS or not site.spared or (mode.head and site.call == HEAD_IN)
        return _declared(mode.format) if rounded else None
    if arithmetic.activations != Activations.CHECKPOINT:
        return activation_rounding(arithmetic.activations, weight.kind)
    if weight.asks is None and weight.kind not in FLOAT_KINDS:
        raise UnsupportedError(
            f"activations='checkpoint' is not defined for {weight.kind} weights, for which no config declares a "
            "rounding. llama.cpp's is activations='ggml'"
        )
    return rounding_of(weight.asks and weight.asks.operand, stored)


def cache_format(arithmetic: Arithmetic, site: Site) -> VectorFormat:
    mode = cache_mode(arithmetic.kv)
    return mode.values if site.call == "value" else mode.keys


def cache_rounding(arithmetic: Arithmetic, site: Site, weight: Any, stored: Array | None = None) -> Rounding | None:
    """`weight` is the one of the layer that says how its cache is rounded, or None."""
    format = cache_format(arithmetic, site)
    if format.codes == KVStorage.CHECKPOINT:
        rounding = rounding_of(weight and weight.asks.cache, stored)
    elif format.codes in CACHE_ROUNDINGS:
        rounding = CACHE_ROUNDINGS[format.codes]
    else:
        rounding = _declared(replace(format, shared_by=site.axes[-1][1]) if format.shared_by == "head" else format)
    return replace(rounding, words=()) if rounding and cache_mode(arithmetic.kv).read_from else rounding


def cache_rotation(arithmetic: Arithmetic, site: Site, sites: Iterable[Site]) -> int | None:
    """The size of the rotation under which a cached `site` is rounded. A latent cache, with no values, has none."""
    quantised = cache_format(arithmetic, site).codes not in FLOAT_CACHES
    has_values = any(each.holds is Holds.CACHED and each.call == "value" for each in sites)
    if not (cache_mode(arithmetic.kv).rotated and quantised and has_values):
        return None
    return rotation_size(str(site.call), site.axes[-1][1] or 0)


def keeper_of_cache(weights: Any) -> Any:
    """Of a layer's weights, the one that says how its cache is rounded, if any does."""
    return next((weight for weight in weights if getattr(weight, "asks", None) and weight.asks.cache), None)


@functools.cache
def _declared(format: VectorFormat) -> Rounding | None:
    """The same object for the same format, by which a vector that several matrices read is rounded once."""
    if format.codes in MICROSCALED_ROUNDINGS:
        return MICROSCALED_ROUNDINGS[format.codes]
    codes = "E4M3" if format.codes == "fp8" else format.codes.upper()
    group = format.shared_by if isinstance(format.shared_by, int) else None

    def by_row(row: Array, flipped: Flipped) -> Rounded:
        if format.scale is not None:
            return scaled(Scheme(codes, Scale.STORED), jnp.float32(format.scale), row, flipped)
        if codes.startswith("UINT"):
            return affine(int(codes.removeprefix("UINT")), group, row, flipped)
        return scaled(Scheme(codes, Scale.LARGEST, group), None, row, flipped)

    def by_tensor(rows: Array, flipped: Flipped) -> Rounded:
        return Rounded(by_row(rows.reshape(len(rows), -1), lambda word: None).values.reshape(rows.shape))

    # A tensor's scale depends on how the tokens were split into calls, so its decisions have no lasting names.
    return (
        Rounding(by_tensor, (), across_tokens=True) if format.shared_by == "tensor" else Rounding(by_row, (HIGH_WORD,))
    )
