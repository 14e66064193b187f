"""Runs each token through its chosen experts, at a cost that follows the choices and not the number of experts.

A token's choice of one expert is a *visit*. Visits are sorted by expert and cut into tiles of one expert each.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxref.hooks.arithmetic import Operand, Record
from jaxref.hooks.calls import EXPERT_HIDDEN
from jaxref.kernels.tiles import round_up, tiles
from jaxref.layers.feed_forward import feed_forward, with_prefix
from jaxref.layers.linear import linear
from jaxref.layers.routing import Routes
from jaxref.spec import Experts
from jaxref.weights.matrix import Matrix, Weights

ROUTED = "expert_"  # the prefix of the roles that are stacked by expert


class Tile(NamedTuple):
    member: Int[Array, "*tiles"]  # the expert's place in the stack of weights
    first: Int[Array, "*tiles"]  # in the sorted visits
    visits: Int[Array, "*tiles"]


def routed_experts(
    spec: Experts, weights: Weights, x: Operand, routes: Routes, held: Int[Array, " members"] | None = None
) -> Float[Array, "batch time width"]:
    """Σ weight * expert(x) over each token's routes.

    If the stacks in `weights` hold only the experts `held`, the sum is over those.
    """
    stacks, engine = with_prefix(weights, ROUTED), x.engine
    members, width = stacks["gate"].data.shape[0], x.exact.shape[-1]
    tokens, visits = routes.experts.size // spec.chosen, routes.experts.size
    held = jnp.arange(members, dtype=jnp.int32) if held is None else held
    for role in ("gate", "up"):
        x.read_by(stacks[role].kind)

    sizes = _tile_sizes(tokens, visits // spec.count)
    order, plan = _plan_tiles(routes.experts.ravel(), held, sizes[-1])

    def run_tile(size: int, total: Array, tile: Tile) -> tuple[Array, tuple[Array, Record]]:
        rows = jnp.arange(size, dtype=jnp.int32)
        real = rows < tile.visits
        visit = order[jnp.where(real, tile.first + rows, tile.first)]
        token, share = visit // spec.chosen, routes.weights.ravel()[visit]
        tile_engine = engine.for_expert(engine.positions.ravel()[token])
        expert = {role: _member(stack, tile.member) for role, stack in stacks.items()}
        inputs = x.rows(token, tile_engine, share if spec.weigh_input else None)
        y = feed_forward(spec.expert, expert, inputs, EXPERT_HIDDEN, held[tile.member])
        total = total.at[jnp.where(real, token, tokens)].add(y if spec.weigh_input else y * share[:, None], mode="drop")
        visited = jnp.pad(jnp.where(real, visit, visits), (0, sizes[-1] - size), constant_values=visits)
        return total, (visited, jax.tree.map(functools.partial(_pad_rows, sizes[-1]), tile_engine.record))

    def skip_tile(total: Array, tile: Tile) -> tuple[Array, tuple[Array, Record]]:
        notes = jax.eval_shape(functools.partial(run_tile, sizes[0]), total, tile)[1]
        return total, jax.tree.map(lambda note: jnp.full(note.shape, visits, note.dtype), notes)

    @jax.checkpoint
    def visit_tile(total: Array, tile: Tile) -> tuple[Array, tuple[Array, Record]]:
        if tokens == 1:
            return run_tile(1, total, tile)
        branch = (tile.visits > jnp.array([0, *sizes[:-1]], jnp.int32)).sum()
        return lax.switch(branch, [skip_tile, *(functools.partial(run_tile, size) for size in sizes)], total, tile)

    total, (visited, record) = lax.scan(visit_tile, jnp.zeros((tokens, width), x.exact.dtype), plan)
    for key, margins in record.items():
        by_visit = jnp.full((visits, *margins.margin.shape[2:]), jnp.inf).at[visited].set(margins.margin, mode="drop")
        engine.note(key, margins.replace(margin=by_visit.reshape(*routes.experts.shape, *by_visit.shape[1:])))
    return total.reshape(x.exact.shape)


def shared_expert(spec: Experts, weights: Weights, x: Operand) -> Float[Array, "batch time width"]:
    """The expert that every token visits."""
    assert spec.shared
    y = feed_forward(spec.shared, with_prefix(weights, "shared_"), x, "shared_hidden")
    return y * jax.nn.sigmoid(linear(x, weights["shared_weight"])) if spec.shared_gate else y


def _tile_sizes(tokens: int, mean_load: int) -> list[int]:
    """The heights that a tile can be computed at. The largest holds twice an average expert's visits."""
    if tokens == 1:
        return [1]
    largest = min(round_up(max(2 * mean_load, 1), 16), tiles().expert_rows, tokens)
    steps = min(tiles().expert_heights, largest // 32) if largest >= 128 else 1
    return [-(-largest * step // steps) for step in range(1, steps + 1)]


def _plan_tiles(experts: Int[Array, " visits"], held: Int[Array, " members"], size: int) -> tuple[Array, Tile]:
    """The visits in order of expert, and enough tiles for any routing. Unneeded tiles have no visits."""
    matches = experts[:, None] == held
    member = jnp.where((experts >= 0) & matches.any(axis=1), matches.argmax(axis=1), len(held))
    loads = jnp.bincount(member, length=len(held)).astype(jnp.int32)
    tile_counts = -(-loads // size)
    tile_ends = tile_counts.cumsum(dtype=jnp.int32)
    index = jnp.arange(min(len(experts), len(experts) // size + len(held)), dtype=jnp.int32)
    owner = jnp.minimum((index[:, None] >= tile_ends).sum(axis=1, dtype=jnp.int32), len(held) - 1)
    done = (index - (tile_ends - tile_counts)[owner]) * size
    first = (loads.cumsum(dtype=jnp.int32) - loads)[owner] + done
    plan = Tile(owner, jnp.minimum(first, len(experts) - 1), jnp.clip(loads[owner] - done, 0, size))
    return jnp.argsort(member, stable=True).astype(jnp.int32), plan


def _member(stack: Matrix | Array, index: Array) -> Matrix | Array:
    return stack.member(index) if isinstance(stack, Matrix) else stack[index]


def _pad_rows(size: int, rows: Array) -> Array:
    return jnp.pad(rows, [(0, size - len(rows))] + [(0, 0)] * (rows.ndim - 1))
