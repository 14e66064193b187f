"""How narrow an export's feed-forward layers can be, given what its config can say."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxref.architectures.registry import family_named
from jaxref.errors import JaxrefError
from jaxref.kernels.tiles import round_up
from jaxref.loading.opening import Checkpoint
from jaxref.loading.resizing import NEURON_KEYS, Described, flattened
from jaxref.loading.skill import described
from jaxref.spec import Spec
from jaxref_training.methods import neuron_shapes

Part = tuple[int, str]  # a layer, and the prefix of one of its sets of neurons


def widths_of(spec: Spec) -> dict[Part, int]:
    layers = range(spec.layers)
    return {(layer, part): shape[-1] for layer in layers for part, shape in neuron_shapes(spec, layer).items()}


def _text_model(checkpoint: Checkpoint) -> tuple[Described, str]:
    """The config or the metadata, and what stands before the text model's keys in it."""
    settings, is_gguf = checkpoint.origin.settings, checkpoint.origin.location.is_gguf
    model = Described.of(settings, lambda changed, _, reading: described(checkpoint, changed, reading), not is_gguf)
    section = settings["general.architecture"] if is_gguf else "text_config" if settings.get("text_config") else ""
    return model, section and f"{section}."


def own_settings(checkpoint: Checkpoint, keys: re.Pattern[str]) -> dict[str, Any]:
    """Those of the text model's settings whose keys match, with any sizes that it leaves to a default."""
    model, prefix = _text_model(checkpoint)
    own = ((key, value) for name, key, value in model.entries() if name == prefix + key)
    return {key: value for key, value in own if keys.fullmatch(key) and value is not None}


def with_settings(checkpoint: Checkpoint, changes: Mapping[str, Any]) -> Described:
    """The config or the metadata, with `changes` to the text model."""
    model, prefix = _text_model(checkpoint)
    if model.nested:
        changes = family_named(checkpoint.spec.family).with_exact_widths(changes)
    return model.changed({prefix + key: value for key, value in changes.items()}) if changes else model


def narrowed(
    checkpoint: Checkpoint, tensors: Mapping[str, np.ndarray], multiple: int, per_layer: bool
) -> dict[str, int | list[int]]:
    """New values for the keys that set widths: the least that hold every neuron which the skill's `tensors` keep."""
    widths, given, changes, idle = widths_of(checkpoint.spec), _width_settings(checkpoint), {}, []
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
        widest, olds = max(needed.values()), before if isinstance(before, list) else [before] * checkpoint.spec.layers
        varies = (per_layer or len({olds[layer] for layer in needed}) > 1) and min(needed.values()) < widest
        after = [needed.get(layer, widest) for layer in range(checkpoint.spec.layers)] if varies else widest
        # A 0 is how llama.cpp knows a layer without neurons. Other layers may have channels that cannot be removed.
        if fixed := {layer for layer, old in enumerate(olds) if not old} | _layers_set_by(checkpoint, key) - {*needed}:
            news = np.resize(after, len(olds)).tolist()
            after = [(olds if layer in fixed else news)[layer] for layer in range(len(olds))]
        if after not in (before, olds):
            changes[key] = after
    # Converters write the experts' width under two keys, and llama.cpp may read the one that jaxref does not.
    repeats = {key: after for key in idle for other, after in changes.items() if given[key] == given[other]}
    return changes | repeats if checkpoint.origin.location.is_gguf else changes


def neurons_to_remove(checkpoint: Checkpoint, sparsity: float, multiple: int) -> dict[Part, int]:
    """At least `sparsity` of each set whose width the config can change. A `multiple` stays, unless fewer are left."""
    widths, removed = widths_of(checkpoint.spec), {}
    for key in _width_settings(checkpoint) if sparsity else ():
        for part, times in _parts_set_by(checkpoint, key).items():
            most = max(math.floor(round((1 - sparsity) * (widths[part] // times), 6)), 1)
            removed[part] = widths[part] - times * (most // multiple * multiple or most)
    return {part: count for part, count in removed.items() if count}


def _width_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Engines may not read a key that the file leaves out, so that counts only if no other key sets its neurons."""
    (model, prefix), found = _text_model(checkpoint), own_settings(checkpoint, NEURON_KEYS)
    stated = {name.removeprefix(prefix) for name, value in flattened(model.settings) if value is not None}
    parts = {key: _parts_set_by(checkpoint, key) for key in found}
    taken = {part for key in stated & {*found} for part in parts[key]}
    return {key: value for key, value in found.items() if key in stated or taken.isdisjoint(parts[key])}


def _trials(checkpoint: Checkpoint, key: str) -> list[Spec]:
    """Families differ: one key may size the experts, the shared expert too, or nothing. Trying 1 and 2 finds out."""
    try:
        return [with_settings(checkpoint, {key: size}).spec for size in (1, 2)]
    except JaxrefError:  # the family allows only the value that means none
        return [checkpoint.spec] * 2


def _parts_set_by(checkpoint: Checkpoint, key: str) -> dict[Part, int]:
    """The sets of neurons whose width follows `key`, and how many times its value each is."""
    one, two = map(widths_of, _trials(checkpoint, key))
    return {part: times for part, times in one.items() if two[part] == 2 * times}


def _layers_set_by(checkpoint: Checkpoint, key: str) -> set[int]:
    one, two = _trials(checkpoint, key)
    return {layer for layer, block in enumerate(one.blocks) if block != two.blocks[layer]}
