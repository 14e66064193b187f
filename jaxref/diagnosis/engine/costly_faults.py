"""The faults that cost too much to be in every program: narrow types, and the wrong keys, shards, rows and experts."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxref.diagnosis.engine.noise import error_at
from jaxref.hooks import grids
from jaxref.hooks.scope import Hook, Scope
from jaxref.hooks.sites import Holds, Site
from jaxref.kernels.attention import UNLIMITED, Operands
from jaxref.kernels.attention.formula import as_written
from jaxref.kernels.attention.late_cache import through_cache
from jaxref.kernels.cache import KVCache
from jaxref.kernels.precision import einsum
from jaxref.layers.declaration import Weight
from jaxref.layers.linear import linear
from jaxref.weights.matrix import Matrix

DONOR_STRIDE = 7919  # a prime, so that neighbouring rows get unrelated donors
MOST_SHARDS = 8  # among which keys are divided


class Narrowing(struct.PyTreeNode):
    """Types with too few digits, or too small a range. A count of significant bits that is 0 keeps all."""

    site_bits: np.ndarray
    vector_bits: np.ndarray  # for each gain, bias and sink
    position_bits: int
    limits: np.ndarray  # for each site: the element, and the length, past which a row's mean square is infinite
    truncates: bool = False  # whether the sites' values are cut short, and not rounded to the nearest

    @classmethod
    def none(cls, sites: int, vectors: int) -> "Narrowing":
        return cls(np.zeros(sites, int), np.zeros(vectors, int), 0, np.full((sites, 2), np.inf))

    def value(self, number: int, site: Site, value: Array, context: dict[str, Any]) -> Array:
        if site.holds is Holds.VARIANCE and (inputs := context.get("inputs")) is not None:
            sizes = jnp.stack([jnp.abs(inputs).max(axis=-1), jnp.sqrt(value * inputs.shape[-1])], axis=-1)
            return jnp.where((sizes > self.limits[number]).any(axis=-1), jnp.inf, value)
        return value if error_at(site) is None else _rounded(value, self.site_bits[number], self.truncates)

    def vector(self, number: int, weight: Weight, values: Array) -> Array:
        """A gain is rounded with its offset, as it is by an engine that adds the two when it loads them."""
        bits, offset = self.vector_bits[number], weight.offset or 0.0
        return jnp.where(bits > 0, _rounded(values + offset, bits) - offset, values)

    def positions(self, positions: Array) -> Array:
        return _rounded(positions, self.position_bits)


def _rounded(value: Array, bits: Any, truncates: Any = False) -> Array:
    steps, spacing = replace(grids.bfloat16, significant_bits=bits).in_steps(value)
    return jnp.where(bits > 0, jnp.where(truncates, jnp.trunc(steps), jnp.round(steps)) * spacing, value)


def variance_by_shard(whole: Array, inputs: Array, shards: Array, factor: Array) -> Array:
    """For each channel, the mean square of its own shard, with whatever another fault has added to the `whole` one."""
    size, squares = inputs.shape[-1] // shards.astype(int), inputs * inputs
    shard = jnp.arange(inputs.shape[-1]) // size
    sums = jax.ops.segment_sum(jnp.moveaxis(squares, -1, 0), shard, len(shard))
    return factor * jnp.moveaxis(sums[shard], 0, -1) / size + (whole - squares.mean(axis=-1))[..., None]


def relaid(site: Site, value: Array, at: Scope, orders: dict[tuple[str, ...], Any]) -> Array:
    """What a matrix gives if it is fused with others that read the same, and the rows of them all are in an order."""
    for names, order in orders.items():
        if site.name in names:
            operand, unhooked = at.passed[site.name.replace(".product", ".operand")], replace(at, hooks=())
            roles = (name.removeprefix(at.prefix).removesuffix(".product") for name in names)
            products = [linear(operand, role, unhooked) for role in roles]
            first = sum(each.shape[-1] for each in products[: names.index(site.name)])
            return jnp.concatenate(products, axis=-1)[..., order[first : first + value.shape[-1]]]
    return value


class Edge(struct.PyTreeNode):
    """A key's position for each query: `shift`, plus multiples of the query's own and of the start of its tile."""

    shift: int = 0
    own: int = 0
    tile_starts: int = 0
    tile: int = 1
    origin: int = 0  # where one of the tiles starts

    def of(self, queries: Array) -> Array:
        return self.shift + self.own * queries + self.tile_starts * (queries - (queries - self.origin) % self.tile)


class Merging(Hook):
    """Attention over shards of the keys, whose results are weighed by their softmaxes' totals to some `power`."""

    power: float = 1.0
    shards: int = 1
    page: int = 1  # keys that go to one shard before the next has its turn. With 0, a query's keys are cut evenly
    last: int = UNLIMITED  # the first key of a stretch that the last shard has alone
    sees: Any = True

    def wants(self, site: Site) -> bool:
        return site.holds is Holds.SCORES and site.key_axis is not None

    def __call__(self, site: Site, value: Array, at: Scope, **context: Any) -> Array:
        queries, keys = at.span.slots[..., None], at.span.slots[:, None]
        page = jnp.where(self.page > 0, self.page, queries // self.shards + 1)
        shard = jnp.where(keys < self.last, keys // page % self.shards, self.shards)
        members = (shard[..., None] == jnp.arange(MOST_SHARDS + 1)).astype(value.dtype)
        seen = jnp.where(self.sees[:, None], value, -jnp.inf)
        totals = einsum("bhtk,btks->bhts", jax.nn.softmax(seen), members).clip(jnp.finfo(value.dtype).tiny)
        return value + (self.power - 1) * einsum("bhts,btks->bhtk", jnp.log(totals), members)


class Misreading(struct.PyTreeNode):
    """Queries from `start` on read the keys from `first` to before `end` wrongly."""

    start: int
    first: Edge
    end: Edge = Edge(UNLIMITED)
    missed: bool = False
    seen: bool = False
    key_head: int = -1  # -1 is all
    # What is in those rows, which only edges that stay in place can have: so much of its own, and of a donor's.
    keys: tuple[float, float] = (1.0, 0.0)
    values: tuple[float, float] = (1.0, 0.0)
    seed: int = 0  # of the choice of donors, which are other rows of the same sequence
    merging: Merging | None = None

    def attended(self, heads: Array, at: Scope, given: Operands) -> Array:
        queries, keys = at.span.slots[..., None], at.span.slots[:, None]
        within = (keys >= self.first.of(queries)) & (keys < self.end.of(queries)) & at.span.valid[:, None]

        def mask(sees: Array) -> Array:
            edited = jnp.where(within, (sees | self.seen) & jnp.logical_not(self.missed), sees)
            return jnp.where(edited.any(axis=-1, keepdims=True), edited, sees)

        merging = (self.merging.replace(sees=given.visibility.sees(at.span.slots)),) if self.merging else ()
        inside = replace(at.by_tile, hooks=at.by_tile.hooks + merging)
        rows, form = given.rows, functools.partial(as_written, edit_mask=mask)
        wrong = through_cache(form, given.replace(rows=self._rows(rows, within[0, 0], at)), inside)
        key_heads = jnp.arange(heads.shape[2]) // (heads.shape[2] // rows.keys.shape[1])
        reads = (queries >= self.start) & ((self.key_head < 0) | (key_heads == self.key_head))
        return jnp.where(reads[..., None], wrong, heads)

    def _rows(self, rows: KVCache, within: Array, at: Scope) -> KVCache:
        # The first row is no donor: in a trained model it draws most of the attention.
        donors = 1 + (at.span.slots[0] * DONOR_STRIDE + self.seed) % jnp.maximum(at.span.lengths[0] - 1, 1)

        def mixed(own: Array, donated: Array, shares: tuple[float, float]) -> Array:
            return jnp.where(within[:, None], shares[0] * own + shares[1] * donated, own)

        values = None if rows.values is None else mixed(rows.values, rows.values[:, :, donors], self.values)
        return rows.replace(keys=mixed(rows.keys, _moved_keys(rows, donors, at), self.keys), values=values)


def _moved_keys(rows: KVCache, donors: Array, at: Scope) -> Array:
    """Each donor's key, turned as if it had been written where it now lies."""
    keys = rows.keys[:, :, donors]
    for name, angle in at.passed.items():
        if (site := at.sites[name]).holds is Holds.ANGLE:
            rope = replace(site.rope, gain=1.0)
            latent = keys.shape[-1] - rope.dims if rows.values is None else 0
            turned = rope.rotate(keys[..., latent:].swapaxes(1, 2), angle - angle[:, donors]).swapaxes(1, 2)
            return keys.at[..., latent:].set(turned)
    return keys


class _Renumbered(Matrix):
    """A stack in another order, without a copy of it. `data` holds the order."""

    stack: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape

    @property
    def in_memory(self) -> bool:  # type: ignore[override]
        return self.stack.in_memory

    def member(self, index: Array) -> Matrix:
        return self.stack.member(self.data[index])


def renumbered(stack: Any, order: Any) -> Any:
    if not isinstance(stack, Matrix):
        return stack[order]
    shared = {name: array[order] for name, array in stack.shared.items()}
    return _Renumbered(order, stack.kind, stack.columns, stack=stack, shared=shared, asks=stack.asks)
