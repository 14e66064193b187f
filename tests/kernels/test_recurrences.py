"""Mamba-2's scan, and the delta rule with a decay for each channel, in chunks and as written."""

import jax
import numpy as np
import pytest

from jaxref.kernels import delta_rule, recurrence, state_space
from tests.cases import assert_close
from tests.kernels.test_delta_rule import BY_TOKEN, with_gradient

pytestmark = pytest.mark.usefixtures("x64")

TIME = 150  # a multiple of neither chunk
CASES = ["ordinary", "steep decay", "resets", "no decay"]
SCAN_BY_CHUNK, DELTA_BY_CHUNK = with_gradient(state_space.by_chunk), with_gradient(delta_rule.by_channel)
SCAN_BY_TOKEN = with_gradient(lambda inputs, memory: recurrence.by_token(inputs, memory)[:2])


def log_decays(case, random, *shape):
    """Only every other head or channel is extreme, so that it must not spoil the rest."""
    log_decay = -random.uniform(0, 0.3, (2, TIME, *shape))
    if case == "resets":
        for token, value in {3: -1e30, 63: -np.inf, 64: -1e9, 100: -np.inf}.items():
            log_decay[:, token, ..., ::2] = value
    elif case != "ordinary":
        log_decay[..., ::2] = -90 if case == "steep decay" else 0
    return log_decay


def assert_all_close(found, wanted):
    jax.tree.map(lambda one, other: assert_close(one, other, 1e-10), found, wanted)


@pytest.mark.parametrize("case", CASES)
def test_the_scan_in_chunks_gives_the_values_and_gradients_of_the_token_loop(case):
    random = np.random.default_rng(0)
    (queries, keys), values = random.normal(size=(2, 2, TIME, 2, 5)) / 3, random.normal(size=(2, TIME, 6, 4))
    inputs = state_space.ScanInputs(queries, keys, values, log_decays(case, random, 6))
    memory = random.normal(size=(2, 6, 5, 4))
    assert_all_close(SCAN_BY_CHUNK(inputs, memory), SCAN_BY_TOKEN(inputs, memory))


@pytest.mark.parametrize("case", CASES)
def test_decay_by_channel_in_chunks_gives_the_values_and_gradients_of_the_token_loop(case):
    random = np.random.default_rng(0)
    (queries, keys), values = random.normal(size=(2, 2, TIME, 3, 5)), random.normal(size=(2, TIME, 3, 4))
    keys[:, 20:60] = keys[:, 20:21]
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    inputs = delta_rule.DeltaInputs(queries, keys, values, log_decays(case, random, 3, 5), random.random((2, TIME, 3)))
    memory = random.normal(size=(2, 3, 5, 4))
    assert_all_close(DELTA_BY_CHUNK(inputs, memory), BY_TOKEN(inputs, memory))
