"""A model's twin: a small random checkpoint with the same kinds of layer, in which every tensor moves the logits."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxref.architectures.registry import family_named, spec_from_config
from jaxref.checkpoint.source import MemorySource
from jaxref.checkpoint.writing import write_files, write_safetensors
from jaxref.errors import UnsupportedError
from jaxref.layers.declaration import Initial, Use, Weight
from jaxref.loading.drafters import APART, apart, kind_of, own_drafters, separate_drafter
from jaxref.loading.fresh import NO_TENSORS, random_tensors, varied
from jaxref.loading.shrinking import shrunk
from jaxref.loading.text_model import text_model
from jaxref.loading.tokenizer_files import Vocabulary
from jaxref.loading.twin_drafter import shrunk_drafter
from jaxref.loading.twin_tower import TowerTwin
from jaxref.spec import Place, Spec, tower_places

SHARPNESS = 2.0  # the deviation of attention's scores
BIAS = 0.2
GAIN, KEY_BIAS = 0.35, 0.5  # deviations. The softmax hides most of a change that all keys share
SELECTION_BIAS = 0.1  # enough to decide more than near ties, while a short prompt still reaches every expert
MOST_PARAMETERS = 1 << 29


def write_twin(
    folder: Path,
    config: Mapping[str, Any],
    vocabulary: Vocabulary,
    seed: int = 0,
    drafter: Mapping[str, Any] | None = None,
) -> Spec:
    """It keeps any tower and draft layers that jaxref can run. A separate `drafter`'s twin goes in a folder within."""
    streams, tower = 0, TowerTwin.of(config, vocabulary)
    vocabulary = tower.vocabulary if tower else vocabulary
    if drafter is not None:
        release = text_model(config, "bfloat16")
        streams = len(separate_drafter(dict(drafter), "the drafter's config", release.spec, NO_TENSORS).reads)
    fewest = max(2, streams + 1, tower.fewest_layers if tower else 0)
    twin = shrunk(config, vocabulary.size, vocabulary.tokens, fewest, renamed=not tower)
    spec = twin.spec
    if family_named(spec.family).drafts:
        spec = replace(spec, towers=(*spec.towers, *own_drafters(twin.settings, spec, NO_TENSORS, "the config")))
    tensors = _tensors(spec, twin.settings, seed)
    if drafter is not None:
        small = shrunk_drafter(drafter, release, twin)
        own = separate_drafter(small, "the drafter's config", twin.spec, NO_TENSORS)
        both = _tensors(replace(twin.spec, towers=(apart(own),)), twin.settings, seed)
        stored = {name.removeprefix(APART): each for name, each in both.items() if name.startswith(APART)}
        (folder / APART).mkdir()
        write_safetensors(folder / APART, small, MemorySource(stored | kind_of(small, "").tables_of(own)))
        write_files(folder / APART, vocabulary.files)
    settings, files = twin.settings, dict[str, bytes]()
    if tower:
        settings, tensors, files = tower.around(twin, tensors, seed, telling)
        spec = replace(spec_from_config(settings), towers=spec.towers)
    write_safetensors(folder, settings, MemorySource(tensors))
    write_files(folder, vocabulary.files | files)
    return spec


def _tensors(spec: Spec, config: Mapping[str, Any], seed: int) -> dict[str, np.ndarray]:
    places = None, *range(spec.layers), *tower_places(spec)
    if (size := sum(each.size for place in places for each in spec.weights_of(place).values())) > MOST_PARAMETERS:
        raise UnsupportedError(
            f"this model's twin would have {size:,} parameters, and the limit is {MOST_PARAMETERS:,}"
        )
    return random_tensors(spec, seed, ml_dtypes.bfloat16, telling, config)


def telling(spec: Spec, place: Place, weight: Weight) -> Initial:
    """Random weights of the sizes that the model's own scales are made for, so that a mistake anywhere shows."""
    mean, deviation = varied(spec, place, weight)
    if weight.name == "selection_bias":
        return Initial(mean, SELECTION_BIAS)
    if weight.use is Use.BIAS:
        return Initial(mean, max(KEY_BIAS if weight.name == "key_bias" else BIAS, weight.initial.deviation))
    if weight.use is Use.GAIN:
        deviation = max(deviation, GAIN)
    factor, offset = _factor(spec, place, weight), weight.offset or 0.0
    return Initial(factor * (mean + offset) - offset, factor * deviation)


def _factor(spec: Spec, place: Place, weight: Weight) -> float:
    if place is None:
        # A tied table must stay small, or each token would predict itself.
        embedding = 1.0 if spec.head.tied else max(spec.width**0.5 / spec.embedding_scale, 1.0)
        return {"norm": spec.head.divisor, "embedding": embedding}.get(weight.name, 1.0)
    weights, attention = spec.weights_of(place), getattr(spec.part(place), "mixer", None)
    last_on_queries = "query_norm" if "query_norm" in weights else "query"
    if weight.name != last_on_queries or not (scale := getattr(attention, "scale", None)):
        return 1.0
    channels = weights["query"].shape[0] / weights["query"].heads
    return SHARPNESS / (scale * getattr(attention, "key_scale", 1.0) * channels**0.5)
