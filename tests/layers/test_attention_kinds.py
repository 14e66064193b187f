"""Latent attention and the indexer, each against its definition in NumPy."""

import jax
import numpy as np
import pytest

from jaxref.hooks.scope import Scope
from jaxref.kernels.cache import append_rows
from jaxref.kernels.span import Span
from jaxref.layers.attention import Attention
from jaxref.layers.declaration import Weight, by_name
from jaxref.layers.indexer import Indexer
from jaxref.layers.latent_attention import LatentAttention
from jaxref.layers.norm import Norm
from jaxref.layers.rope import Rope
from jaxref.weights.matrix import Matrix
from tests.cases import assert_close

pytestmark = pytest.mark.usefixtures("x64")

TIME, WIDTH, NORM = 14, 8, Norm(1e-5)
X = np.random.default_rng(0).normal(size=(TIME, WIDTH))


def random_weights(layer):
    random = np.random.default_rng(1)
    return {role: 0.5 * random.normal(size=each.shape) for role, each in by_name(Weight, layer.declare(WIDTH)).items()}


def outputs(layer, weights, cut):
    """In two calls, the second through the cache."""
    declared = by_name(Weight, layer.declare(WIDTH))
    weights = {role: Matrix(w, "F64", w.shape[-1]) if declared[role].is_matrix else w for role, w in weights.items()}

    @jax.jit
    def run(weights):
        cache, results = layer.init_state(lambda *shape: jax.numpy.zeros((1, *shape)), WIDTH, TIME + 3), []
        for start, x in ((0, X[:cut]), (cut, X[cut:])):
            span = Span.of([np.zeros(len(x), int)], len(x), start)
            y, rows = layer.apply(jax.numpy.asarray(x)[None], cache, Scope(weights, span))
            cache = jax.tree.map(lambda stored, new, span=span: append_rows(stored, new, span), cache, rows)
            results.append(y[0])
        return results

    return np.concatenate(run(weights))


def normed(x, gain):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + NORM.epsilon) * gain


def turned(x, positions):
    """Rope over halves, with the base 100. The first axis is the position's."""
    half = x.shape[-1] // 2
    angle = np.expand_dims(positions, tuple(range(1, x.ndim))) * 100.0 ** (-np.arange(half) / half)
    pairs = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angle)
    return np.concatenate([pairs.real, pairs.imag], axis=-1)


def attended(queries, keys, values, sees):
    weights = np.exp(np.einsum("thd,shd->hts", queries, keys)) * sees
    return np.einsum("hts,shd->thd", weights / weights.sum(axis=-1, keepdims=True), values).reshape(TIME, -1)


@pytest.mark.parametrize("query_rank", [None, 5])
def test_latent_attention_is_attention_over_the_keys_and_values_that_it_never_forms(query_rank):
    layer = LatentAttention(3, query_rank, 6, 2, 7, 0.3, Rope(4, 100.0), NORM, bias=True)
    w, positions = random_weights(layer), np.arange(TIME)
    source = normed(X @ w["query_down"].T + w["query_down_bias"], w["query_latent_norm"]) if query_rank else X
    queries, compressed = (source @ w["query"].T).reshape(TIME, 3, 6), X @ w["latent"].T + w["latent_bias"]
    latent, shared = normed(compressed[:, :6], w["latent_norm"]), turned(compressed[:, 6:], positions)
    queries = np.concatenate([queries[..., :2], turned(queries[..., 2:], positions)], axis=-1)
    keys = np.concatenate([np.einsum("tc,hcd->thd", latent, w["key_up"]), shared[:, None].repeat(3, axis=1)], axis=-1)
    heads = attended(0.3 * queries, keys, np.einsum("tc,hdc->thd", latent, w["value_up"]), np.tri(TIME))
    assert_close(outputs(layer, w, cut=9), heads @ w["output"].T + w["output_bias"], 1e-12)


@pytest.mark.parametrize("ties", [False, True])
def test_a_query_sees_the_indexers_best_groups_and_the_keys_after_the_last_whole_one(ties):
    layer = Attention(2, 2, 4, 0.5, Rope(4, 100.0), indexer=Indexer(6, 4, budget=6, group_size=3), norm=NORM)
    w, positions = random_weights(layer), np.arange(TIME)
    w["index_query_norm"] *= not ties  # every score is then 0, and the earliest groups win
    index = (X @ w["index_query_key"].T).reshape(TIME, 7, 4)
    asking = turned(normed(index[:, :6], w["index_query_norm"]), positions)
    groups = turned(normed(index[:12, 6].reshape(4, 3, 4).mean(axis=1), w["index_key_norm"]), 3 * np.arange(4))
    sees = np.tri(TIME)
    for position, scores in enumerate(np.maximum(asking @ groups.T, 0).sum(axis=1)):
        for group in np.argsort(-scores[: (position + 1) // 3], kind="stable")[2:]:
            sees[position, 3 * group : 3 * group + 3] = 0
    assert sees.sum() < np.tri(TIME).sum()
    queries, keys, values = ((X @ w[role].T).reshape(TIME, 2, 4) for role in ("query", "key", "value"))
    heads = attended(0.5 * turned(queries, positions), turned(keys, positions), values, sees)
    assert_close(outputs(layer, w, cut=7), heads @ w["output"].T, 1e-12)
