"""The compressor and the softmax over compressed keys, against their formulas."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxref.hooks.scope import Scope
from jaxref.kernels import tiles
from jaxref.kernels.attention import Operands, Visibility, formula, tiled as tiled_attention
from jaxref.kernels.cache import KVCache
from jaxref.kernels.span import Span
from jaxref.kernels.watcher import unwatched
from jaxref.layers.compressor import Compressor
from jaxref.spec import Norm, Rope
from jaxref.weights.matrix import Matrix
from tests.cases import assert_close

pytestmark = pytest.mark.usefixtures("x64")


def test_overlapping_groups_are_pooled_alike_wherever_a_call_ends():
    random, compressor, rope = (
        np.random.default_rng(0),
        Compressor(3, 4, True),
        Rope(2, 10.0, "neighbours", trailing=True),
    )
    x, offsets = random.normal(size=(11, 5)), random.normal(size=(3, 8))
    matrices = {role: random.normal(size=(8, 5)) for role in ("proposal", "gate")}
    weights = {role: Matrix(values, "F64", 5) for role, values in matrices.items()} | {"offsets": jnp.asarray(offsets)}
    proposals, gates = x @ matrices["proposal"].T, np.exp(x @ matrices["gate"].T + offsets[np.arange(11) % 3])
    expected = np.zeros((11, 4))
    for first in (0, 3, 6):
        members = np.s_[max(first - 3, 0) : first, :4], np.s_[first : first + 3, 4:]
        key = sum((gates * proposals)[each].sum(0) for each in members) / sum(gates[each].sum(0) for each in members)
        key /= np.sqrt(np.mean(key**2) + 1e-6)
        turned = complex(*key[2:]) * np.exp(1j * first)
        expected[first + 2] = *key[:2], turned.real, turned.imag

    @jax.jit
    def call(x, tail, span):
        return compressor.apply(x, tail, rope, Norm(1e-6), Scope(weights, span))

    tail = compressor.init_tail(lambda *shape: np.zeros((1, *shape)))
    for start, length in ((0, 4), (4, 1), (5, 0), (5, 5), (10, 1)):
        padded = np.resize(x[start:], (1, 5, 5))
        keys, tail = call(padded, tail, Span.of([np.zeros(length)], 5, start))
        assert_close(keys[0, :length, 0], expected[start : start + length])


@pytest.mark.parametrize("chunk", [32, 8], ids=["unrolled", "looped"])
def test_tiles_of_compressed_keys_share_the_softmax_with_the_window(monkeypatch, chunk):
    monkeypatch.setattr(
        tiled_attention, "tiles", lambda: dataclasses.replace(tiles.CPU, queries=9, keys=4, chunk=chunk)
    )
    random, positions = np.random.default_rng(0), np.arange(18, dtype=np.int32)[None]
    queries, keys, compressed, sinks = (
        random.normal(size=each) for each in ((1, 18, 2, 3), (1, 1, 18, 3), (1, 1, 9, 3), 2)
    )
    last, chosen = (positions + 1) // 2 - 1, random.random((1, 18, 9)) < 0.6
    ages = positions[..., None] - np.arange(18)
    sees = np.dstack([(ages >= 0) & (ages < 3), chosen & (np.arange(9) <= last[..., None])])

    @jax.jit
    def both(queries):
        visibility = Visibility(
            jnp.asarray(positions), 3, compressed=Visibility(jnp.asarray(last), groups=jnp.asarray(chosen))
        )
        tiled = tiled_attention.attend(
            Operands(queries, KVCache(keys), None, visibility, None, sinks, 3, compressed), unwatched
        )
        every = jnp.concatenate([keys, compressed], axis=2)
        return tiled, formula.plain(queries, every, every, sees, None, sinks, unwatched)

    assert_close(*both(queries))
