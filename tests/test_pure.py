"""`forward` and `loss` as pure functions."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxref
from tests.architectures.variants import small_model
from tests.cases import assert_close, checkpoint, random_tokens
from tests.tiny import model_of, random_model

pytestmark = pytest.mark.usefixtures("x64")


def run(model, tokens, capacity=32, **options):
    return jaxref.forward(model, jaxref.init_state(model.spec, len(tokens), capacity), tokens, **options)


@pytest.mark.parametrize("name", ["qwen3_next", "qwen4_exp"])
@pytest.mark.thorough
def test_padding_enters_no_state(name):
    model, tokens = model_of(name), random_tokens(2, 3, 12)
    lengths = np.array([[12, 2, 0], [5, 12, 7]])
    garbage = np.where(np.arange(12) < lengths[..., None], tokens, random_tokens(2, 3, 12, seed=1) * 1000 - 99)
    first = run(model, garbage[0], lengths=lengths[0])
    second = jaxref.forward(model, first.state, garbage[1], lengths[1])
    assert second.state.position.tolist() == [17, 14, 7]
    for row, (before, after) in enumerate(lengths.T):
        # The row alone, three times over, so that it takes the same program.
        alone = run(model, np.tile(tokens[0, row], (3, 1)), lengths=[before] * 3)
        alone = jaxref.forward(model, alone.state, np.tile(tokens[1, row], (3, 1)), [after] * 3)
        jax.tree.map(lambda found, own, row=row: assert_close(found[row], own[0]), second, alone)
        joined = np.concatenate([tokens[0, row, :before], tokens[1, row, :after]])
        assert_close(
            second.logits[row, :after],
            jaxref.Reference.load(checkpoint(name)).step_every(np.resize(joined, 17))[before : before + after],
        )


@pytest.mark.thorough
def test_jit_vmap_and_pmap_give_the_eager_result():
    model, tokens = model_of("qwen3_next"), random_tokens(2, 6)
    state = jaxref.init_state(model.spec, 1, 32)
    expected = run(model, np.concatenate([tokens, tokens[:1]])).logits[:2]

    def logits(model, row):
        return jaxref.forward(model, state, row[None]).logits[0]

    assert_close(jax.jit(jax.vmap(logits, (None, 0)))(model, tokens), expected)
    assert_close(jax.pmap(logits, in_axes=(None, 0))(model, tokens[:1]), expected[:1])


def test_under_jit_a_bad_token_or_a_full_cache_gives_nan_in_that_row_only():
    model, tokens = model_of("llama"), random_tokens(5, 4)
    tokens[1, 2], tokens[2, 2], tokens[3, 2] = 256, -1, (1 << 32) + 7
    state = jaxref.init_state(model.spec, 5, 6).replace(position=jnp.array([0, 0, 0, 0, 3], jnp.int32))
    logits = np.asarray(jax.jit(jaxref.forward)(model, state, tokens).logits)
    assert np.isfinite(logits[0]).all() and np.isnan(logits[1:, 2:]).all()


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([[1, 256]], {}, "256 at index .0, 1. is out of range"),
        ([[]], {}, "empty"),
        ([[1.0]], {}, "whole numbers"),
        ([[1] * 33], {}, "cache is full"),
        ([[1, 2]], {"lengths": [3]}, "lengths must lie"),
        ([[1, 2]], {"routes": {0: np.zeros((1, 2, 2), int)}}, "no experts"),
        ([[1, 2]], {"flips": [jaxref.RoutingCall(0, 0)]}, "flip_table"),
    ],
)
def test_bad_input_is_refused(tokens, options, message):
    with pytest.raises(jaxref.JaxrefError, match=message):
        run(model_of("llama"), tokens, **options)


def test_a_state_of_another_model_is_refused():
    with pytest.raises(jaxref.InputError, match="does not fit"):
        jaxref.forward(model_of("llama"), jaxref.init_state(model_of("qwen3_5").spec), [[1]])


def test_forward_leaves_the_given_state_usable():
    model = model_of("llama")
    state = run(model, [[1, 2, 3]]).state
    assert_close(jaxref.forward(model, state, [[4, 5]]).logits, jaxref.forward(model, state, [[4, 5]]).logits, 0)


def test_with_x64_off_the_result_is_true_float64_or_an_error():
    script = f"""
import jax, numpy as np, jaxref
path = {str(checkpoint("llama"))!r}
expected = np.load(path + "/expected.npz")
logits = jaxref.Reference.load(path).step(expected["tokens"][0])
assert type(logits) is np.ndarray and logits.dtype == np.float64
assert np.abs(logits - expected["logits"][0]).max() < 1e-10
model = jaxref.load(path)
with jax.enable_x64(True):
    state = jaxref.init_state(model.spec)
