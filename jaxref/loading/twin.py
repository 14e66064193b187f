"""A model's twin: a small random checkpoint with the same kinds of layer, in which every tensor moves the logits."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes

from jaxref.checkpoint.source import MemorySource
from jaxref.checkpoint.writing import write_files, write_safetensors
from jaxref.errors import UnsupportedError
from jaxref.layers.declaration import Initial, Use, Weight
from jaxref.loading.fresh import random_tensors, varied
from jaxref.loading.shrinking import shrunk
from jaxref.loading.tokenizer_files import Vocabulary
from jaxref.spec import Place, Spec

SHARPNESS = 2.0  # the deviation of attention's scores
BIAS = 0.2
GAIN, KEY_BIAS = 0.35, 0.5  # deviations. The softmax hides most of a change that all keys share
SELECTION_BIAS = 0.1  # enough to decide more than near ties, while a short prompt still reaches every expert
MOST_PARAMETERS = 1 << 29


def write_twin(folder: Path, config: Mapping[str, Any], vocabulary: Vocabulary, seed: int = 0) -> Spec:
    twin = shrunk(config, vocabulary.size, vocabulary.tokens)
    spec = twin.spec
    size = sum(weight.size for place in (None, *range(spec.layers)) for weight in spec.weights_of(place).values())
    if size > MOST_PARAMETERS:
        raise UnsupportedError(
            f"this model's twin would have {size:,} parameters, and the limit is {MOST_PARAMETERS:,}"
        )
    tensors = random_tensors(spec, seed, ml_dtypes.bfloat16, telling, twin.settings)
    write_safetensors(folder, twin.settings, MemorySource(tensors))
    write_files(folder, vocabulary.files)
    return spec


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
