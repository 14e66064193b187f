"""Runs a generated model on the device as users do, and on the host's CPU by the plain form of each formula."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jaxref.architectures.registry import spec_from_config
from jaxref.checkpoint.source import MemorySource
from jaxref.drafting import draft
from jaxref.kernels.residues.choice import products
from jaxref.loading.drafters import apart, own_drafters, separate_drafter
from jaxref.loading.fresh import NO_TENSORS, random_tensors
from jaxref.reference import Reference
from jaxref.running.compiling import host_device
from jaxref.spec import Spec

TOLERANCE = 1e-10
TOKENS = 100  # more than one chunk of any recurrence


def spec_of(config: Mapping[str, Any]) -> Spec:
    """Its "drafter" is True for the model's own draft layers, or else the config of a separate one."""
    settings = {key: value for key, value in config.items() if key != "drafter"}
    spec, drafter = spec_from_config(settings), config.get("drafter")
    if drafter is True:
        return replace(spec, towers=own_drafters(settings, spec, NO_TENSORS, "selftest"))
    return replace(spec, towers=(apart(separate_drafter(drafter, "selftest", spec, NO_TENSORS)),)) if drafter else spec


def largest_errors(config: Mapping[str, Any]) -> dict[str, float]:
    """In the logits of a prompt, with any drafts, and in those of one more token, which has programs of its own."""
    spec = spec_of(config)
    source = MemorySource(random_tensors(spec, dtype=ml_dtypes.bfloat16))
    tokens = np.random.default_rng(0).integers(spec.vocab, size=TOKENS)
    with jax.default_device(host_device("selftest computes the right answers")), products("native"):
        # A hook that wants every value whole leaves no fast form in use.
        expected = Reference(spec, source).with_hooks({"*": lambda value: value}).step_every(tokens)
        drafts = np.asarray(draft(Reference(spec, source), [tokens])[0]) if spec.towers else None
    device = Reference(spec, source)
    errors = np.abs(np.vstack([device.step_every(tokens[:-1]), device.step(tokens[-1])]) - expected)
    drafted = 0.0 if drafts is None else np.abs(np.asarray(draft(device, [tokens])[0]) - drafts).max()
    return {"prompt": float(np.maximum(errors[:-1].max(), drafted)), "next_token": float(errors[-1].max())}
