"""How narrow an export's feed-forward layers can be, given what its config can say."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxref.architectures.registry import family_named
from jaxref.architectures.settings import GGUF_KEYS
from jaxref.errors import JaxrefError
from jaxref.kernels.tiles import round_up
from jaxref.loading.opening import Checkpoint
from jaxref.loading.skill import described
from jaxref.spec import Spec
from jaxref_training.methods import neuron_shapes

WIDTH_KEYS = (
    "intermediate_size", "intermediate_size_mlp", "moe_intermediate_size", "shared_expert_intermediate_size",
    "shared_intermediate_size", "moe_shared_expert_intermediate_size", "block_ff_dim",
)  # fmt: skip
Part = tuple[int, str]  # a layer, and the prefix of one of its sets of neurons


def widths_of(spec: Spec) -> dict[Part, int]:
    layers = range(spec.layers)
    return {(layer, part): shape[-1] for layer in layers for part, shape in neuron_shapes(spec, layer).items()}


def own_settings(checkpoint: Checkpoint, keys: tuple[str, ...]) -> dict[str, Any]:
    """Those of transformers' `keys` that the text model has, with their values, in either format."""
    settings = checkpoint.origin.settings.get("text_config") or checkpoint.origin.settings
    if checkpoint.spec.family == "gpt2" and not checkpoint.origin.location.is_gguf:  # its releases use a default
        settings = settings | {"n_inner": settings.get("n_inner") or 4 * checkpoint.spec.width}
    return {key: value for key in keys if (value := settings.get(_stored_key(checkpoint, key))) is not None}


def with_settings(checkpoint: Checkpoint, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The config or the metadata, with `changes` to the text model under transformers' keys."""
    if not checkpoint.origin.location.is_gguf:
        changes = family_named(checkpoint.spec.family).with_exact_widths(changes)
    settings = checkpoint.origin.settings
    stored = {_stored_key(checkpoint, key): value for key, value in changes.items()}
    return settings | ({"text_config": settings["text_config"] | stored} if settings.get("text_config") else stored)


def _stored_key(checkpoint: Checkpoint, key: str) -> str:
    if not checkpoint.origin.location.is_gguf:
        return family_named(checkpoint.spec.family).spellings.get(key, key)
    return f"{checkpoint.origin.settings['general.architecture']}.{GGUF_KEYS.get(key, key)}"


def narrowed(
    checkpoint: Checkpoint, tensors: Mapping[str, np.ndarray], multiple: int, per_layer: bool
) -> dict[str, int | list[int]]:
    """New values for the keys that set widths: the least that hold every neuron which the skill's `tensors` keep."""
    widths, given, changes, idle = widths_of(checkpoint.spec), own_settings(checkpoint, WIDTH_KEYS), {}, []
    for key, before in given.items():
        needed: dict[int, int] = {}
        for (layer, part), times in _parts_set_by(checkpoint, key).items():
            mask = tensors.get(f"{layer}.{part}mask")
            alive = widths[layer, part] if mask is None else max(int(mask.sum(axis=-1).max()), 1)
            padded = min(round_up(-(-alive // times), multiple), widths[layer, part] // times)
            needed[layer] = max(needed.get(layer, 0), padded)
        if not needed:
            idle.append(key)
            continue
        widest = max(needed.values())
        varies = per_layer and min(needed.values()) < widest
        after = [needed.get(layer, widest) for layer in range(checkpoint.spec.layers)] if varies else widest
        if isinstance(before, list) and 0 in before:  # by which llama.cpp knows the layers that have no neurons
            after = [old and int(new) for old, new in zip(before, np.resize(after, len(before)), strict=True)]
        if after != before:
            changes[key] = after
    # Converters write the experts' width under two keys, and llama.cpp may read the one that jaxref does not.
    repeats = {key: after for key in idle for other, after in changes.items() if given[key] == given[other]}
    return changes | repeats if checkpoint.origin.location.is_gguf else changes


def neurons_to_remove(checkpoint: Checkpoint, sparsity: float, multiple: int) -> dict[Part, int]:
    """At least `sparsity` of each set whose width the config can change. A `multiple` stays, unless fewer are left."""
    widths, removed = widths_of(checkpoint.spec), {}
    for key in own_settings(checkpoint, WIDTH_KEYS) if sparsity else ():
        for part, times in _parts_set_by(checkpoint, key).items():
            most = max(math.floor(round((1 - sparsity) * (widths[part] // times), 6)), 1)
            removed[part] = widths[part] - times * (most // multiple * multiple or most)
    return {part: count for part, count in removed.items() if count}


def _parts_set_by(checkpoint: Checkpoint, key: str) -> dict[Part, int]:
    """The sets of neurons whose width follows `key`, and how many times its value each is.

    Families differ: one key may size the experts, the shared expert too, or nothing. Trying two values finds out.
    """
    try:
        one, two = (widths_of(described(checkpoint, with_settings(checkpoint, {key: size}))) for size in (1, 2))
    except JaxrefError:  # the family allows only the value that means none
        return {}
    return {part: times for part, times in one.items() if two[part] == 2 * times}
