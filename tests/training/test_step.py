import functools
import re

import jax
import numpy as np
import optax
import pytest

import jaxref
from jaxref_training.chunk_file import Chunks
from jaxref_training.loss import batch_of, loss_and_gradient, mean_of, token_losses
from jaxref_training.methods import methods_of
from jaxref_training.settings import BakeSettings
from jaxref_training.step import Training, train_step
from tests.training.cases import LLAMA, LORA, MASK, MODELS

TOKENS = np.random.default_rng(0).integers(3, 256, (3, 16), np.int32)
CHUNKS = Chunks(TOKENS, (np.arange(16) >= [[1], [5], [9]]) & (np.arange(16) < [[16], [12], [10]]))


@pytest.fixture
def masked_llama():
    with jax.enable_x64(True):
        mask, model = methods_of(BakeSettings.of(MASK))[0], jaxref.load(LLAMA)
        yield jax.device_put(mask.settled(model, mask.filled(model.spec, np.inf)))


def test_the_gradient_is_the_slope_of_the_loss_and_stops_at_the_first_trained_layer(masked_llama):
    polish, generator = methods_of(BakeSettings.of(MASK))[1], np.random.default_rng(1)
    trained = jax.device_get(polish.initial(masked_llama))
    direction = jax.tree.map(lambda values: generator.normal(size=values.shape), trained)

    def loss_at(distance):
        moved = jax.tree.map(lambda values, towards: values + distance * towards, trained, direction)
        return mean_of(token_losses(polish.settled(masked_llama, moved), CHUNKS, np.float64, rows=3)).value

    found = loss_and_gradient(polish, None, masked_llama, masked_llama, trained, batch_of(CHUNKS, np.float64))
    loss, gradient = jax.device_get(found)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert list(gradient) == [1]
    assert loss == pytest.approx(loss_at(0), rel=1e-13)
    assert slope == pytest.approx((loss_at(1e-6) - loss_at(-1e-6)) / 2e-6, rel=1e-6)


def test_steps_are_clipped_adam_on_the_loss_and_a_rising_penalty(masked_llama):
    mask, batch = methods_of(BakeSettings.of(MASK | {"clip": 0.01}))[0], batch_of(CHUNKS, np.float64)
    optimiser = optax.chain(optax.clip_by_global_norm(0.01), optax.adam(MASK["mask_rate"]))
    training = Training.start(mask.initial(masked_llama))
    state, update = optimiser.init(training.trained), jax.jit(optimiser.update)
    for penalty in (0.01, 0.01, 0.015):
        before = jax.device_get(training.trained)
        loss, gradient = jax.device_get(loss_and_gradient(mask, None, masked_llama, masked_llama, before, batch))
        gates = jax.tree.map(lambda logits: 1 / (1 + np.exp(-logits)), before)
        gradient = jax.tree.map(lambda own, on, weight=penalty: own + weight * on * (1 - on) / 160, gradient, gates)
        change, state = update(gradient, state)

        training, metrics = train_step(mask, None, masked_llama, masked_llama, training, batch)
        assert float(metrics.gradient_norm) > 0.01
        assert float(metrics.loss) == pytest.approx(loss + penalty * np.mean(jax.tree.leaves(gates)), rel=1e-13)
        for layer in before:
            expected = before[layer]["mask"] + np.asarray(change[layer]["mask"])
            np.testing.assert_allclose(training.trained[layer]["mask"], expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("family", "settings", "phase"),
    [("llama", MASK | {"anchor": 0.5}, 1), ("qwen3_5", MASK, 0), ("qwen3_moe", LORA, 0)],
    ids=["dense", "hybrid", "experts"],
)
def test_a_float32_step_lowers_for_tpu_with_no_float64(family, settings, phase):
    method, model = methods_of(BakeSettings.of(settings | {"dtype": "float32"}))[phase], jaxref.load(MODELS / family)
    with jax.enable_x64(False):
        step = jax.jit(functools.partial(train_step, method, None))
        arguments = model, model, Training.start(method.initial(model)), batch_of(CHUNKS, np.float32)
        program = jax.export.export(step, platforms=["tpu"])(*arguments).mlir_module()
    assert "dot_general" in program and not re.search(r"[<x]f64>", program)
