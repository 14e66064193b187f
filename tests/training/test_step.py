import functools
import re

import jax
import numpy as np
import optax
import pytest

import jaxref
from jaxref.running.executor import Executor
from jaxref_training.chunk_file import ChunkFile, Chunks
from jaxref_training.loss import Teacher, loss_and_gradient, mean_of, scored_tokens
from jaxref_training.methods import by_layer, methods_of
from jaxref_training.sampling import as_chunks
from jaxref_training.settings import BakeSettings
from jaxref_training.step import Training, train_step
from tests.training.cases import LLAMA, LORA, MASK, MODELS

TOKENS = np.random.default_rng(0).integers(3, 256, (3, 16), np.int32)
CHUNKS = Chunks(TOKENS, (np.arange(16) >= [[1], [5], [9]]) & (np.arange(16) < [[16], [12], [10]]))

FLOAT64 = np.dtype(np.float64)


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
        return mean_of(scored_tokens(Executor(polish.settled(masked_llama, moved)), CHUNKS, FLOAT64).losses).value

    found = loss_and_gradient(
        polish, None, masked_llama, trained, [Teacher(masked_llama, FLOAT64, None).lesson(CHUNKS)]
    )
    loss, gradient = jax.device_get(found)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert list(gradient) == [1]
    assert loss == pytest.approx(loss_at(0), rel=1e-13)
    assert slope == pytest.approx((loss_at(1e-6) - loss_at(-1e-6)) / 2e-6, rel=1e-6)


def test_a_step_on_packed_records_and_rehearsed_text_has_the_plain_losss_gradient():
    random, (method,) = np.random.default_rng(2), methods_of(BakeSettings.of(LORA))
    records, file, texts = random.integers(3, 256, (2, 20)), ChunkFile(64), TOKENS[:1]
    for record in records:
        file.append(record, np.arange(20) >= 17)

    def plain(factors):
        model = jaxref.lora.apply(base, factors, 32 / 2)
        states = jaxref.init_state(base.spec, 1, 16)
        theirs, own = (
            jax.nn.log_softmax(jaxref.forward(each, states, texts).logits[0, 1:-1]) for each in (base, model)
        )
        divergence = (jax.numpy.exp(theirs) * (theirs - own)).sum(axis=-1).mean()
        return -jaxref.log_probs(model, records)[:, 16:].mean() + 0.5 * divergence

    with jax.enable_x64(True):
        base = jaxref.load(LLAMA)
        factors = jaxref.lora.init(base, jax.random.key(0), rank=2)
        factors = {name: random.normal(0, 0.02, each.shape) for name, each in factors.items()}
        teacher = Teacher(base, FLOAT64, None)
        lessons = [teacher.lesson(file.packed([[0, 1]])), teacher.lesson(as_chunks(texts), 0.0, 0.5)]
        assert lessons[0][0].targets.shape == (1, 48) and lessons[0][1].most_shares == 16
        loss, gradient = jax.device_get(loss_and_gradient(method, None, base, by_layer(factors), lessons))
        expected, slopes = jax.device_get(jax.jit(jax.value_and_grad(plain))(factors))
    assert loss == pytest.approx(expected, rel=1e-12)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-11), gradient, by_layer(slopes))


def test_the_rate_warms_up_and_then_falls():
    (method,) = methods_of(BakeSettings.of({"polish_steps": 100, "polish_rate": 1.0, "dtype": "float32"}))
    rates = np.asarray(method.rate(np.arange(100)))
    assert rates[0] == pytest.approx(1 / 6) and rates.argmax() == 5 and rates[50] == pytest.approx(0.5)


def test_steps_are_clipped_adam_on_the_loss_and_a_rising_penalty(masked_llama):
    mask = methods_of(BakeSettings.of(MASK | {"clip": 0.01}))[0]
    lessons = [Teacher(masked_llama, FLOAT64, None).lesson(CHUNKS)]
    optimiser = optax.chain(optax.clip_by_global_norm(0.01), optax.adam(MASK["mask_rate"]))
    training = Training.start(mask.initial(masked_llama))
    state, update = optimiser.init(training.trained), jax.jit(optimiser.update)
    for penalty in (0.01, 0.01, 0.015):
        before = jax.device_get(training.trained)
        loss, gradient = jax.device_get(loss_and_gradient(mask, None, masked_llama, before, lessons))
        gates = jax.tree.map(lambda logits: 1 / (1 + np.exp(-logits)), before)
        gradient = jax.tree.map(lambda own, on, weight=penalty: own + weight * on * (1 - on) / 160, gradient, gates)
        change, state = update(gradient, state)

        training, metrics = train_step(mask, None, masked_llama, training, lessons)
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
        lesson = Teacher(model, np.dtype(np.float32), None).lesson(CHUNKS, anchor=settings["anchor"])
        arguments = model, Training.start(method.initial(model)), [lesson]
        program = jax.export.export(step, platforms=["tpu"])(*arguments).mlir_module()
    assert "dot_general" in program and not re.search(r"[<x]f64>", program)
