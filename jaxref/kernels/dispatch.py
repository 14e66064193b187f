"""Takes each token to its chosen experts, at a cost that follows the choices and not the number of experts.

A token's choice of one expert is a *visit*. The fast form sorts the visits by expert, and cuts them into tiles of one
expert each.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from jaxref.kernels import fused_experts
from jaxref.kernels.fusing import on_gpu
from jaxref.kernels.tiles import round_up, tiles
from jaxref.weights.matrix import Matrix

EXPERT_WIDENINGS = 2  # times the elements of one matrix that are widened at once

# Takes some rows and one expert's weights, and treats each row alone.
Expert = Callable[[Float[Array, "rows columns"], Any], Float[Array, "rows width"]]
Routes = Int[Array, "batch time chosen"]  # -1 is no visit, and its result is 0
# A row for each token, or for each visit.
Inputs = Float[Array, "batch time *chosen columns"]
Shares = Float[Array, "batch time chosen"]
Results = Float[Array, "batch time chosen width"]
Sums = Float[Array, "batch time width"]


def plain(expert: Expert, x: Inputs, stacks: Any, routes: Routes, unroll: bool = False) -> Results:
    """One visit after another. `stacks` holds matrices and arrays whose first axis counts the experts."""
    rows = x.reshape(-1, x.shape[-1]).repeat(routes.size * x.shape[-1] // x.size, axis=0)

    def visit(_: None, own: tuple[Array, Array]) -> tuple[None, Array]:
        return None, expert(own[0][None], _member(stacks, own[1]))

    _, results = lax.scan(visit, None, (rows, routes.ravel().clip(0)), unroll=unroll)
    return jnp.where(routes[..., None] < 0, 0, results.reshape(*routes.shape, -1))


class Tile(NamedTuple):
    expert: Int[Array, "*tiles"]
    first: Int[Array, "*tiles"]  # in the sorted visits
    visits: Int[Array, "*tiles"]


def dispatch(expert: Expert, x: Inputs, stacks: Any, routes: Routes) -> Results:
    if routes.size == routes.shape[-1]:
        # To enter a loop, all of a layer's experts would be copied out of the stack of layers.
        return plain(expert, x, stacks, routes, unroll=_at_once(stacks))
    weights = jax.tree.leaves(stacks, is_leaf=_is_matrix)
    if not (_at_once(stacks) and fused_experts.handles([*filter(_is_matrix, weights)], x.dtype)):
        return _by_tile(expert, (x, stacks), routes)
    fused, general = (functools.partial(_by_tile, expert, fused=fused) for fused in (True, False))
    return on_gpu(fused, general, (x, stacks), routes)


def _by_tile(expert: Expert, operands: tuple[Inputs, Any], routes: Routes, fused: bool = False) -> Results:
    tiling = _Tiling(expert, *operands, routes, fused)
    order, plan, height = tiling.order, tiling.plan, tiling.heights[-1]
    places = jnp.zeros_like(order).at[order].set(jnp.arange(routes.size, dtype=jnp.int32), unique_indices=True)

    def write(results: Array, tile: Tile, y: Array) -> Array:
        """What a tile writes past its visits, the next one writes over."""
        return lax.dynamic_update_slice_in_dim(results, y, tile.first, axis=0)

    if tiling.at_once:
        results = tiling.in_kernels() if fused else tiling.side_by_side()
        tile = jnp.searchsorted(plan.first, places, side="right", method="compare_all").astype(jnp.int32) - 1
        places = tile * height + places - plan.first[tile]
    else:
        results = tiling.in_turn(write, routes.size + height)
    return jnp.where(routes[..., None] < 0, 0, results[places.reshape(routes.shape)])


class OwnExperts(struct.PyTreeNode):
    """Under `shard_map`, one device's part of a stack, whose experts are dealt out along some axes of the mesh."""

    stack: Any
    axes: tuple[str, ...] = struct.field(pytree_node=False)


def with_all_experts(stack: Any) -> Any:
    return lax.all_gather(stack.stack, stack.axes, tiled=True) if isinstance(stack, OwnExperts) else stack


