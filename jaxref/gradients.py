"""Float64 gradients of a model's loss, by `jax.vjp` over the same blocks as the forward pass."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from flax import struct
from jax import Array

from jaxref.errors import InputError, UnsupportedError
from jaxref.hooks.arithmetic import Controls
from jaxref.layers import block, head
from jaxref.layers.rope import for_context
from jaxref.model import Key, Model, Patterns, matching_names, select, widened, with_values
from jaxref.precision import in_x64
from jaxref.pure import loss_inputs
from jaxref.running.budget import default_budget, parse_bytes
from jaxref.running.compiling import compiled_with
from jaxref.running.executor import Resident, run_block
from jaxref.running.pullback import Pullback
from jaxref.spec import Attention, Block, Head, LatentAttention
from jaxref.state import Span
from jaxref.tokens import as_sequence
from jaxref.weights.matrix import Matrix, Weights

FLOAT64 = np.dtype(np.float64)
COPYING_THREADS = 4


class AttnGrads(struct.PyTreeNode):
    """One attention layer's gradients, each in its weight's shape. They add, as pytrees or with `+`."""

    wqkv: np.ndarray  # the q, k and v projections, stacked by rows in that order
    wo: np.ndarray
    gproj: np.ndarray | None  # the output gate's projection
    iln: np.ndarray  # the gain of the norm before the mixer
    pln: np.ndarray  # and before the feed-forward

    def __add__(self, other: "AttnGrads") -> "AttnGrads":
        return jax.tree.map(np.add, self, other)


def grads(
    model: Model, tokens: Any, only: Patterns = "*", *, mask: Any = None, budget: int | str | None = None
) -> dict[str, np.ndarray]:
    """The gradient of `jaxref.loss` over one sequence, under the checkpoint's tensor names and in its layouts.

    `only` selects tensors by shell-style patterns. A quantised tensor's gradient is that of its decoded values. Blocks
    whose saved activations would pass `budget` bytes are computed again in the backward pass.

    >>> jaxref.grads(model, tokens, "*.down_proj.weight")["model.layers.0.mlp.down_proj.weight"].shape
    (576, 1536)
    """
    return loss_and_grads(model, tokens, only, mask=mask, budget=budget)[1]


def loss_and_grads(
    model: Model,
    tokens: Any,
    only: Patterns = "*",
    *,
    mask: Any = None,
    budget: int | str | None = None,
    on_block: Callable[[], None] = lambda: None,
) -> tuple[float, dict[str, np.ndarray]]:
    _require_model(model)
    only = [only] if isinstance(only, str) else list(only)
    names = matching_names(model.layout, only)
    tensors: dict[str, np.ndarray] = {}

    def collect(key: Key, gradient: np.ndarray) -> None:
        model.layout.of(key[0])[key[1]].write(gradient, tensors)

    loss = _backpropagate(model, tokens, mask, select(model.layout, only), budget, collect, on_block)
    return loss, {
        name: np.ascontiguousarray(tensors[name]) for _, _, at in model.layout for name in at.names if name in names
    }


def attn_grads(model: Model, tokens: Any, *, mask: Any = None, budget: int | str | None = None) -> dict[int, AttnGrads]:
    """For each attention layer, the gradients of its projections and of the norms around it."""
    _require_model(model)
    if any(isinstance(each.mixer, LatentAttention) for each in model.spec.blocks):
        raise UnsupportedError("latent attention has no q, k and v matrices to stack: use jaxref.grads")
    layers = [layer for layer, each in enumerate(model.spec.blocks) if isinstance(each.mixer, Attention)]
    roles = ("query", "key", "value", "output", "output_gate", "mixer_norm", "ffn_norm")
    keys: list[Key] = [(layer, role) for layer in layers for role in roles if role in model.blocks[layer]]
    found: dict[Key, np.ndarray] = {}
    _backpropagate(model, tokens, mask, keys, budget, found.__setitem__)
    return {
        layer: AttnGrads(
            np.concatenate([found.pop((layer, role)) for role in ("query", "key", "value")]),
            found[layer, "output"],
            found.get((layer, "output_gate")),
            found[layer, "mixer_norm"],
            found[layer, "ffn_norm"],
        )
        for layer in layers
    }


def _require_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise InputError(f"gradients need a Model, as from jaxref.load; got a {type(model).__name__}")


@in_x64
def _backpropagate(
    model: Model,
    tokens: Any,
    mask: Any,
    keys: list[Key],
    budget: int | str | None,
    collect: Callable[[Key, np.ndarray], None],
    on_block: Callable[[], None] = lambda: None,
) -> float:
    """Hands each wanted gradient to `collect`, and returns the loss. Nothing below the lowest is differentiated."""
    spec = model.spec
    tokens = as_sequence(tokens, spec.vocab)
    span, targets, shares = loss_inputs(spec, tokens, mask, None, FLOAT64)
    blocks = [for_context(each, len(tokens)) for each in spec.blocks]
    wanted = {layer: tuple(role for at, role in keys if at == layer) for layer in (None, *range(spec.layers))}
    lowest = (
        0
        if "embedding" in wanted[None]
        else min((layer for layer, _ in keys if layer is not None), default=spec.layers)
    )
    room = default_budget() // 4 if budget is None else parse_bytes(budget)

    stream = Resident(model).embed(span, FLOAT64)
    tape: list[Pullback | Array] = []  # for each block, its saved activations, or only its input
    for layer, weights in enumerate(model.blocks):
        if layer >= lowest:  # by the same program whatever the budget, so that it changes no bit
            before, (stream, pullback) = stream, _linearise_block(blocks[layer], wanted[layer], weights, stream, span)
            room -= sum(saved.nbytes for saved in jax.tree.leaves(pullback))
            tape.append(pullback if room >= 0 else before)
        else:
            stream = run_block(blocks[layer], weights, None, stream, span, Controls()).stream
        on_block()

    outer_roles = tuple(role for role in wanted[None] if role != "embedding" or spec.head.tied)
    loss, (outer, cotangent) = _head_gradient(spec.head, outer_roles, model.outer, stream, targets, shares)
    with ThreadPoolExecutor(COPYING_THREADS) as pool:
        copies: deque[tuple[Key, Future[np.ndarray]]] = deque()

        def bring_home(layer: int | None, gradients: dict[str, Array], *, pending: int) -> None:
            """Copies to the host while the next blocks are computed."""
            copies.extend(((layer, role), pool.submit(np.array, gradients.pop(role))) for role in list(gradients))
            while len(copies) > pending:
                key, copy = copies.popleft()
                collect(key, copy.result())

        for layer in reversed(range(lowest, spec.layers)):
            if not isinstance(entry := tape.pop(), Pullback):
                entry = _linearise_block(blocks[layer], wanted[layer], model.blocks[layer], entry, span)[1]
            gradients, cotangent = _pull_back(wanted[layer], entry, model.blocks[layer], cotangent)
            bring_home(layer, gradients, pending=2 * len(gradients))
            on_block()
        if "embedding" in wanted[None]:
            arguments = model.outer["embedding"], span.tokens, cotangent, outer.pop("embedding", 0.0)
            outer["embedding"] = _embedding_gradient(spec.embedding_scale, spec.streams, *arguments)
        bring_home(None, outer, pending=0)
    return float(loss)


def _widen(weights: Weights, roles: tuple[str, ...]) -> dict[str, Array]:
    return {role: widened(weights[role], FLOAT64) for role in roles}


def _substituted(weights: Weights, wide: dict[str, Array]) -> Weights:
    return weights | {role: with_values(weights[role], values) for role, values in wide.items()}


@compiled_with("spec", "roles")
def _linearise_block(
    spec: Block, roles: tuple[str, ...], weights: Weights, stream: Array, span: Span
) -> tuple[Array, Pullback]:
    def run(wide: dict[str, Array], stream: Array) -> Array:
        return block.block(spec, _substituted(weights, wide), None, stream, span, Controls()).stream

    wide = _widen(weights, roles)
    stream, function = jax.vjp(run, wide, stream)
    return stream, Pullback.of(function, (weights, wide))


@compiled_with("roles")
def _pull_back(
    roles: tuple[str, ...], pullback: Pullback, weights: Weights, cotangent: Array
) -> tuple[dict[str, Array], Array]:
    return pullback((weights, _widen(weights, roles)), cotangent)


@compiled_with("spec", "roles")
def _head_gradient(
    spec: Head, roles: tuple[str, ...], weights: Weights, stream: Array, targets: Array, shares: Array
) -> tuple[Array, tuple[dict[str, Array], Array]]:
    def loss(wide: dict[str, Array], stream: Array) -> Array:
        outer = _substituted(weights, wide)
        matrix, start = outer["embedding" if spec.tied else "head"], np.zeros(len(stream), np.int32)
        return (head.likelihood(spec, outer, matrix, stream, start, targets, Controls()).loss * shares).sum()

    return jax.value_and_grad(loss, argnums=(0, 1))(_widen(weights, roles), stream)


@compiled_with("scale", "streams")
def _embedding_gradient(
    scale: float, streams: int, table: Matrix, tokens: Array, cotangent: Array, from_head: Array | float
) -> Array:
    def embed(values: Array) -> Array:
        return head.embed(table.replace(data=values), tokens, scale, streams, FLOAT64)

    return from_head + jax.vjp(embed, table.values(FLOAT64))[1](cotangent)[0]
