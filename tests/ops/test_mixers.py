import numpy as np
import pytest

import jaxref
from jaxref import ops
from tests.cases import assert_close


@pytest.mark.parametrize(
    ("time", "length", "options"),
    [(530, 700, {"window": 200}), (140, 150, {"chunk": 50, "softcap": 2.0, "sinks": [-np.inf, 1.0, -2.0, 30.0]})],
)
def test_attention_is_the_whole_softmax(time, length, options):
    random = np.random.default_rng(0)
    queries, (keys, values) = random.normal(size=(2, time, 4, 6)), random.normal(size=(2, 2, length, 2, 6))
    scores = np.einsum("bqhd,bkhd->bhqk", queries, keys.repeat(2, axis=2)) / np.sqrt(6)
    if cap := options.get("softcap"):
        scores = cap * np.tanh(scores / cap)
    query, key, chunk = np.arange(length - time, length)[:, None], np.arange(length), options.get("chunk", length)
    weights = np.exp(scores) * (
        (key <= query) & (key > query - options.get("window", length)) & (key // chunk == query // chunk)
    )
    weights /= weights.sum(axis=-1, keepdims=True) + np.exp(options.get("sinks", [-np.inf]))[:, None, None]
    expected = np.einsum("bhqk,bkhd->bqhd", weights, values.repeat(2, axis=2))
    assert_close(ops.attention(queries, keys, values, **options), expected, 1e-13)


def test_the_delta_rule_is_its_recurrence():
    random = np.random.default_rng(0)
    (queries, keys), values = 0.3 * random.normal(size=(2, 70, 4)), random.normal(size=(70, 3))
    (decay, beta), memory = random.uniform(0.5, 1, (2, 70)), random.normal(size=(4, 3))
    log_decay = np.log(decay)
    decay[[20, 40]], log_decay[[20, 40]] = 0, (-1e30, -np.inf)  # as kernels reset a memory
    inputs = (each[None, :, None] for each in (queries, keys, values, log_decay, beta))
    out, last = ops.gated_delta_rule(*inputs, memory[None, None])
    for token in range(70):
        memory = decay[token] * memory
        memory = memory + np.outer(keys[token], beta[token] * (values[token] - keys[token] @ memory))
        assert_close(out[0, token, 0], queries[token] @ memory)
    assert_close(last[0, 0], memory)


def test_a_shape_that_does_not_fit_is_named_with_the_other():
    ones = np.ones((1, 2, 3, 4))
    with pytest.raises(jaxref.InputError, match=r"\(1, 2, 3, 4\).*\(1, 2, 2, 4\)"):
        ops.attention(ones, ones[:, :, :2], ones[:, :, :2])
    with pytest.raises(jaxref.InputError, match=r"beta.*\(1, 2\).*\(1, 2, 3, 4\)"):
        ops.gated_delta_rule(ones, ones, ones, ones[..., 0], ones[..., 0, 0])
