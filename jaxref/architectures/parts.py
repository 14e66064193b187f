"""The parts that most families read in the same way."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from jaxref.architectures.rope_settings import read_rope
from jaxref.architectures.settings import Settings
from jaxref.errors import CheckpointError
from jaxref.layers.declaration import Layer
from jaxref.spec import (
    Activation,
    Attention,
    Block,
    ExpertGroups,
    Experts,
    FeedForward,
    Head,
    LayerNorm,
    Norm,
    Rope,
    Spec,
)

OfLayer = Callable[[Settings, int], Layer]

MOST_EXPERTS = 1 << 14
MOST_HEADS = 1 << 14
WIDEST_HEAD = 1 << 14
SLIDING, FULL = "sliding_attention", "full_attention"
QKV_BIASES = ("attn_q.bias", "attn_qkv.bias")
ACTIVATION_NAMES: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_fast",
    "quick_gelu": "gelu_sigmoid",
    "relu": "relu",
    "relu2": "relu2",
}


def norm(settings: Settings, *, zero_centred: bool = False) -> Norm:
    """GGUF's converter adds the 1 to zero-centred gains."""
    return Norm(settings.number("rms_norm_eps", zero=True), 1.0 if zero_centred and not settings.gguf else 0.0)


def layer_norm(settings: Settings, key: str = "layer_norm_eps", *, bias: bool = True) -> LayerNorm:
    return LayerNorm(settings.number("attention.layer_norm_epsilon" if settings.gguf else key, zero=True), bias=bias)


def activation(settings: Settings, key: str = "hidden_act", default: str = "silu") -> Activation:
    return ACTIVATION_NAMES[settings.choice(key, ACTIVATION_NAMES, default)]


def head_dim(settings: Settings) -> int:
    share = settings.whole("hidden_size") // settings.whole("num_attention_heads")
    size = settings.whole("head_dim", share, most=WIDEST_HEAD)
    if settings.gguf:
        settings.expect("attention.value_length", size)
    return size


def has(settings: Settings, key: str, *gguf_tensors: str) -> bool:
    """A config has a flag for an optional tensor; a GGUF just has the tensor."""
    return not settings.block_tensors.isdisjoint(gguf_tensors) if settings.gguf else settings.flag(key)


def attention(settings: Settings, rope: Rope | None = None, **features: Any) -> Attention:
    heads, size = settings.whole("num_attention_heads", most=MOST_HEADS), head_dim(settings)
    key_heads = settings.whole("num_key_value_heads", heads)
    if heads % key_heads:
        raise settings.invalid("num_key_value_heads", f"a divisor of the {heads} query heads")
    qkv_bias = has(settings, "attention_bias", *QKV_BIASES)
    output_bias = has(settings, "attention_bias", "attn_output.bias", "attn_out.bias")
    plain = Attention(heads, key_heads, size, size**-0.5, rope or read_rope(settings, size))
    return replace(replace(plain, qkv_bias=qkv_bias, output_bias=output_bias), **features)


def attention_without_rope(settings: Settings, **features: Any) -> Attention:
    ignore_rope(settings)
    return replace(attention(settings, Rope(0, 0.0), **features), rope=None)


def ignore_rope(settings: Settings) -> None:
    settings.ignore("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")
    settings.ignore(*filter(lambda key: key.startswith("rope."), settings.keys()))


def alternating_windows(settings: Settings, period: int, window: int | None = None) -> list[int | None]:
    """Each layer's window, where by default every `period`-th layer sees everything."""
    key = "attention.sliding_window_pattern"
    if isinstance(settings.raw(key), list):
        slides = settings.layer_flags(key) or []
    else:
        period = settings.whole(key, period)
        types = settings.layer_types((SLIDING, FULL), lambda layer: SLIDING if (layer + 1) % period else FULL)
        slides = [kind == SLIDING for kind in types]
    settings.ignore("sliding_window")
    return [settings.whole("sliding_window", window) if sliding else None for sliding in slides]


def dense(settings: Settings, layer: int, key: str = "intermediate_size") -> FeedForward:
    return FeedForward(settings.of_layer(key, layer), activation(settings), has(settings, "mlp_bias", "ffn_up.bias"))


