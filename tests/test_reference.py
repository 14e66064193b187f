"""The stateful shell."""

import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxref
from jaxref.layers.rope_scaling import TableScaling
from jaxref.running import programs, reader
from tests.cases import assert_close, checkpoint, random_tokens
from tests.tiny import opened


def load(name):
    return jaxref.Reference.load(checkpoint(name))


def states_of(reference):
    layers = range(reference.spec.layers)
    return [
        array
        for layer in layers
        for array in (*reference.cached(layer), reference.memory(layer), reference.conv(layer))
    ]


def assert_same_states(reference, expected):
    for found, wanted in zip(states_of(reference), expected, strict=True):
        assert_close(found, wanted)


@pytest.mark.parametrize("cuts", [[1], [2], [3], [63], [64], [65], range(1, 130)], ids=str)
def test_cutting_the_tokens_changes_neither_logits_nor_state(cuts):
    reference, tokens = load("qwen3_5"), random_tokens(130)
    whole, states = reference.step_every(tokens), states_of(reference)
    reference.reset()
    assert_close(np.concatenate([reference.step_every(piece) for piece in np.split(tokens, cuts)]), whole)
    assert reference.position == 130
    assert_same_states(reference, states)


def test_threads_that_share_a_reference_lose_no_step():
    shared = load("llama")
    expected = shared.fork().step_every([7] * 24)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(shared.step, [7] * 24))
    assert shared.position == 24
    assert_close(np.sort(found, axis=0), np.sort(expected, axis=0))


def test_states_have_their_documented_shapes_and_are_copies():
    reference = load("qwen3_5")
    assert reference.cached(3)[0].shape == (0, 32) and not reference.memory(0).any()
    assert reference.step([1, 2, 3]).shape == (256,)
    shapes = [array.shape for array in states_of(reference)]
    assert shapes[:4] == [(0, 0), (0, 0), (6, 8, 8), (3, 80)]
    assert shapes[-4:] == [(3, 32), (3, 32), (0, 0, 0), (0, 0)]
    before = [array.copy() for array in states_of(reference)]
    for array in states_of(reference):
        array += 1
    assert_same_states(reference, before)
    with pytest.raises(jaxref.InputError, match="no layer 4"):
        reference.cached(4)


@pytest.mark.parametrize(
    "tokens", [[], [256], [-1], [1.5], "text", [[1, 2]], [True], [1, [2]], [1 << 70], [1] * 8], ids=str
)
def test_a_refused_call_leaves_the_state(tokens):
    reference = load("qwen3_5").with_context(10)
    reference.step([1, 2, 3])
    before = states_of(reference)
    with pytest.raises(jaxref.JaxrefError):
        reference.step(tokens)
    assert reference.position == 3
    assert_same_states(reference, before)


@pytest.mark.parametrize(("module", "name", "calls"), [(programs, "blocks", 7), (reader, "advanced", 1)])
def test_an_interrupted_call_leaves_the_state(monkeypatch, module, name, calls):
    """The first comes in the second chunk, the other just after the KV buffers were given up."""
    reference, tokens = load("qwen3_5"), random_tokens(530)
    expected = reference.step_every(tokens[:9])[-6:]
    reference.reset()
    reference.step(tokens[:3])
    before, real, count = states_of(reference), getattr(module, name), iter(range(1, 99))

    def interrupted(*arguments, **options):
        result = real(*arguments, **options)
        if next(count) == calls:
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, name, interrupted)
        reference.step(tokens[::-1])
    assert reference.position == 3
    assert_same_states(reference, before)
    assert_close(reference.step_every(tokens[3:9]), expected)


@pytest.mark.thorough
def test_lengths_share_a_few_programs(compilations):
    reference, tokens = load("llama"), random_tokens(317)
    for length in range(1, 318):
        reference.reset()
        reference.step(tokens[:length])
    for token in tokens[:100]:
        reference.step(token)
    buckets = 6  # 1, 16, 64, 128, 256 and 384
    assert compilations.count("jit(block)") <= buckets
    assert 0 < len(compilations) <= 6 * buckets


