"""Runs a generated model on the device as users do, and on the host's CPU by the plain form of each formula."""

from collections.abc import Mapping
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jaxref.architectures.registry import spec_from_config
from jaxref.checkpoint.source import MemorySource
from jaxref.kernels.residues.choice import products
from jaxref.loading.fresh import random_tensors
from jaxref.reference import Reference
from jaxref.running.compiling import host_device

TOLERANCE = 1e-10
TOKENS = 100  # more than one chunk of any recurrence


def largest_errors(config: Mapping[str, Any]) -> dict[str, float]:
    """In the logits of a prompt, and in those of one more token, which has programs of its own."""
    spec = spec_from_config(config)
    source = MemorySource(random_tensors(spec, dtype=ml_dtypes.bfloat16))
    tokens = np.random.default_rng(0).integers(spec.vocab, size=TOKENS)
    with jax.default_device(host_device("selftest computes the right answers")), products("native"):
        # A hook that wants every value whole leaves no fast form in use.
        expected = Reference(spec, source).with_hooks({"*": lambda value: value}).step_every(tokens)
    device = Reference(spec, source)
    errors = np.abs(np.vstack([device.step_every(tokens[:-1]), device.step(tokens[-1])]) - expected)
    return {"prompt": float(errors[:-1].max()), "next_token": float(errors[-1].max())}
