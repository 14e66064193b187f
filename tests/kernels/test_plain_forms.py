"""Each fast form gives the values and the gradients of its plain one."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxref.kernels import delta_rule, dispatch, fused_scan, likelihood, product, recurrence, tiles as tuning
from jaxref.kernels.attention import (
    UNLIMITED,
    Operands,
    Visibility,
    formula,
    fused as fused_attention,
    tiled as tiled_attention,
)
from jaxref.kernels.cache import KVCache
from jaxref.kernels.fusing import device_has_kernels
from jaxref.kernels.watcher import unwatched
from jaxref.weights.matrix import LowRank, Matrix
from tests.cases import assert_close

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """None divides the sizes that it cuts."""
    small = tuning.Tiles(50, 60, 5, 7, 3, expert_rows=4, expert_heights=2, chunk=12, tokens=12, blocks_for_one_token=1)
    for name in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(tuning, name, dataclasses.replace(small))
    monkeypatch.setattr(likelihood, "TOKENS_AT_ONCE", 4)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape))


def assert_same(fast, plain, *operands):
    def with_gradient(function):
        def total(*operands):
            found = function(*operands)
            return sum(jnp.sin(each).sum() for each in jax.tree.leaves(found)), found

        return jax.jit(jax.grad(total, range(len(operands)), has_aux=True))(*operands)

    jax.tree.map(lambda found, wanted: assert_close(found, wanted, 1e-12), with_gradient(fast), with_gradient(plain))


ATTENTION = {
    "plain": {},
    "window and sinks": {"window": 6, "sinks": np.array([-np.inf, 1, -2, 30])},
    "chunk and softcap": {"chunk": 8, "cap": 2.0},
    "a window for each query, and chosen groups": {"traced": True},
    "values within the keys": {"value_dim": 3},
}


@pytest.mark.parametrize(
    "time", [1, pytest.param(11, marks=pytest.mark.thorough), 17], ids=["one token", "unrolled", "looped"]
)
@pytest.mark.parametrize("feature", ATTENTION.values(), ids=ATTENTION)
def test_attention(feature, time):
    start, capacity = np.array([9, 2]), 30
    positions = jnp.asarray(start[:, None] + np.arange(time), jnp.int32)
    visibility = Visibility(positions, feature.get("window", UNLIMITED), feature.get("chunk"))
    if feature.get("traced"):
        groups = (normal(2, time, 10) > 0) | (jnp.arange(10) == positions[..., None] // 3)
        visibility = Visibility(positions, groups=groups, group_size=3, windows=1 + positions % 7)
    cap, sinks, value_dim = (feature.get(name) for name in ("cap", "sinks", "value_dim"))

    def fast(queries, keys, values):
        past = KVCache(keys, None if value_dim else values)
        fresh = jax.tree.map(lambda rows: jnp.take_along_axis(rows, positions[:, None, :, None], axis=2), past)
        return tiled_attention.attend(Operands(queries, fresh, past, visibility, cap, sinks, value_dim), unwatched)

    def plain(queries, keys, values):
        values, sees = keys[..., :value_dim] if value_dim else values, visibility.sees(jnp.arange(capacity)[None])
        return formula.plain(queries, keys, values, sees, cap, sinks, unwatched)

    assert_same(fast, plain, normal(2, time, 4, 6), normal(2, 2, capacity, 6), normal(2, 2, capacity, 5))


@pytest.mark.parametrize("feature", list(ATTENTION.values())[:3], ids=list(ATTENTION)[:3])
def test_fused_attention(feature):
    """On a CPU the kernel is interpreted."""
    positions = jnp.asarray(np.array([[0], [45]]) + np.arange(100), jnp.int32)
    visibility = Visibility(positions, 9 * feature.get("window", 1000), 5 * feature.get("chunk", 1000))
    queries, keys, values = normal(2, 100, 4, 16), normal(2, 2, 150, 16), normal(2, 2, 150, 16, seed=1)
    cap, sinks = feature.get("cap"), feature.get("sinks")
    fused = functools.partial(fused_attention.attend, cap=cap, sinks=sinks, interpret=not device_has_kernels())
    expected = formula.plain(queries, keys, values, visibility.sees(jnp.arange(150)[None]), cap, sinks, unwatched)
    assert_close(jax.jit(fused)(queries, keys, values, visibility).heads, expected, 1e-13)


def test_the_fused_scan(monkeypatch):
    """Elsewhere than on a GPU it is interpreted."""
    if not device_has_kernels():
        monkeypatch.setattr(fused_scan, "device_has_kernels", lambda: True)
        monkeypatch.setattr(fused_scan, "scan", functools.partial(fused_scan.scan, interpret=True))
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arguments, cuda, default: cuda(*arguments))
    keys, gates = normal(2, 70, 2, 16) / 4, jax.nn.sigmoid(normal(2, 2, 70, 2))
    inputs = delta_rule.DeltaInputs(normal(2, 70, 2, 16, seed=1), keys, normal(2, 70, 2, 64), -gates[0], gates[1])
    memory = normal(2, 2, 16, 64)
    assert fused_scan.handles(memory, 70)
    expected = recurrence.by_token(inputs, memory)[:2]
    jax.tree.map(assert_close, jax.jit(lambda *both: delta_rule.by_chunk(*both))(inputs, memory), expected)


@pytest.mark.parametrize("tokens", [1, 3])
def test_the_product(tokens):
    def fast(x, weight, down, up):
        return product.product(x, Matrix(weight, "F64", 6, LowRank(down, up)))

    operands = normal(tokens, 6), normal(29, 6), normal(2, 6), normal(29, 2)
    assert_same(fast, lambda x, weight, down, up: product.plain(x, weight + up @ down), *operands)


def test_a_float32_product_in_pieces_loses_no_bits():
    x, weight = np.float32(normal(3, 1024)), np.asarray(normal(5, 1024)).astype(jax.numpy.bfloat16)
    expected = np.float64(x) @ np.float64(weight).T
    np.testing.assert_allclose(jax.jit(product.in_pieces)(x, weight), expected, rtol=0, atol=1e-6 * abs(expected).max())
    assert (jax.jit(product.in_pieces)(x, np.eye(1024, dtype=weight.dtype)) == x).all()


@pytest.mark.parametrize("rows", [(2, 9, 6), (2, 9, 2, 6)], ids=["for each token", "for each visit"])
@pytest.mark.parametrize("side_by_side", [False, True])
def test_the_dispatch_to_experts(rows, side_by_side, monkeypatch):
    monkeypatch.setattr(dispatch, "tiles", lambda: dataclasses.replace(tuning.CPU, batches_experts=side_by_side))
    routes = np.random.default_rng(0).choice(5, (2, 9, 2), p=[0.6, 0.2, 0, 0.1, 0.1]).astype(np.int32)
    routes[1, 6:] = -1

    def through(form):
        def expert(x, own):
            return jnp.tanh(product.product(x, own["matrix"]) + own["bias"])

        return lambda x, stack, bias: form(
            expert, x, {"matrix": Matrix(stack, "F64", 6), "bias": bias}, jnp.asarray(routes)
        )

    def by_hand(x, stack, bias):
        x = x if x.ndim == 4 else x[:, :, None]
        return jnp.where(routes[..., None] < 0, 0, jnp.tanh((stack[routes] * x[..., None, :]).sum(-1) + bias[routes]))

    operands = normal(*rows), normal(5, 3, 6), normal(5, 3)
    assert_same(through(dispatch.dispatch), through(dispatch.plain), *operands)
    assert_same(through(dispatch.plain), by_hand, *operands)

    def summed(shares, *operands):
        return through(functools.partial(dispatch.weighted_sum, shares=shares))(*operands)

    assert_same(summed, lambda shares, *rest: (shares[..., None] * by_hand(*rest)).sum(-2), normal(2, 9, 2), *operands)


def as_logits(products, ids=None):
    """With a bias for each token."""
    ids = np.arange(products.shape[-1]) if ids is None else ids
    return formula.softcap((products + jnp.sin(ids.astype(float))) / 0.7, 3.0)


def test_the_likelihood():
    targets = np.random.default_rng(0).integers(0, 600, (2, 5))

    def fast(x, weight):
        def logits_of(rows, first):
            return as_logits(product.product(x, rows), likelihood.ids_of(rows, first))

        return likelihood.by_tile(logits_of, Matrix(weight, "F64", 6), targets)

    assert_same(
        fast, lambda x, weight: likelihood.plain(as_logits(x @ weight.T), targets), normal(2, 5, 6), normal(600, 6)
    )


@pytest.mark.parametrize(("anchor", "weight_of_own"), [(0.0, 1.0), (0.4, 1.0), (2.0, 0.0)])
def test_the_loss_with_its_slopes_is_cross_entropy_plus_the_anchors_divergence(anchor, weight_of_own):
    weight, x, base = normal(29, 6), normal(2, 5, 6), normal(2, 5, 6, seed=1)
    targets = np.random.default_rng(0).integers(0, 29, (2, 5))

    def plain(x):
        own, theirs = (jax.nn.log_softmax(as_logits(each @ weight.T)) for each in (x, base))
        cross_entropy = -jnp.take_along_axis(own, targets[..., None], axis=-1)[..., 0]
        return weight_of_own * cross_entropy + anchor * (jnp.exp(theirs) * (theirs - own)).sum(axis=-1)

    fast = jax.jit(likelihood.with_slopes, static_argnums=(0, 4, 6))
    losses, slopes = fast(
        as_logits, Matrix(weight, "F64", 6), x, targets, anchor, base if anchor else None, weight_of_own
    )
    assert_close(losses, jax.jit(plain)(x), 1e-13)
    assert_close(slopes, jax.jit(jax.grad(lambda x: plain(x).sum()))(x), 1e-13)
