"""A scan over stacked layers changes the cost, and not the result."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxref
from jaxref.architectures.registry import spec_from_config
from jaxref.kernels import tiles as tuning
from jaxref.running.stacking import stretches_of
from tests.cases import assert_close, checkpoint, random_tokens
from tests.tiny import config_of, opened, random_tensors


@pytest.fixture
def stacking(monkeypatch):
    def switch(on):
        for name in ("CPU", "ACCELERATOR"):
            monkeypatch.setattr(tuning, name, dataclasses.replace(getattr(tuning, name), stacks=on))

    return switch


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("aaaa", [(4, 1)]),
        ("aaabaaabaa", [(8, 4), (2, 1)]),
        ("abbbc", [(1, 1), (3, 1), (1, 1)]),
        ("ababa", [(4, 2), (1, 1)]),
    ],
)
def test_the_longest_periods_are_found(kinds, expected):
    assert [(len(stretch.layers), stretch.period) for stretch in stretches_of(kinds)] == expected


@pytest.mark.thorough
def test_a_hybrid_gives_the_same_logits_states_and_flips(stacking):
    types = ["linear_attention", "full_attention"] * 2 + ["linear_attention"]
    spec = spec_from_config(config_of("qwen3_next", num_hidden_layers=5, layer_types=types))
    source, tokens = jaxref.MemorySource(random_tensors(spec)), random_tokens(12)

    def results(on):
        stacking(on)
        reference = jaxref.Reference(spec, source)
        reference.flip(jaxref.RoutingCall(3, 2))
        logits = reference.step_every(tokens[:7]), reference.fork().step_every(tokens[7:]), reference.step(tokens[7])
        return logits, reference.cached(3), reference.memory(2), reference.conv(4), reference.closest_routing().margin

    jax.tree.map(assert_close, results(True), results(False))


def test_the_weights_are_held_once_and_the_cache_grows(stacking):
    stacking(True)
    size, tokens = sum(tensor.nbytes for tensor in opened("llama")[1].values()), random_tokens(515)
    before = {id(array) for array in jax.live_arrays()}
    reference = jaxref.Reference.load(checkpoint("llama"))
    found = [reference.step_every(piece) for piece in (tokens[:505], tokens[505:])]
    assert sum(each.nbytes for each in jax.live_arrays() if id(each) not in before and each.itemsize == 2) == size
    stacking(False)
    assert_close(np.concatenate(found), jaxref.Reference.load(checkpoint("llama")).step_every(tokens))