assert not jax.config.jax_enable_x64
calls = (jaxref.init_state, model.spec), (jaxref.forward, model, state, [[1]]), (jaxref.loss, model, [1, 2])
for call, *arguments in calls:
    try:
        call(*arguments)
    except jaxref.JaxrefError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.count("needs JAX's x64 mode") == 3


def test_float32_keeps_rope_accurate_far_into_a_sequence():
    rope, positions = model_of("llama").spec.blocks[0].mixer.rope, jnp.array([0, 1, 99_999, 1_000_003], jnp.int32)
    narrow, exact = (np.asarray(rope.angles(positions, None, np.dtype(dtype))) for dtype in ("float32", "float64"))
    assert np.abs(np.exp(1j * narrow.astype(float)) - np.exp(1j * exact)).max() < 1e-6


def test_weights_are_arguments_and_new_ones_compile_nothing(compilations):
    def program_size(width):
        model = random_model("llama", hidden_size=width)
        return len(
            jax.jit(jaxref.forward).lower(model, jaxref.init_state(model.spec, 1, 8), np.ones((1, 4), int)).as_text()
        )

    assert program_size(512) < 1.05 * program_size(64)
    first, second = (random_model("llama", seed, jnp.bfloat16) for seed in (1, 2))
    one = run(first, [[1, 2, 3]]).logits
    compilations.clear()
    assert not np.allclose(one, run(second, [[1, 2, 3]]).logits)
    assert compilations == []


@pytest.mark.thorough
def test_a_row_of_padding_leaves_the_gradient_finite_and_unchanged():
    model, tokens = model_of("qwen3_next"), random_tokens(2, 9)
    trained = model.parameters("*.linear_attn.*")
    gradient = jax.jit(jax.grad(lambda trained, *inputs: jaxref.loss(model.with_parameters(trained), *inputs)))
    padded = gradient(trained, tokens, None, np.array([7, 0]))
    twice = gradient(trained, tokens[[0, 0]], None, np.array([7, 7]))
    assert all(np.abs(leaf).max() > 0 for leaf in padded.values())
    jax.tree.map(assert_close, padded, twice)


@pytest.mark.thorough
def test_grad_over_widened_leaves_reaches_the_experts():
    model, tokens = model_of("granitemoe"), random_tokens(9)
    gradient = jax.grad(jaxref.loss)(model.widen(), tokens).blocks[0]["expert_down"].data
    exact = jaxref.grads(model, tokens, "*.0.*.output_linear.weight").popitem()[1]
    assert gradient.dtype == jnp.float64
    assert_close(gradient, exact)


def test_forced_routes_replay_a_flip_and_a_new_flip_compiles_nothing(compilations):
    model, tokens = model_of("qwen3_moe"), random_tokens(1, 8)
    plain = run(model, tokens, flips=jaxref.flip_table(model), margins=True)
    compilations.clear()
    flipped = run(model, tokens, flips=jaxref.flip_table(model, [jaxref.RoutingCall(0, 3)]), margins=True)
    assert compilations == []
    assert_close(flipped.logits[:, :3], plain.logits[:, :3], 0)
    assert np.abs(flipped.logits[0, 3] - plain.logits[0, 3]).max() > 1e-3
    (routing,) = flipped.margins[0]
    assert_close(run(model, tokens, routes={0: routing.routes}).logits, flipped.logits)
    with pytest.raises(jaxref.InputError, match="different experts below 6"):
        run(model, tokens, routes={0: np.full((1, 8, 2), 6)})


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("deepseek_v3", "router"),
        ("deepseek_v3", "selection_bias"),
        ("glm4_moe", "router"),
        ("llama4", "router"),
        ("minimax_m2", "selection_bias"),
        pytest.param("qwen4_exp", "index_query_key", marks=pytest.mark.thorough),
        pytest.param("qwen4_exp", "index_key_norm", marks=pytest.mark.thorough),
    ],
)
def test_a_nan_behind_a_choice_reaches_the_result(name, role):
    model = small_model(name)
    label, values = next((label, values) for label, values in model.parameters().items() if label.endswith(role))
    spoilt = model.with_parameters({label: values.at[(0,) * values.ndim].set(np.nan)})
    assert np.isnan(jaxref.loss(spoilt, random_tokens(12)))


@pytest.mark.thorough
def test_a_gradient_passes_straight_through_roundings():
    model, tokens = model_of("../arithmetic/hybrid_moe_q8_0.gguf"), random_tokens(1, 4)

    def slopes(*modes):
        def total(gains):
            out = run(model.with_parameters(gains), tokens, arithmetic=jaxref.Arithmetic(*modes))
            return out.logits[0, -1, :8].sum()

        return jax.grad(total)(model.parameters("*.attn_norm.weight")).values()

    for rounded, exact in zip(slopes("int8_two_pass", "f16", "bf16"), slopes(), strict=True):
        assert 0 < np.linalg.norm(rounded - exact) < 0.02 * np.linalg.norm(exact)
