"""`jaxref.generate`, against a pass over each whole text."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxref
from jaxref.generation import batch, scheduling
from jaxref.kernels import tiles as tuning
from tests.cases import assert_close, checkpoint, random_tokens

pytestmark = pytest.mark.usefixtures("x64")
PROMPTS = [random_tokens(length, seed=length) for length in (5, 1, 21, 9)]
load = functools.cache(lambda name: jaxref.load(checkpoint(name)))


def assert_follows_the_model(model, prompts, out, greedy=True, tolerance=1e-10, **options):
    """One pass without a cache, with each row's context, gives every log-probability and each likeliest token."""
    texts = np.zeros((len(prompts), 64), int)
    for row, prompt in enumerate(prompts):
        texts[row, : len(prompt) + out.tokens.shape[1]] = [*prompt, *np.asarray(out.tokens)[row]]
    state = jaxref.init_state(model.spec, len(prompts), 64, context=64)
    log_probs = np.asarray(jax.nn.log_softmax(jaxref.forward(model, state, texts, **options).logits))
    for row, (prompt, tokens, length) in enumerate(
        zip(prompts, np.asarray(out.tokens), out.lengths.tolist(), strict=True)
    ):
        own = log_probs[row, len(prompt) - 1 :][:length]
        assert_close(np.asarray(out.log_probs)[row, :length], own[np.arange(length), tokens[:length]], tolerance)
        assert not greedy or own.argmax(axis=1).tolist() == tokens[:length].tolist()
        assert not tokens[length:].any() and not np.asarray(out.log_probs)[row, length:].any()


def assert_same(found, expected, tolerance=1e-10):
    jax.tree.map(lambda a, b: assert_close(np.array(a, float), np.array(b, float), tolerance), found, expected)


def padded(prompts, left=False):
    mask = np.arange(max(map(len, prompts))) < np.array(list(map(len, prompts)))[:, None]
    mask, tokens = mask[:, ::-1] if left else mask, np.full(mask.shape, 999)
    tokens[mask] = np.concatenate(prompts)
    return tokens, mask


def test_prompts_of_mixed_lengths_stop_at_their_own_end_tokens():
    name = "llama"
    whole = jaxref.generate(load(name), PROMPTS, 6, stop=())
    assert whole.lengths.tolist() == [6] * 4
    assert_follows_the_model(load(name), PROMPTS, whole)
    stop = [int(whole.tokens[0, 2]), int(whole.tokens[2, 0])]
    out = jaxref.generate(load(name), PROMPTS, 6, stop=stop)
    assert out.lengths.tolist() == [np.append(np.isin(row[:5], stop), True).argmax() + 1 for row in whole.tokens]
    assert_follows_the_model(load(name), PROMPTS, out)


def test_under_jit_with_padding_on_the_left_it_samples_what_it_does_directly():
    model, key, (tokens, mask) = load("llama"), jax.random.key(3), padded(PROMPTS, left=True)
    direct = jaxref.generate(model, PROMPTS, 6, 1.5, 40, 0.9, key, range(30))
    assert_follows_the_model(model, PROMPTS, direct, greedy=False)
    assert len(set(direct.lengths.tolist())) > 1

    @jax.jit
    def sample(model, tokens, mask, key, temperature):
        return jaxref.generate(model, tokens, 6, temperature, 40, 0.9, key, range(30), attention_mask=mask)

    assert_same(sample(model, tokens, mask, key, 1.5), direct)
    assert (sample(model, tokens, mask, jax.random.key(4), 1.5).tokens != direct.tokens).any()
    tokens[0, -1], mask[1] = 256, False
    bad = sample(model, tokens, mask, key, 1.5)
    assert bad.tokens[:2, 0].tolist() == [-1, -1] and np.isnan(bad.log_probs[:2, 0]).all()
    assert bad.lengths.tolist() == [1, 1, *direct.lengths[2:].tolist()]


