import jax
import numpy as np
import pytest

from jaxref.kernels import delta_rule, recurrence
from jaxref.layers.norm import l2_norm
from tests.cases import assert_close

pytestmark = pytest.mark.usefixtures("x64")


def inputs_of(case):
    random, time = np.random.default_rng(0), 256
    queries, keys, values = random.normal(size=(3, 1, time, 2, 8))
    log_decay, beta = -random.uniform(0, 0.3, (1, time, 2)), random.uniform(0, 1, (1, time, 2))
    if case == "steep decay":
        log_decay[:] = -30
    if case == "resets":
        log_decay[:, [3, 70, 127, 128]] = np.array([-1e30, -np.inf, -1e9, -np.inf])[:, None]
    if case in ("equal keys", "one token repeated"):
        keys[:], log_decay[:], beta[:] = keys[:, :1], 0, 0.9
    if case == "one token repeated":
        queries[:], values[:] = queries[:, :1], values[:, :1]
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    return delta_rule.DeltaInputs(queries, keys, values, log_decay, beta), random.normal(size=(1, 2, 8, 8))


def with_gradient(rule):
    def total(inputs, memory):
        out, memory = rule(inputs, memory)
        return jax.numpy.sin(out).sum() + memory.sum(), (out, memory)

    return jax.jit(jax.grad(total, (0, 1), has_aux=True))


BY_CHUNK = with_gradient(delta_rule.by_chunk)
BY_TOKEN = with_gradient(lambda inputs, memory: recurrence.by_token(inputs, memory)[:2])


@pytest.mark.parametrize("case", ["ordinary", "steep decay", "resets", "equal keys", "one token repeated"])
def test_chunks_give_the_values_and_gradients_of_the_token_loop(case):
    jax.tree.map(
        lambda found, wanted: assert_close(found, wanted, 1e-10), BY_CHUNK(*inputs_of(case)), BY_TOKEN(*inputs_of(case))
    )


def test_the_l2_norm_has_its_epsilon_under_the_root():
    assert_close(l2_norm(np.array([6e-4, 8e-4])), np.array([0.6, 0.8]) / np.sqrt(2), 1e-15)
