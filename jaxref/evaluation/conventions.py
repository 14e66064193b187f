"""Undoes what a format does to a weight without changing the model, so that two formats' weights can be compared.

The common form pairs rope's channels by halves, groups the heads that share a key, and holds whole gains and -A.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.layers.rope import frequencies
from jaxref.spec import Attention, Block, GatedDelta, Head, Llama3Scaling, Rope, TableScaling

# Gains that are never stored less one.
PLAIN_GAINS = ("memory_norm", "latent_norm", "query_latent_norm")
CONVENTIONS = ("format", "notes", "offset", "tied", "log_decay_rate")


def in_common_form(part: Block | Head, role: str, values: np.ndarray) -> np.ndarray:
    if role.endswith("norm") and role not in PLAIN_GAINS:
        values = values + part.norm.offset
    mixer = part.mixer if isinstance(part, Block) else None
    if (
        isinstance(mixer, Attention)
        and mixer.rope
        and role.removesuffix("_bias").removesuffix("_norm") in ("query", "key")
    ):
        heads = values.reshape(-1, mixer.head_dim, *values.shape[1:])
        return heads[:, _by_halves(mixer.rope, mixer.head_dim)].reshape(values.shape)
    return _gated_delta(mixer, role, values) if isinstance(mixer, GatedDelta) else values


def common_settings(part: Any) -> Any:
    """A part of a spec, as it would be for weights in the common form."""
    if isinstance(part, Attention) and part.rope:
        rope = replace(part.rope, pairing="halves")
        if isinstance(rope.scaling, Llama3Scaling):  # GGUF holds the table that it leads to
            divisors = frequencies(replace(rope, scaling=None)) / frequencies(rope)
            rope = replace(rope, scaling=TableScaling(tuple(divisors.tolist())))
        return replace(part, rope=rope)
    return replace(part, head_order="grouped") if isinstance(part, GatedDelta) else part


def _by_halves(rope: Rope, dim: int) -> np.ndarray:
    channels = np.arange(dim)
    if rope.pairing == "halves":
        return channels
    return np.concatenate([channels[: rope.dims : 2], channels[1 : rope.dims : 2], channels[rope.dims :]])


def _gated_delta(spec: GatedDelta, role: str, values: np.ndarray) -> np.ndarray:
    if role == "decay_rate" and spec.log_decay_rate:
        values = -np.exp(values)
    if spec.head_order == "grouped":
        return values
    heads = np.arange(spec.value_heads).reshape(-1, spec.key_heads).T.ravel()
    channels = (heads[:, None] * spec.value_dim + np.arange(spec.value_dim)).ravel()
    match role:
        case "query_key_value" | "convolution":
            keys = spec.channels - len(channels)
            return values[np.concatenate([np.arange(keys), keys + channels])]
        case "decay_rate" | "step_size" | "step_size_bias" | "beta":
            return values[heads]
        case "memory_gate":
            return values[channels]
        case "memory_output":
            return values[:, channels]
    return values
