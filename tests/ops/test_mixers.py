import numpy as np
import pytest

import jaxref
from jaxref import ops
from jaxref.ops.pure import attending
from tests.cases import assert_close


@pytest.mark.parametrize(
    ("time", "length", "options"),
    [(530, 700, {"window": 200}), (140, 150, {"chunk": 50, "softcap": 2.0, "sinks": [-np.inf, 1.0, -2.0, 30.0]})],
)
def test_attention_is_the_whole_softmax(time, length, options, monkeypatch):
    monkeypatch.setattr(attending, "MOST_PLAIN_SCORES", 1 << 20)  # the longer case takes the models' tiles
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


def test_attention_with_a_mask_a_bias_and_its_log_sum_exp(monkeypatch):
    monkeypatch.setattr(attending, "SCORES_AT_ONCE", 30)  # three blocks, the last one short
    random = np.random.default_rng(0)
    queries, (keys, values) = random.normal(size=(1, 7, 2, 3)), random.normal(size=(2, 1, 5, 2, 3))
    mask, bias = random.random((2, 7, 5)) < 0.7, random.normal(size=(2, 1, 5))
    mask[1, 4] = False
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", queries, keys) + bias) * mask
    totals = weights.sum(axis=-1)
    found = ops.attention(queries, keys, values, scale=1, causal=False, mask=mask, bias=bias, return_lse=True)
    assert_close(found[0], np.einsum("bhqk,bkhd->bqhd", weights / totals[..., None].clip(1e-300), values))
    assert_close(np.exp(found[1]), totals)


def test_packed_sequences_attend_as_they_would_alone():
    random, options = np.random.default_rng(0), {"window": 3, "chunk": 4}
    queries, (keys, values) = random.normal(size=(1, 7, 2, 3)), random.normal(size=(2, 1, 10, 1, 3))
    packed = ops.attention(queries, keys, values, lengths=[2, 0, 5], key_lengths=[3, 1, 6], **options)
    for own, theirs in ((np.s_[:, :2], np.s_[:, :3]), (np.s_[:, 2:], np.s_[:, 4:])):
        assert_close(packed[own], ops.attention(queries[own], keys[theirs], values[theirs], **options))


def test_the_delta_rule_with_grouped_value_heads_and_a_decay_for_each_channel():
    random = np.random.default_rng(0)
    (queries, keys), values = random.normal(size=(2, 1, 5, 2, 3)), random.normal(size=(1, 5, 4, 3))
    decay, beta, memory = random.random((1, 5, 4, 3)), random.random((1, 5, 4)), np.zeros((3, 3))
    out, _ = ops.gated_delta_rule(queries, keys, values, np.log(decay), beta)
    for token, (query, key) in enumerate(zip(queries[0, :, 0], keys[0, :, 0], strict=True)):
        memory = decay[0, token, 1, :, None] * memory
        memory = memory + np.outer(key, beta[0, token, 1] * (values[0, token, 1] - key @ memory))
        assert_close(out[0, token, 1], query @ memory)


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