def test_a_window_of_4_sees_3_tokens_back_and_not_4():
    spec, tensors = opened("llama")
    block = spec.blocks[0].changed("mixer", layer=dataclasses.replace(spec.blocks[0].mixer, window=4))
    kept = {name: values for name, values in tensors.items() if ".layers.1." not in name}
    reference = jaxref.Reference(dataclasses.replace(spec, blocks=(block,)), jaxref.MemorySource(kept))
    tokens = random_tokens(12)
    plain = reference.step_every(tokens)
    reference.reset()
    assert_close(np.stack([reference.step(token) for token in tokens]), plain)
    reference.reset()
    tokens[5] += 1
    assert np.flatnonzero(np.abs(reference.step_every(tokens) - plain).max(axis=1)).tolist() == [5, 6, 7, 8]


def test_the_sources_rope_factors_reach_the_logits():
    spec, tensors = opened("llama/model.gguf")

    def logits(scaling, base=10000.0, **table):
        mixer = spec.blocks[0].mixer
        mixer = dataclasses.replace(mixer, rope=dataclasses.replace(mixer.rope, scaling=scaling, base=base))
        blocks = tuple(block.changed("mixer", layer=mixer) for block in spec.blocks)
        source = jaxref.MemorySource(tensors | {f"{name}.weight": values for name, values in table.items()})
        return jaxref.Reference(dataclasses.replace(spec, blocks=blocks), source).step([1, 2, 3])

    # Dividing frequency i by 4^(i/8) is the same as a base four times as large.
    divided = logits(TableScaling(()), rope_freqs=4 ** (np.arange(8) / 8))
    assert_close(divided, logits(None, base=40000.0))
    assert np.abs(divided - logits(None)).max() > 1e-3


def test_a_memory_source_is_a_copy():
    spec, tensors = opened("llama")
    reference = jaxref.Reference(spec, jaxref.MemorySource(tensors))
    for values in tensors.values():
        values[...] = 0
    assert_close(reference.step(7), load("llama").step(7), 0)


def test_longrope_chooses_once_for_a_run():
    reference, tokens = load("phi3"), random_tokens(40)
    long = reference.step_every(tokens)
    reference.reset()
    short = reference.step_every(tokens[:20])
    assert np.abs(short - long[:20]).max() > 1e-3
    with pytest.raises(jaxref.CapacityError, match="declare a context"):
        reference.step(tokens[20:])
    assert_close(reference.with_context(40).step_every(tokens[:20]), long[:20])
    assert_close(reference.with_context(32).step_every(tokens[:20]), short)


def test_each_variant_is_new_and_shares_the_weights():
    reference = load("llama")
    reference.step(1)
    variant = reference.with_kv_storage(jaxref.KVStorage.F16).with_activations("int8").with_context(9)
    assert (reference.position, variant.position) == (1, 0)
    assert (reference.arithmetic, variant.arithmetic) == (jaxref.Arithmetic(), jaxref.Arithmetic("int8", "f16"))
    assert variant._setup.executor is reference._setup.executor
    with pytest.raises(jaxref.InputError, match="one of exact, f16, bf16, q8_0"):
        reference.with_kv_storage("fp7")


@pytest.mark.parametrize("fork", [jaxref.Reference.fork, copy.copy, copy.deepcopy])
def test_a_fork_goes_on_by_itself(fork):
    reference, tokens = load("qwen3_5"), random_tokens(2, 12)
    tokens[1, :6] = tokens[0, :6]
    expected = [load("qwen3_5").step_every(row)[6:] for row in tokens]
    reference.step(tokens[0, :6])
    other = fork(reference)
    first = reference.step_every(tokens[0, 6:9])
    assert_close(other.step_every(tokens[1, 6:]), expected[1])
    assert_close(np.concatenate([first, reference.step_every(tokens[0, 9:])]), expected[0])
    assert (reference.position, other.position) == (12, 12)
