"""Float64 gradients of a model's loss, by `jax.vjp` over the same blocks as the forward pass."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxref.boundary.tokens import as_sequence
from jaxref.errors import UnsupportedError
from jaxref.hooks.sites import Holds
from jaxref.kernels.precision import in_x64
from jaxref.kernels.span import GivenEmbeddings, Span
from jaxref.model import Key, Model, Patterns, matching_names, select, widened, with_values
from jaxref.reference import AnyModel, resolve
from jaxref.running.backward import Arrays, backward
from jaxref.running.budget import default_budget, parse_bytes, usable_memory
from jaxref.running.executor import Executor
from jaxref.running.images import Seen, see, through_tower, tower_executor
from jaxref.running.options import Options
from jaxref.running.placeholders import Images, placeholder_of
from jaxref.running.programs import Flow
from jaxref.running.rows import for_loss, in_context, with_shares
from jaxref.running.transfers import CopiesToHost
from jaxref.spec import VISION, Place, TowerLayer
from jaxref.weights.matrix import Weights

FLOAT64 = np.dtype(np.float64)


class AttnGrads(struct.PyTreeNode):
    """One attention layer's gradients, each in its weight's shape. It is a pytree, and two of them add with `+`.

    Attributes:
        wqkv: Of the q, k and v projections, stacked by rows in that order: [their rows together, width].
        wo: Of the output projection: [width, heads * value dim].
        gproj: Of the output gate's projection, or None. Qwen3.5 stores these rows among q's.
        iln: Of the gain of the norm before the mixer, [width], or None if the block has no such norm.
        pln: The same for the norm before the feed-forward layer.
    """

    wqkv: np.ndarray
    wo: np.ndarray
    gproj: np.ndarray | None
    iln: np.ndarray | None
    pln: np.ndarray | None

    def __add__(self, other: "AttnGrads") -> "AttnGrads":
        return jax.tree.map(np.add, self, other)


def grads(
    model: AnyModel,
    tokens: Any,
    only: Patterns = "*",
    *,
    mask: Any = None,
    position_ids: Any = None,
    budget: int | str | None = None,
    images: Images | None = None,
) -> dict[str, np.ndarray]:
    """The gradient of `jaxref.loss` over one row, in float64 whatever JAX's x64 flag is.

    A quantised tensor's gradient is that of its decoded values, and a tied embedding's includes the head's. Rope tables
    and hash constants have none. Nothing below the lowest selected layer is differentiated.

    Args:
        model: From `jaxref.load`, or a name, or a `Reference` with no setting but a context. It must fit in memory.
        tokens: Ids, [time].
        only: Which tensors: a shell-style pattern over whole names, or a list of them.
        mask: [time]: the weight of each token as a target.
        position_ids: [time]: packs several sequences, as in `jaxref.loss`.
        budget: How much of the blocks' activations to keep, in bytes or as a size such as "2GiB". The other blocks are
            computed again in the backward pass. The default is a quarter of the cache budget on a CPU, and about a
            third of an accelerator's memory.
        images: The processor's outputs, as in `jaxref.forward`. The vision tower's tensors then count too.

    Returns:
        NumPy float64 arrays, under the checkpoint's own tensor names and in its layouts.

    Examples:
        >>> jaxref.grads(model, tokens, "*.down_proj.weight")["model.layers.0.mlp.down_proj.weight"].shape
        (576, 1536)
    """
    return loss_and_grads(model, tokens, only, mask=mask, position_ids=position_ids, budget=budget, images=images)[1]


def loss_and_grads(
    model: AnyModel,
    tokens: Any,
    only: Patterns = "*",
    *,
    mask: Any = None,
    position_ids: Any = None,
    budget: int | str | None = None,
    on_block: Callable[[], None] = lambda: None,
    images: Images | None = None,
) -> tuple[float, dict[str, np.ndarray]]:
    model, context = _in_memory(model, "grads")
    model = model.with_vision() if images else model
    only = [only] if isinstance(only, str) else list(only)
    names = matching_names(model.layout, only)
    tensors: dict[str, np.ndarray] = {}

    def collect(key: Key, gradient: np.ndarray) -> None:
        model.layout.of(key[0])[key[1]].write(gradient, tensors)

    loss = _backpropagate(
        model, context, tokens, mask, position_ids, select(model.layout, only), budget, collect, on_block, images
    )
    return loss, {
        name: np.ascontiguousarray(tensors[name]) for _, _, at in model.layout for name in at.names if name in names
    }


def attn_grads(
    model: AnyModel, tokens: Any, *, mask: Any = None, position_ids: Any = None, budget: int | str | None = None
) -> dict[int, AttnGrads]:
    """The gradients of `jaxref.loss` for each attention layer's projections, and for the norms around it.

    Args:
        model: As in `jaxref.grads`.
        tokens: Ids, [time].
        mask: [time]: the weight of each token as a target.
        position_ids: [time]: packs several sequences, as in `jaxref.loss`.
        budget: How much of the blocks' activations to keep, as in `jaxref.grads`.

    Returns:
        An `AttnGrads` of NumPy float64 arrays for each attention layer, by its number.

    Raises:
        UnsupportedError: A layer has no q, k and v matrices, as in latent attention. Use `jaxref.grads`.
    """
    model, context = _in_memory(model, "attn_grads")
    layers = [layer for layer in range(model.spec.layers) if model.spec.site_that(Holds.ATTENDED, layer)]
    if lacking := [layer for layer in layers if not model.blocks[layer].keys() >= {"query", "key", "value"}]:
        raise UnsupportedError(
            f"layer {lacking[0]} has no q, k and v matrices to stack, as in latent attention: use jaxref.grads"
        )
    roles = ("query", "key", "value", "output", "output_gate", "mixer_norm", "ffn_norm")
    keys: list[Key] = [(layer, role) for layer in layers for role in roles if role in model.blocks[layer]]
    found: dict[Key, np.ndarray] = {}
    _backpropagate(model, context, tokens, mask, position_ids, keys, budget, found.__setitem__)
    return {
        layer: AttnGrads(
            np.concatenate([found.pop((layer, role)) for role in ("query", "key", "value")]),
            found[layer, "output"],
            found.get((layer, "output_gate")),
            found.get((layer, "mixer_norm")),
            found.get((layer, "ffn_norm")),
        )
        for layer in layers
    }


def _in_memory(model: AnyModel, caller: str) -> tuple[Model, int | None]:
    setup = resolve(model, caller, ("context",))
    return setup.executor.in_memory(), setup.context


@in_x64
def _backpropagate(
    model: Model,
    context: int | None,
    tokens: Any,
    mask: Any,
    position_ids: Any,
    keys: list[Key],
    budget: int | str | None,
    collect: Callable[[Key, np.ndarray], None],
    on_block: Callable[[], None] = lambda: None,
    images: Images | None = None,
) -> float:
    """Hands each wanted gradient to `collect`, on the host, and returns the loss."""
    tokens = as_sequence(tokens, model.spec.vocab, placeholder_of(model.spec, images))
    rows, batch = for_loss(model.spec, tokens, mask, None, None, FLOAT64, position_ids=position_ids, images=images)
    batch = with_shares(in_context(batch, context, rows.time))
    variables = {
        place: Widened(tuple(role for at, role in keys if at == place))
        for place, _ in keys
        if not isinstance(place, TowerLayer)
    }
    in_vision = [(place, role) for place, role in keys if images and getattr(place, "tower", None) == VISION]
    for place, role in set(keys) - set(in_vision):
        if isinstance(place, TowerLayer):  # which the loss does not pass through
            collect((place, role), np.zeros(model.layout.of(place)[role].shape))
    spare = default_budget() // 4 if jax.default_backend() == "cpu" else usable_memory() // 2
    room = spare if budget is None else parse_bytes(budget)
    copies = CopiesToHost(collect)

    def send(place: Place, gradients: Arrays) -> None:
        copies.send({(place, role): gradient for role, gradient in gradients.items()})

    executor, slopes = Executor(model), dict[int, Flow]()
    seen = see(executor, batch.span, images, Options(0)) if images else None

    def keep(layer: int, slope: Flow) -> None:
        if seen and layer < len(seen.features):
            slopes[layer] = slope

    whole = batch._replace(span=seen.into(batch.span)) if seen else batch
    loss = backward(
        executor, whole, variables, send, budget=room, on_block=on_block, on_slope=keep if in_vision else None
    )
    if seen and in_vision:
        copies.send(_through_tower(model, batch.span, seen, slopes, in_vision))
    copies.finish()
    return float(loss)


def _through_tower(model: Model, span: Span, seen: Seen, slopes: dict[int, Flow], keys: list[Key]) -> dict[Key, Any]:
    """From the `slopes` of what the text model's first layers read. Each block is computed again on the way back."""

    def as_read(features: tuple[Array, ...]) -> dict[int, Any]:
        current = Executor(model).embed(replace(seen, features=features).into(span), None, Options(0))
        zeros, given = jnp.zeros_like(current.stream), cast(GivenEmbeddings, current.span.embeddings)
        added = {
            layer: given.before_head if layer == model.spec.layers else given.entering(zeros, layer) for layer in slopes
        }
        return added | {0: current.flow}

    def features_of(values: list[Array]) -> tuple[Array, ...]:
        towers: dict[Any, Weights] = {place: dict(weights) for place, weights in model.towers.items()}
        for (place, role), each in zip(keys, values, strict=True):
            towers[place][role] = with_values(towers[place][role], each)
        executor = tower_executor(Executor(model.replace(towers=towers)))
        return through_tower(executor, seen.patches, Options(0), jax.checkpoint).features

    of_features = jax.vjp(as_read, seen.features)[1](
        {layer: each.stream for layer, each in slopes.items()} | {0: slopes[0]}
    )
    values = [widened(model.weights_of(place)[role], FLOAT64) for place, role in keys]
    return dict(zip(keys, *jax.vjp(features_of, values)[1](*of_features), strict=True))


class Widened(struct.PyTreeNode):
    """Weights are widened within each program that needs them, so that no float64 copy of the model is held."""

    roles: tuple[str, ...] = struct.field(pytree_node=False)

    def values(self, weights: Weights) -> Arrays:
        return {role: widened(weights[role], FLOAT64) for role in self.roles}

    def substituted(self, weights: Weights, values: Arrays) -> Weights:
        return weights | {role: with_values(weights[role], each) for role, each in values.items()}
