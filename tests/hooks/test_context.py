"""What a hook with a second parameter can ask for."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxref
from jaxref.kernels import tiles
from tests.cases import assert_close, checkpoint, random_tokens
from tests.tiny import model_of, random_model

pytestmark = pytest.mark.usefixtures("x64")

TOKENS = random_tokens(1, 7)


def run(model, tokens=TOKENS, **options):
    return jaxref.forward(model, jaxref.init_state(model.spec, len(tokens), 12), tokens, **options)


def test_a_hook_knows_its_site_and_reads_values_as_earlier_hooks_left_them():
    places = set()

    def replaced(x, at):
        places.add((at.name, at.layer))
        return at["ffn.in"] + at["embedding"]

    hooks = {"*.ffn.out": replaced, "1.ffn.in": lambda x: 2 * x, "head.in": lambda x, at: at["0.out"]}
    seen = run(model_of("llama"), hooks=hooks, capture=["*.ffn.in", "*.out", "embedding", "head.in"]).captured
    assert places == {(f"{layer}.ffn.out", layer) for layer in range(model_of("llama").spec.layers)}
    assert_close(seen["1.ffn.out"], seen["1.ffn.in"] + seen["embedding"])
    assert_close(seen["head.in"], seen["0.out"], 0)


def test_a_mean_over_the_mask_leaves_out_the_padding():
    def centred(x, at):
        return x - at["0.out"].mean(axis=1, keepdims=True, where=at.mask[..., None])

    model, mask, hooks = model_of("llama"), np.array([[0, 0, 1, 1, 1, 0, 1]]), {"1.middle": centred}
    padded, alone = run(model, attention_mask=mask, hooks=hooks), run(model, TOKENS[:, mask[0] == 1], hooks=hooks)
    assert_close(padded.logits[:, mask[0] == 1], alone.logits)
    assert not padded.captured


def test_layers_that_read_alike_share_a_program(compilations):
    model = random_model("llama", num_hidden_layers=5)
    compilations.clear()
    run(model, hooks={"[1-4].ffn.out": lambda x, at: x - at[f"{at.layer - 1}.ffn.out"]})
    assert sum("through_blocks" in name for name in compilations) <= 3


def test_gradients_pass_through_what_a_hook_reads():
    def loss(strength):
        hooks = {"0.ffn.out": lambda x: x * strength, "head.in": lambda x, at: x + at["0.ffn.out"]}
        return jaxref.loss(model_of("llama"), TOKENS, hooks=hooks)

    assert jax.jit(jax.grad(loss))(0.5) == pytest.approx(float(loss(0.5 + 1e-6) - loss(0.5 - 1e-6)) / 2e-6, rel=1e-6)


def test_a_reference_hands_values_on_even_where_blocks_share_a_program(monkeypatch):
    monkeypatch.setattr(tiles, "CPU", replace(tiles.CPU, blocks_for_one_token=8))
    hooks = {"1.mixer.pattern": lambda x, at: at["0.mixer.pattern"], "logits": lambda x, at: x + at["0.out"][..., :1]}
    reference = jaxref.Reference.load(checkpoint("llama")).with_hooks(hooks)
    reference.step(TOKENS[0, :-1])
    assert_close(reference.step(TOKENS[0, -1]), run(model_of("llama"), hooks=hooks).logits[0, -1])


@pytest.mark.thorough
def test_generation_hands_values_on_at_every_step():
    model, hooks = model_of("llama"), {"1.ffn.out": lambda x, at: 3 * at["0.ffn.out"] * at.mask[..., None]}
    out = jaxref.generate(model, [TOKENS[0], TOKENS[0, :4]], max_tokens=3, stop=(), hooks=hooks)
    expected = jaxref.log_probs(model, np.r_[TOKENS[0, :4], out.tokens[1]], hooks=hooks)[-3:]
    assert_close(out.log_probs[1], expected)


def test_a_function_that_can_take_one_argument_is_given_only_that():
    def scaled(x, factor):
        return x * factor

    @functools.wraps(scaled)
    def decorated(*arguments):
        return scaled(*arguments, -1.0)

    negations = [jnp.negative, jax.jit(lambda x: -x), lambda x, factor=-1.0: x * factor, decorated]
    for hook in [*negations, functools.partial(scaled, factor=-1.0), lambda x, *, at: x * -1.0 * at.layer]:
        seen = run(model_of("llama"), hooks={"1.out": hook}, capture=["1.middle", "1.ffn.out", "1.out"]).captured
        assert_close(seen["1.out"], -seen["1.middle"] - seen["1.ffn.out"])


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda x, at: at["ffn.out"], "asks for '0.ffn.out', which is not computed before it"),
        (lambda x, at: at["1.out"], "not computed before it"),
        (lambda x, at: at["0.ffn.inn"], "no site matches .* nearest are 0.ffn.in"),
        (lambda x, at: at["*.in"], "one site by its name"),
        (lambda x, at, more: x, "needs 3 arguments"),
    ],
)
def test_mistakes_are_named(hook, message):
    with pytest.raises(jaxref.InputError, match=message):
        run(model_of("llama"), hooks={"0.ffn.out": hook})


@pytest.mark.parametrize("use", [lambda x, saved: saved, lambda x, saved: x + saved])
def test_a_value_that_one_hook_saved_for_another_is_refused_with_the_remedy(use):
    saved = []
    hooks = {"0.ffn.in": lambda x: saved.append(x) or x, "0.ffn.out": lambda x: use(x, saved[0])}
    with pytest.raises(jaxref.InputError, match="give the hook a second argument"):
        run(model_of("llama"), hooks=hooks)
