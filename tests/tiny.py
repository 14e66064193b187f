"""Small models for tests, as specs with tensors that a test may change."""

import functools
import json

import numpy as np

import jaxref
from jaxref.architectures.registry import spec_from_config
from jaxref.loading import fresh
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
    return fresh.random_tensors(spec, seed, np.float64)


def random_model(name, seed=0, dtype=np.float64, **changes):
    spec = spec_from_config(config_of(name, **changes))
    tensors = fresh.random_tensors(spec, seed, dtype)
    return jaxref.Model.from_source(spec, jaxref.MemorySource(tensors))