def for_each_expert(vector: Array, like: Any, count: int) -> Any:
    """A weight that all `count` experts share, as a stack that is dealt among devices as `like` is."""
    if isinstance(like, OwnExperts):
        return like.replace(stack=for_each_expert(vector, None, len(jax.tree.leaves(like.stack)[0])))
    return jnp.broadcast_to(vector, (count, *vector.shape))


def _across_devices(expert: Expert, x: Inputs, parts: dict[str, OwnExperts], routes: Routes, shares: Shares) -> Sums:
    """The experts stay where they are. Each device takes all the tokens, and adds up the visits to its own."""
    stacks, axes = {role: part.stack for role, part in parts.items()}, next(iter(parts.values())).axes
    count = len(jax.tree.leaves(stacks)[0])
    x, routes, shares = lax.all_gather((x, routes, shares), axes, tiled=True)
    routes -= count * lax.axis_index(axes)
    sums = weighted_sum(expert, x, stacks, jnp.where((routes >= 0) & (routes < count), routes, -1), shares)
    return lax.psum_scatter(sums, axes, tiled=True)


def weighted_sum(expert: Expert, x: Inputs, stacks: dict[str, Any], routes: Routes, shares: Shares) -> Sums:
    """Σ share * result over each token's visits. A CPU adds them as they come, since all would overflow its caches."""
    if any(isinstance(stack, OwnExperts) for stack in stacks.values()):
        return _across_devices(expert, x, stacks, routes, shares)
    tokens, chosen = routes.size // routes.shape[-1], routes.shape[-1]
    if tokens == 1 or _at_once(stacks):
        return (shares[..., None] * dispatch(expert, x, stacks, routes)).sum(axis=-2)
    tiling = _Tiling(expert, x, stacks, routes)

    def add(sums: Array, tile: Tile, y: Array) -> Array:
        visit = tiling.visits_of(tile, len(y))
        token = jnp.where(jnp.arange(len(y), dtype=jnp.int32) < tile.visits, visit // chosen, tokens)
        return sums.at[token].add(shares.ravel()[visit, None] * y, mode="drop")

    return tiling.in_turn(add, tokens).reshape(*routes.shape[:-1], -1)


class _Tiling:
    """The visits, sorted by expert and cut into tiles."""

    def __init__(self, expert: Expert, x: Inputs, stacks: Any, routes: Routes, fused: bool = False) -> None:
        self._expert, self._rows, self._stacks = expert, x.reshape(-1, x.shape[-1]), stacks
        self._weights, self.at_once = jax.tree.leaves(stacks, is_leaf=_is_matrix), _at_once(stacks)
        count, tokens = self._weights[0].shape[0], routes.size // routes.shape[-1]
        self.heights = [_one_height(routes.size // count)] if self.at_once else _heights(tokens, routes.size // count)
        if fused:
            self.heights = [fused_experts.height_for(routes.size // count)]
        self.order, self.plan = _plan_tiles(routes.ravel(), count, self.heights[-1])

    def visits_of(self, tile: Tile, height: int) -> Int[Array, " height"]:
        """Filled up with its first."""
        index = jnp.arange(height, dtype=jnp.int32)
        return self.order[tile.first + jnp.where(index < tile.visits, index, 0)]

    def side_by_side(self) -> Float[Array, "rows width"]:
        """An accelerator would wait for the host at each condition, so it computes every tile, many in one product."""
        largest = max(math.prod(weight.shape[1:]) for weight in self._weights)
        rounds = -(-len(self.plan.first) * largest // (EXPERT_WIDENINGS * tiles().weight_elements))
        filled = jax.tree.map(lambda column: jnp.resize(column, (rounds, -(-len(column) // rounds))), self.plan)
        results = lax.map(jax.checkpoint(jax.vmap(functools.partial(self._run, self.heights[0]))), filled)
        return results.reshape(-1, results.shape[-1])

    def in_kernels(self) -> Float[Array, "rows width"]:
        """The expert takes all the tiles at once, and each product is one kernel, which skips the empty ones."""
        experts = jnp.where(self.plan.visits > 0, self.plan.expert, -1)
        weights = jax.tree.map(
            lambda each: fused_experts.ByTile.of(each, experts) if _is_matrix(each) else each[self.plan.expert, None],
            self._stacks,
            is_leaf=_is_matrix,
        )
        results = self._expert(jax.vmap(functools.partial(self._rows_of, self.heights[0]))(self.plan), weights)
        return results.reshape(-1, results.shape[-1])

    def in_turn(self, merge: Callable[[Array, Tile, Array], Array], rows: int) -> Float[Array, "rows width"]:
        """Merges each tile's results into so many rows of zeros. A tile runs at the least height that holds it."""
        branches = [functools.partial(self._run, height) for height in self.heights]
        y = jax.eval_shape(branches[0], jax.tree.map(lambda column: column[0], self.plan))

        @jax.checkpoint
        def step(merged: Array, tile: Tile) -> tuple[Array, None]:
            branch = (tile.visits > jnp.array([0, *self.heights[:-1]], jnp.int32)).sum()
            results = lax.switch(branch, [lambda _: jnp.zeros(y.shape, y.dtype), *branches], tile)
            return merge(merged, tile, results), None

        return lax.scan(step, jnp.zeros((rows, y.shape[1]), y.dtype), self.plan)[0]

    def _rows_of(self, height: int, tile: Tile) -> Array:
        return self._rows[self.visits_of(tile, height) // (len(self.order) // len(self._rows))]

    def _run(self, height: int, tile: Tile) -> Array:
        rows, weights = self._rows_of(height, tile), _member(self._stacks, tile.expert)
        # A gather that also widens is slower on a GPU than the two in turn.
        y = self._expert(rows, lax.optimization_barrier(weights) if self.at_once else weights)
        return jnp.pad(y, [(0, self.heights[-1] - height), (0, 0)])


def _at_once(stacks: Any) -> bool:
    matrices = filter(_is_matrix, jax.tree.leaves(stacks, is_leaf=_is_matrix))
    return tiles().batches_experts and all(matrix.in_memory for matrix in matrices)


@dataclass(frozen=True)
class Routed:
    """A stack of matrices as one: each visit meets its own expert's. `factor` multiplies a token's row for a visit."""

    stack: Matrix
    routes: Routes
    factor: Float[Array, "batch time chosen"] | None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stack, name)

    def through(self, product: Expert, x: Inputs) -> Results:
        y = dispatch(lambda rows, own: own.through(product, rows), x, self.stack, self.routes)
        return y * self.factor[..., None] if self.factor is not None and x.ndim == self.routes.ndim else y


def _one_height(mean_load: int) -> int:
    """Taller tiles waste more rows, and shorter ones widen each expert more often."""
    return min(round_up(max(mean_load // 4, min(mean_load, 64), 1), 16), tiles().expert_rows)


def _heights(tokens: int, mean_load: int) -> list[int]:
    """The heights that a tile can be computed at. The largest holds twice an average expert's visits."""
    largest = min(round_up(max(2 * mean_load, 1), 16), tiles().expert_rows, tokens)
    steps = min(tiles().expert_heights, largest // 32) if largest >= 128 else 1
    return [-(-largest * step // steps) for step in range(1, steps + 1)]


def _plan_tiles(experts: Int[Array, " visits"], count: int, height: int) -> tuple[Array, Tile]:
    """The visits in order of expert, and enough tiles for any routing. Unneeded tiles have no visits, and come last."""
    experts = jnp.where(experts < 0, count, experts)
    loads = jnp.bincount(experts, length=count).astype(jnp.int32)
    tile_counts = -(-loads // height)
    tile_ends = tile_counts.cumsum(dtype=jnp.int32)
    index = jnp.arange(min(len(experts), len(experts) // height + count), dtype=jnp.int32)
    owner = jnp.minimum((index[:, None] >= tile_ends).sum(axis=1, dtype=jnp.int32), count - 1)
    done = (index - (tile_ends - tile_counts)[owner]) * height
    first = (loads.cumsum(dtype=jnp.int32) - loads)[owner] + done
    plan = Tile(owner, jnp.minimum(first, len(experts)), jnp.clip(loads[owner] - done, 0, height))
    return jnp.argsort(experts, stable=True).astype(jnp.int32), plan


def _is_matrix(weight: Any) -> bool:
    return isinstance(weight, Matrix)


def _member(stacks: Any, index: Array) -> Any:
    return jax.tree.map(
        lambda each: each.member(index) if _is_matrix(each) else each[index], stacks, is_leaf=_is_matrix
    )
