"""One block: a pure function of its spec, its weights, its state, the residual stream and the tokens.

It runs in three stages, so that a streaming driver can read only the experts that the first stage chose.
"""

from collections import OrderedDict

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from jaxref.hooks.arithmetic import Controls, Engine, Record
from jaxref.layers.attention import attention
from jaxref.layers.experts import routed_experts, shared_expert
from jaxref.layers.feed_forward import feed_forward, with_prefix
from jaxref.layers.gated_delta import gated_delta
from jaxref.layers.hyper_connections import read_streams, write_streams
from jaxref.layers.latent_attention import latent_attention
from jaxref.layers.ngram import ngram_embedding
from jaxref.layers.norm import rms_norm
from jaxref.layers.routing import Routes, route
from jaxref.spec import Attention, Block, Experts, GatedDelta, LatentAttention
from jaxref.state import BlockState, Span, init_block_state
from jaxref.weights.matrix import Weights

Stream = Float[Array, "batch time streams*width"]


class BlockOutput(struct.PyTreeNode):
    """`state.cache` holds only this call's rows: the driver appends them once every block has succeeded."""

    stream: Stream
    state: BlockState
    record: Record


class Midway(struct.PyTreeNode):
    """A block after its mixer and router."""

    done: BlockOutput
    ffn_in: Float[Array, "batch time width"]
    strengths: Float[Array, "batch time streams"] | None
    routes: Routes | None = None
    routed: Float[Array, "batch time width"] | None = None  # the sum over the experts visited so far


def block(
    spec: Block, weights: Weights, state: BlockState | None, stream: Stream, span: Span, controls: Controls
) -> BlockOutput:
    """A `state` of None is an empty one, with no cache to read."""
    midway = mix_and_route(spec, weights, state, stream, span, controls)
    if isinstance(spec.feed_forward, Experts):
        midway = visit_experts(spec, weights, midway, span, controls)
    return finish(spec, weights, midway, span, controls)


def mix_and_route(
    spec: Block, weights: Weights, state: BlockState | None, stream: Stream, span: Span, controls: Controls
) -> Midway:
    engine, (spec, weights) = Engine(controls, span.positions), controls.rewritten(spec, weights)
    if state is None:
        width = stream.shape[-1] // (spec.hyper.streams if spec.hyper else 1)
        state = init_block_state(spec, width, len(stream), 0, stream.dtype).replace(cache=None)

    if spec.ngram:
        assert state.ngram
        y, ngram = ngram_embedding(spec.ngram, spec.norm, with_prefix(weights, "ngram_"), state.ngram, stream, span)
        stream, state = engine.tap("stream", stream + engine.tap("update", y)), state.replace(ngram=ngram)

    x, strengths = _read(spec, weights, "mixer_", stream, engine)
    match spec.mixer:
        case Attention():
            y, rows = attention(spec.mixer, spec.norm, weights, state.cache, x, span, engine)
            state = state.replace(cache=rows)
        case LatentAttention():
            y, rows = latent_attention(spec.mixer, weights, state.cache, x, span, engine)
            state = state.replace(cache=rows)
        case GatedDelta():
            assert state.delta
            y, delta = gated_delta(spec.mixer, spec.norm, weights, state.delta, x, span, engine)
            state = state.replace(delta=delta)
    stream = _write(spec, weights, "mixer_", stream, y, strengths, engine)

    x, strengths = _read(spec, weights, "ffn_", stream, engine)
    routes = None
    if isinstance(spec.feed_forward, Experts):
        routes = route(spec.feed_forward, weights, engine.operand("ffn_in", x), span.valid)
    return Midway(BlockOutput(stream, state, engine.record), x, strengths, routes)


def visit_experts(
    spec: Block,
    weights: Weights,
    midway: Midway,
    span: Span,
    controls: Controls,
    held: Int[Array, " members"] | None = None,
) -> Midway:
    """Adds the share of the experts in `weights`: all of them, or those listed in `held`."""
    engine, (spec, weights) = Engine(controls, span.positions), controls.rewritten(spec, weights)
    assert isinstance(spec.feed_forward, Experts) and midway.routes
    y = routed_experts(spec.feed_forward, weights, engine.operand("ffn_in", midway.ffn_in), midway.routes, held)
    done = midway.done.replace(record=_merge(midway.done.record, engine.record))
    return midway.replace(done=done, routed=y if midway.routed is None else midway.routed + y)


def finish(spec: Block, weights: Weights, midway: Midway, span: Span, controls: Controls) -> BlockOutput:
    engine, (spec, weights) = Engine(controls, span.positions), controls.rewritten(spec, weights)
    x = engine.operand("ffn_in", midway.ffn_in)
    if isinstance(spec.feed_forward, Experts):
        assert midway.routed is not None
        y = midway.routed + shared_expert(spec.feed_forward, weights, x) if spec.feed_forward.shared else midway.routed
    else:
        y = feed_forward(spec.feed_forward, weights, x)
    stream = _write(spec, weights, "ffn_", midway.done.stream, y, midway.strengths, engine)
    return BlockOutput(stream, midway.done.state, _merge(midway.done.record, engine.record))


def _read(spec: Block, weights: Weights, layer: str, stream: Stream, engine: Engine) -> tuple[Array, Array | None]:
    if spec.hyper:
        x, strengths = read_streams(spec.hyper, spec.norm, with_prefix(weights, layer), stream)
    else:
        x, strengths = rms_norm(spec.norm, stream, weights[f"{layer}norm"]), None
    return engine.tap(f"{layer}normed", x), strengths


def _write(
    spec: Block, weights: Weights, layer: str, stream: Stream, y: Array, strengths: Array | None, engine: Engine
) -> Stream:
    if spec.output_norms:
        y = rms_norm(spec.norm, y, weights[f"{layer}output_norm"])
    y = engine.tap("update", y * spec.residual_scale)
    return engine.tap("stream", stream + y if strengths is None else write_streams(stream, y, strengths))


def _merge(earlier: Record, later: Record) -> Record:
    """Stages can meet one site again, with equal margins, or with infinite ones for the experts that they lack."""
    merged = OrderedDict(earlier)
    for key, margins in later.items():
        merged[key] = jax.tree.map(jnp.minimum, merged[key], margins) if key in merged else margins
    return merged
