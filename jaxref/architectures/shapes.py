"""The weights that a spec needs, by role. This tree exists before any array does, and loading fills it."""

from typing import NamedTuple

from jaxref.spec import (
    Attention,
    Block,
    Experts,
    FeedForward,
    GatedDelta,
    HyperConnections,
    LatentAttention,
    NgramEmbedding,
    Spec,
)


class Shape(NamedTuple):
    axes: tuple[int, ...]
    is_matrix: bool


Shapes = dict[str, Shape]


def _array(*axes: int) -> Shape:
    return Shape(axes, False)


def _matrix(*axes: int) -> Shape:
    return Shape(axes, True)


def _projection(role: str, *axes: int, bias: bool = False) -> Shapes:
    return {role: _matrix(*axes)} | ({f"{role}_bias": _array(*axes[:-1])} if bias else {})


def _prefixed(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + role: shape for role, shape in shapes.items()}


def outer_shapes(spec: Spec) -> Shapes:
    """The embedding, and the head. A tied head has no matrix of its own."""
    shapes = {"embedding": _matrix(spec.vocab, spec.width)} | _reader(spec.head.hyper, spec.width)
    return shapes if spec.head.tied else shapes | {"head": _matrix(spec.vocab, spec.width)}


def block_shapes(block: Block, width: int) -> Shapes:
    shapes: Shapes = {}
    for layer in ("mixer_", "ffn_"):
        shapes |= _prefixed(layer, _reader(block.hyper, width))
        if block.hyper:
            shapes[f"{layer}inject"] = _matrix(block.hyper.streams, block.hyper.streams * width)
        if block.output_norms:
            shapes[f"{layer}output_norm"] = _array(width)
    if block.ngram:
        shapes |= _prefixed("ngram_", _ngram(block.ngram, width, block.hyper.streams if block.hyper else 1))
    match block.mixer:
        case Attention():
            shapes |= _attention(block.mixer, width)
        case LatentAttention():
            shapes |= _latent_attention(block.mixer, width)
        case GatedDelta():
            shapes |= _gated_delta(block.mixer, width)
    if isinstance(block.feed_forward, Experts):
        return shapes | _experts(block.feed_forward, width)
    return shapes | _feed_forward(block.feed_forward, width)


def _reader(hyper: HyperConnections | None, width: int) -> Shapes:
    if hyper is None:
        return {"norm": _array(width)}
    wide = hyper.streams * width
    return {"norm": _array(wide), "mix_down": _matrix(hyper.rank, wide), "mix_up": _matrix(wide, hyper.rank)}


def _attention(spec: Attention, width: int) -> Shapes:
    query_width, key_width = spec.heads * spec.head_dim, spec.key_heads * spec.head_dim
    shapes = _projection("query", query_width, width, bias=spec.qkv_bias)
    shapes |= _projection("key", key_width, width, bias=spec.qkv_bias)
    shapes |= _projection("value", key_width, width, bias=spec.qkv_bias)
    shapes |= _projection("output", width, query_width, bias=spec.output_bias)
    if spec.gate:
        shapes |= _projection(
            "output_gate", query_width if spec.gate == "channel" else spec.heads, width, bias=spec.qkv_bias
        )
    if spec.qk_norm == "head":
        shapes |= {"query_norm": _array(spec.head_dim), "key_norm": _array(spec.head_dim)}
    if spec.qk_norm == "projection":
        shapes |= {"query_norm": _array(query_width), "key_norm": _array(key_width)}
    if spec.sinks:
        shapes["sinks"] = _array(spec.heads)
    if indexer := spec.indexer:
        shapes["index_query_key"] = _matrix((indexer.heads + 1) * indexer.head_dim, width)
        shapes |= {"index_query_norm": _array(indexer.head_dim), "index_key_norm": _array(indexer.head_dim)}
    return shapes


def _latent_attention(spec: LatentAttention, width: int) -> Shapes:
    shapes = _projection("query", spec.heads * (spec.plain_dim + spec.rope.dims), spec.query_rank or width)
    if spec.query_rank:
        shapes |= _projection("query_down", spec.query_rank, width, bias=spec.bias)
        shapes["query_latent_norm"] = _array(spec.query_rank)
    shapes |= _projection("latent", spec.key_width, width, bias=spec.bias)
    shapes |= _projection("output", width, spec.heads * spec.value_dim, bias=spec.bias)
    return shapes | {
        "latent_norm": _array(spec.latent_rank),
        "key_up": _matrix(spec.heads, spec.latent_rank, spec.plain_dim),
        "value_up": _matrix(spec.heads, spec.value_dim, spec.latent_rank),
    }


def _gated_delta(spec: GatedDelta, width: int) -> Shapes:
    value_width = spec.value_heads * spec.value_dim
    return _projection("step_size", spec.value_heads, width, bias=True) | {
        "query_key_value": _matrix(spec.channels, width),
        "convolution": _array(spec.channels, spec.taps),
        "decay_rate": _array(spec.value_heads),
        "beta": _matrix(spec.value_heads, width),
        "memory_norm": _array(spec.value_dim),
        "memory_gate": _matrix(value_width, width),
        "memory_output": _matrix(width, value_width),
    }


def _feed_forward(spec: FeedForward, width: int, *stack: int) -> Shapes:
    shapes = _projection("gate", *stack, spec.hidden, width, bias=spec.bias)
    shapes |= _projection("up", *stack, spec.hidden, width, bias=spec.bias)
    return shapes | _projection("down", *stack, width, spec.hidden, bias=spec.bias)


def _experts(spec: Experts, width: int) -> Shapes:
    shapes = _projection("router", spec.count, width, bias=spec.router_bias)
    shapes |= _prefixed("expert_", _feed_forward(spec.expert, width, spec.count))
    if spec.selection_bias:
        shapes["selection_bias"] = _array(spec.count)
    if spec.shared:
        shapes |= _prefixed("shared_", _feed_forward(spec.shared, width))
    if spec.shared_gate:
        shapes["shared_weight"] = _matrix(1, width)
    return shapes


def _ngram(spec: NgramEmbedding, width: int, streams: int) -> Shapes:
    wide = streams * width
    return {f"{part}_norm": _array(wide) for part in ("query", "key", "convolution")} | {
        "table": _matrix(spec.rows, spec.dim // spec.heads),
        "key": _matrix(wide, spec.dim),
        "value": _matrix(width, spec.dim),
        "convolution": _array(wide, spec.taps),
    }