def ungated(settings: Settings, hidden: int, key: str = "hidden_act", default: str = "gelu_new") -> FeedForward:
    return FeedForward(hidden, activation(settings, key, default), bias=True, gated=False)


def layers_with_rope(settings: Settings) -> list[bool]:
    """By default, every few layers have none. Despite its name, `no_rope_layers` has 1 for a layer with rope."""
    interval = settings.whole("no_rope_layer_interval", 4)
    listed = settings.layer_flags("attention.rope_pattern") if settings.gguf else settings.wholes("no_rope_layers")
    if listed and len(listed) < len(settings.layers):
        raise settings.invalid("no_rope_layers", "a list with an entry for each layer")
    return [bool(listed[layer] if listed else (layer + 1) % interval) for layer in settings.layers]


def expert_count(settings: Settings) -> int:
    keys = ("expert_count",) if settings.gguf else ("num_experts", "num_local_experts", "n_routed_experts")
    given = [key for key in keys if settings.given(key)] or [keys[0]]
    counts = {settings.whole(key, most=MOST_EXPERTS) for key in given}
    if len(counts) > 1:
        raise CheckpointError(f"{settings.origin}: {' and '.join(given)} disagree")
    return counts.pop()


def experts(settings: Settings, layer: int, key: str = "moe_intermediate_size", **features: Any) -> Experts:
    count = expert_count(settings)
    expert = FeedForward(settings.of_layer(key, layer, "ffn_down_exps.weight"), activation(settings))
    if settings.gguf:
        settings.ignore("intermediate_size")
    return replace(Experts(count, settings.whole("num_experts_per_tok", most=count), expert), **features)


def with_groups(settings: Settings, routed: Experts, scored_by: int) -> Experts:
    count = settings.optional_whole("n_group") or 1
    chosen = settings.optional_whole("topk_group") or count
    if count == chosen:
        return routed
    size = routed.count // count
    if routed.count % count or size < scored_by:
        expected = f"a divisor of the {routed.count} experts that leaves {scored_by} or more a group"
        raise settings.invalid("n_group", expected)
    if chosen > count or chosen * size < routed.chosen:
        raise settings.invalid("topk_group", f"at most {count}, and enough groups to hold {routed.chosen} experts")
    return replace(routed, groups=ExpertGroups(count, chosen, scored_by))


def blocks(settings: Settings, mixers: Iterable[Layer], feed_forward: OfLayer, norm: Norm, **both: Any) -> list[Block]:
    """A block for each layer's mixer. Its sublayers `both` get any further settings."""
    return [Block(mixer, feed_forward(settings, layer), norm, **both) for layer, mixer in enumerate(mixers)]


def vocabulary(settings: Settings) -> int:
    if not settings.gguf:
        return settings.whole("vocab_size")
    embedding = settings.tensors.get("token_embd.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise CheckpointError(f"{settings.origin}: the matrix 'token_embd.weight' is missing")
    return settings.whole("vocab_size", embedding.shape[0])


def decoder(
    settings: Settings, family: str, blocks: Iterable[Block], embedding_scale: float = 1.0, **head: Any
) -> Spec:
    blocks = tuple(blocks)
    if settings.gguf:
        tied = "output.weight" not in settings.tensors
        settings.expect("attention.causal", True)
        if not any(isinstance(block.feed_forward, Experts) for block in blocks):
            for key in ("expert_count", "num_experts_per_tok"):
                if settings.name(key) not in settings.reading.ignored:
                    settings.expect(key, 0)
    else:
        tied = settings.flag("tie_word_embeddings")
    return Spec(
        family=family,
        format="gguf" if settings.gguf else "safetensors",
        vocab=vocabulary(settings),
        width=settings.whole("hidden_size"),
        blocks=blocks,
        head=Head(blocks[0].norm, tied, **head),
        embedding_scale=embedding_scale,
        trained_context=settings.optional_whole("max_position_embeddings"),
        draft_layers=settings.draft_layers,
        notes=tuple(dict.fromkeys(settings.reading.notes)),
        limit=min(settings.reading.limits, default=None),
    )