@pytest.mark.parametrize("name", ["llama", pytest.param("qwen3_5", marks=pytest.mark.thorough)])
def test_rows_take_over_finished_places_and_outgrow_the_cache(name, monkeypatch):
    """The hybrid runs as on an accelerator. With its own key, a row makes the same tokens in any batch."""
    prompts, keys, stacks = PROMPTS + PROMPTS[2:3], jax.random.split(jax.random.key(0), 5), name != "llama"
    asked = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "stop": range(30)}
    expected = None if stacks else jaxref.generate(load(name), prompts[3::-1], 6, key=keys[3::-1], **asked)
    for tiles in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(tuning, tiles, dataclasses.replace(getattr(tuning, tiles), stacks=stacks, chunk=16))
    monkeypatch.setattr(scheduling, "rows_that_fit", lambda *_: 2)
    monkeypatch.setattr(batch, "WORTH_COMPILING", 1)
    monkeypatch.setattr(batch, "FIRST_ROOM", 0)
    monkeypatch.setattr(batch, "bucket", lambda length: -(-length // 22) * 22)
    out = jaxref.generate(checkpoint(name), prompts, 16, key=keys, **asked)
    assert_follows_the_model(load(name), prompts, out, greedy=False)
    assert expected is None or (out.tokens[:4, :6] == expected.tokens[::-1]).all()
    assert len(set(out.lengths.tolist())) > 2 and max(out.lengths[2], out.lengths[4]) > 2


def test_one_long_prompt_does_not_narrow_the_batch_of_the_others(monkeypatch):
    sizes, make = [], scheduling.Batch
    monkeypatch.setattr(scheduling, "Batch", lambda *given: sizes.append(given[3]) or make(*given))
    monkeypatch.setattr(scheduling, "rows_that_fit", lambda _, capacity, __: 1 if capacity > 16 else 4)
    prompts = PROMPTS + PROMPTS[:2] * 2
    assert_follows_the_model(load("llama"), prompts, jaxref.generate(load("llama"), prompts, 3))
    assert sizes == [1, 3]


def test_a_hook_sees_the_rows_in_their_order_and_can_ban_tokens():
    model, steering = load("llama"), np.random.default_rng(0).normal(size=(4, 1, 64))

    def hooks(steering):
        return {"0.out": lambda x: x + steering, "logits": lambda x: x.at[..., :128].set(-jnp.inf)}

    out = jaxref.generate(model, PROMPTS, 4, stop=(), hooks=hooks(steering))
    assert_follows_the_model(model, PROMPTS, out, hooks=hooks(steering))
    swept = jax.vmap(lambda each: jaxref.generate(model, PROMPTS, 4, stop=(), hooks=hooks(each)))(steering[None])
    assert_same(jax.tree.map(lambda each: each[0], swept), out)


def test_float32_needs_no_x64_and_draws_the_same_noise():
    asked = {"max_tokens": 6, "temperature": 1.0, "top_p": 0.8, "key": jax.random.PRNGKey(1), "stop": ()}
    with jax.enable_x64(False):
        out = jaxref.generate(load("llama"), PROMPTS, dtype=np.float32, **asked)
    assert out.log_probs.dtype == np.float32
    assert_same(out, jaxref.generate(load("llama"), PROMPTS, **asked), 1e-4)


@pytest.mark.parametrize("hooks", [None, {"0.out": lambda x: x}])
def test_each_row_chooses_its_longrope_factors_and_stops_where_they_end(hooks):
    model = load("phi3")
    prompts = [random_tokens(model.spec.short_context + more) for more in (-1, 2)]
    out = jaxref.generate(model, prompts, 4, stop=(), hooks=hooks)
    assert (out.lengths.tolist(), out.out_of_room.tolist()) == ([2, 4], [True, False])
    for row, prompt in enumerate(prompts):
        reference = jaxref.Reference.load(model)
        logits = reference.step(prompt), reference.step(out.tokens[row, 0])
        assert_close(out.log_probs[row, :2], jax.nn.log_softmax(np.array(logits)).max(axis=1))
    assert_follows_the_model(model, prompts, jaxref.generate(model, prompts, 4, stop=(), hooks=hooks, context=64))
    with pytest.raises(jaxref.CapacityError, match="context of 8"):
        jaxref.generate(model, prompts, hooks=hooks, context=8)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"prompts": [[1], []]}, "prompt 1 is empty"),
        ({"prompts": [[1, 2]], "lengths": [0]}, "prompt 0 is empty"),
        ({"prompts": [1, 2]}, r"pass \[prompt\]"),
        ({"prompts": "words"}, r"pass \[prompt\]"),
        ({"prompts": []}, "no prompts"),
        ({"prompts": [[256]]}, "out of range"),
        ({"temperature": 1}, "needs a key"),
        ({"temperature": 1, "key": 3}, "jax.random.key"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": 0}, "top_k"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": "\n"}, "token ids"),
        ({"stop": [256]}, "out of range"),
    ],
)
def test_bad_input_is_refused(asked, message):
    with pytest.raises(jaxref.InputError, match=message):
        jaxref.generate(load("llama"), **{"prompts": [[1]]} | asked)


@pytest.mark.parametrize("hooks", [None, {"0.out": lambda x: x}])
def test_logits_that_are_not_finite_are_refused(hooks):
    broken = load("llama").with_parameters({"norm": np.full(64, np.nan)})
    with pytest.raises(jaxref.JaxrefError, match="not finite after prompt"):
        jaxref.generate(broken, PROMPTS, 6, hooks=hooks)
