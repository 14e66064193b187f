"""Takes each token to its chosen experts, at a cost that follows the choices and not the number of experts.

A token's choice of one expert is a *visit*. The fast form sorts the visits by expert, and cuts them into tiles of one
expert each.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxref.kernels.tiles import round_up, tiles
from jaxref.weights.matrix import Matrix

EXPERT_WIDENINGS = 2  # times the elements of one matrix that are widened at once

# Takes some rows and one expert's weights, and treats each row alone.
Expert = Callable[[Float[Array, "rows columns"], Any], Float[Array, "rows width"]]
Routes = Int[Array, "batch time chosen"]  # -1 is no visit, and its result is 0
# A row for each token, or for each visit.
Inputs = Float[Array, "batch time *chosen columns"]
Results = Float[Array, "batch time chosen width"]


def plain(expert: Expert, x: Inputs, stacks: Any, routes: Routes) -> Results:
    """One visit after another. `stacks` holds matrices and arrays whose first axis counts the experts."""
    rows = x.reshape(-1, x.shape[-1]).repeat(routes.size * x.shape[-1] // x.size, axis=0)
    results = lax.map(lambda visit: expert(visit[0][None], _member(stacks, visit[1])), (rows, routes.ravel().clip(0)))
    return jnp.where(routes[..., None] < 0, 0, results.reshape(*routes.shape, -1))


class Tile(NamedTuple):
    expert: Int[Array, "*tiles"]
    first: Int[Array, "*tiles"]  # in the sorted visits
    visits: Int[Array, "*tiles"]


def dispatch(expert: Expert, x: Inputs, stacks: Any, routes: Routes) -> Results:
    rows, visits, tokens = x.reshape(-1, x.shape[-1]), routes.size, routes.size // routes.shape[-1]
    if tokens == 1:
        return plain(expert, x, stacks, routes)
    weights = jax.tree.leaves(stacks, is_leaf=_is_matrix)
    count, at_once = (
        weights[0].shape[0],
        tiles().batches_experts and all(each.in_memory for each in filter(_is_matrix, weights)),
    )
    heights = [_one_height(visits // count)] if at_once else _heights(tokens, visits // count)
    order, plan = _plan_tiles(routes.ravel(), count, heights[-1])
    places = jnp.zeros_like(order).at[order].set(jnp.arange(visits, dtype=jnp.int32), unique_indices=True)

    def run_tile(height: int, tile: Tile) -> Array:
        index = jnp.arange(height, dtype=jnp.int32)
        visit = order[tile.first + jnp.where(index < tile.visits, index, 0)]
        weights = _member(stacks, tile.expert)
        # A gather that also widens is slower on a GPU than the two in turn.
        y = expert(rows[visit // (visits // len(rows))], lax.optimization_barrier(weights) if at_once else weights)
        return jnp.pad(y, [(0, heights[-1] - height), (0, 0)])

    branches = [functools.partial(run_tile, height) for height in heights]
    if at_once:
        # An accelerator would wait for the host at each condition, so it computes every tile, many in one product.
        largest = max(math.prod(weight.shape[1:]) for weight in weights)
        rounds = -(-len(plan.first) * largest // (EXPERT_WIDENINGS * tiles().weight_elements))
        filled = jax.tree.map(lambda column: jnp.resize(column, (rounds, -(-len(column) // rounds))), plan)
        results = lax.map(jax.checkpoint(jax.vmap(branches[0])), filled)
        tile = jnp.searchsorted(plan.first, places, side="right", method="compare_all").astype(jnp.int32) - 1
        places = tile * heights[0] + places - plan.first[tile]
        results = results.reshape(-1, results.shape[-1])
    else:
        results = _in_turn(branches, heights, plan, visits)
    return jnp.where(routes[..., None] < 0, 0, results[places.reshape(routes.shape)])


def _in_turn(branches: Sequence[Callable[[Tile], Array]], heights: list[int], plan: Tile, visits: int) -> Array:
    """The results in the order of the sorted visits. Each tile is computed at the least height that holds it."""
    tile = jax.eval_shape(branches[0], jax.tree.map(lambda column: column[0], plan))

    @jax.checkpoint
    def results_of(own: Tile) -> Array:
        branch = (own.visits > jnp.array([0, *heights[:-1]], jnp.int32)).sum()
        return lax.switch(branch, [lambda _: jnp.zeros(tile.shape, tile.dtype), *branches], own)

    def add_tile(results: Array, own: Tile) -> tuple[Array, None]:
        """What a tile writes past its visits, the next one writes over."""
        return lax.dynamic_update_slice_in_dim(results, results_of(own), own.first, axis=0), None

    return lax.scan(add_tile, jnp.zeros((visits + heights[-1], tile.shape[1]), tile.dtype), plan)[0]


@dataclass(frozen=True)
class Routed:
    """A stack of matrices as one: each visit meets its own expert's. `factor` multiplies a token's row for a visit."""

    stack: Matrix
    routes: Routes
    factor: Float[Array, "batch time chosen"] | None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stack, name)

    def through(self, product: Expert, x: Inputs) -> Results:
        y = dispatch(product, x, self.stack, self.routes)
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
