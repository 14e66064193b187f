"""Small models for tests, as specs with tensors that a test may change."""

import functools
import json

import numpy as np

import jaxref
from jaxref.architectures.registry import spec_from_config
from jaxref.loading.layout import lay_out
from tests.cases import checkpoint


@functools.cache
def model_of(name):
    return jaxref.load(checkpoint(name))


def opened(name):
    """The spec, and the tensors as stored."""
    spec, source = jaxref.open(checkpoint(name))
    return spec, {tensor: source.read(tensor) for tensor in source.tensors}


def config_of(name, **changes):
    return json.loads((checkpoint(name) / "config.json").read_text()) | changes


def random_tensors(spec, seed=0):
    random, layout = np.random.default_rng(seed), lay_out(spec, jaxref.MemorySource({}), check=False)
    shapes = {name: shape for _, _, at in layout for name, shape in zip(at.names, at.stored_shapes, strict=True)}
    return {
        name: random.normal(size=shape) * (shape[-1] ** -0.5 if len(shape) > 1 else 0.5)
        for name, shape in shapes.items()
    }


def random_model(name, seed=0, dtype=np.float64, **changes):
    spec = spec_from_config(config_of(name, **changes))
    tensors = {name: values.astype(dtype) for name, values in random_tensors(spec, seed).items()}
    return jaxref.Model.from_source(spec, jaxref.MemorySource(tensors))
