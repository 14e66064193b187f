"""A model with fresh weights, which is yet to be trained."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxref.checkpoint.locate import ModelName, locate
from jaxref.checkpoint.source import MemorySource
from jaxref.errors import InputError
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.fresh import random_tensors, untrained
from jaxref.loading.implied import config_at
from jaxref.loading.origin import Origin
from jaxref.loading.overrides import Overrides
from jaxref.loading.resizing import with_layers
from jaxref.loading.text_model import text_model
from jaxref.model import Model, read_model


def init(config: Mapping[str, Any] | ModelName, key: Array) -> Model:
    """Makes a model with fresh float32 weights, to train.

    A matrix is drawn with a variance of 1 / its inputs, and a table with a deviation of 0.02. Gains begin at 1, and
    biases at 0. The config of a multimodal or quantised release gives a plain text model, with no draft layers.

    Args:
        config: What a `config.json` holds, such a file, or a folder or hub id. With a name, the model has the
            tokenizer that lies beside the config. No weight is fetched.
        key: A key from `jax.random.key`.

    Examples:
        >>> config = {"model_type": "llama", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 128,
        ...           "num_hidden_layers": 2, "num_attention_heads": 4}
        >>> jaxref.init(config, jax.random.key(0)).spec.layers
        2
    """
    try:
        seed = np.asarray(jax.random.key_data(key))
    except TypeError:
        raise InputError(
            f"init needs a key such as jax.random.key(0), outside jit; got a {type(key).__name__}"
        ) from None
    if seed.ndim != 1:
        raise InputError(f"init needs one key, and got {seed.shape[:-1]} of them")
    if isinstance(config, Mapping):
        stated, source = Overrides.of({"config": dict(config)}, ()).values["config"], dict[str, Any]()
    else:
        location = locate(config, headers_only=True)
        stated, source = config_at(location, Overrides()), {"location": location}
    text = text_model(stated, "float32")
    text = with_layers(text, range(text.spec.layers))
    tensors = MemorySource(random_tensors(text.spec, seed.tolist(), np.float32, untrained, text.settings))
    origin = Origin(settings=text.settings, **source)
    return read_model(Checkpoint.of(text.spec, tensors, origin)).replace(float32_asked=True)
