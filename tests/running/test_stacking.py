"""A scan over stacked layers changes the cost, and not the result."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxref
from jaxref.architectures.registry import spec_from_config
from jaxref.generation import rereading
from jaxref.generation.rereading import Rereading
from jaxref.generation.sampling import Sampler
from jaxref.kernels import tiles as tuning
from jaxref.loading.opening import open_checkpoint
from jaxref.running.executor import Executor
from jaxref.running.options import Options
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


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("name", "rule"), [("llama", ()), pytest.param("qwen3_next", (1.5, 40, 0.9), marks=pytest.mark.thorough)]
)
def test_the_loop_on_the_device_generates_what_the_host_does(stacking, monkeypatch, name, rule):
    calls, loop = [], rereading.choices_after
    monkeypatch.setattr(rereading, "choices_after", lambda *given: calls.append(loop(*given)) or calls[-1])

    def two_turns(on, ends):
        stacking(on)
        sequence, sampler = Rereading(Executor(open_checkpoint(checkpoint(name)))), Sampler(*rule)
        choices, prompt = [], random_tokens(5)
        for most in (20, 3):
            choices += (turn := list(sequence.continuation(prompt, Options(64), sampler, most, ends)))
            prompt = np.array([*prompt, *(choice.token for choice in turn), 7])
        return np.array([dataclasses.astuple(choice) for choice in choices], float)

    ends = {int(two_turns(False, ())[18, 0])}
    assert_close(two_turns(True, ends), two_turns(False, ends))
    assert max(map(len, calls)) > 1
