"""Multi-head latent attention. All heads share one cached row: a latent, and one rotated key."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxref.hooks.arithmetic import Engine
from jaxref.kernels.tiled_attention import Visibility, attend
from jaxref.layers.linear import linear, linear_by_head
from jaxref.layers.norm import rms_norm
from jaxref.layers.rope import angles, rotate
from jaxref.spec import LatentAttention
from jaxref.state import KVCache, Span
from jaxref.weights.matrix import Weights


def latent_attention(
    spec: LatentAttention,
    weights: Weights,
    cache: KVCache | None,
    x: Float[Array, "batch time width"],
    span: Span,
    engine: Engine,
) -> tuple[Float[Array, "batch time width"], KVCache]:
    """A head's key is K c and its value V c, for the latent c. Since q · K c = Kᵀq · c, neither is ever formed."""
    batch, time, _ = x.shape
    angle = engine.tap("angle", angles(spec.rope, span.positions, x.dtype))
    query_in = mixer_in = engine.operand("mixer_in", x)
    if spec.query_rank:
        query_latent = linear(mixer_in, weights["query_down"], weights.get("query_down_bias"))
        query_in = engine.operand("query_latent", rms_norm(spec.norm, query_latent, weights["query_latent_norm"]))
    queries = linear(query_in, weights["query"]).reshape(batch, time, spec.heads, -1)
    plain, turning = jnp.split(queries, [spec.plain_dim], axis=-1)
    plain = linear_by_head(plain, weights["key_up"], engine)
    queries = engine.tap("query", jnp.concatenate([plain, rotate(spec.rope, turning, angle)], axis=-1))

    compressed = linear(mixer_in, weights["latent"], weights.get("latent_bias"))[:, :, None]
    latent, turning = jnp.split(compressed, [spec.latent_rank], axis=-1)
    latent = rms_norm(spec.norm, latent, weights["latent_norm"])
    row = jnp.concatenate([latent, rotate(spec.rope, turning, angle)], axis=-1)
    fresh = KVCache(engine.cached("key", row).swapaxes(1, 2))

    queries = queries[:, :, None] * spec.scale
    mixed = attend(queries, fresh, cache, span.start, Visibility(), value_dim=spec.latent_rank, tap=engine.tap)
    mixed = linear_by_head(mixed[:, :, 0], weights["value_up"], engine)
    mixer_out = engine.operand("mixer_out", mixed.reshape(batch, time, -1))
    return linear(mixer_out, weights["output"], weights.get("output_bias")), fresh
