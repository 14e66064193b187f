"""The parts that most families read in the same way."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from jaxref.architectures.rope_settings import Pairing, read_rope, rope_of_type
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
GGUF_SOFTMAX, GGUF_SIGMOID = 1, 2
WINDOW_PATTERN = "attention.sliding_window_pattern"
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


def rope(settings: Settings, base: float = 10000.0, pairing: Pairing = "halves", fraction: float | None = None) -> Rope:
    return read_rope(settings, head_dim(settings), base=base, pairing=pairing, fraction=fraction)


def reordered_rope(settings: Settings, base: float = 10000.0) -> Rope:
    """GGUF's converter reorders the rows of q and k of some families, so that rope pairs neighbours."""
    return rope(settings, base, "neighbours" if settings.gguf else "halves")


def rope_by_window(
    settings: Settings, window: int | None, usual: Mapping[str, Any], fraction: float | None = None
) -> Rope:
    """That of the type of layer that has this window, or none."""
    settings.ignore("rope.freq_base_swa", "rope.dimension_count_swa")  # if no layer slides
    return rope_of_type(settings, SLIDING if window else FULL, head_dim(settings), usual, fraction)


def attention_without_rope(settings: Settings, **features: Any) -> Attention:
    ignore_rope(settings)
    return replace(attention(settings, Rope(0, 0.0), **features), rope=None)


def ignore_rope(settings: Settings) -> None:
    settings.ignore("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")
    settings.ignore(*filter(lambda key: key.startswith("rope."), settings.keys()))


def alternating_windows(settings: Settings, period: int, window: int | None = None) -> list[int | None]:
    """Each layer's window, where by default every `period`-th layer sees everything."""
    if not isinstance(settings.raw(WINDOW_PATTERN), list):
        period, settings = settings.whole(WINDOW_PATTERN, period), settings.without(WINDOW_PATTERN)
    return windows(settings, lambda layer: bool((layer + 1) % period), window)


def windows(settings: Settings, slides: Callable[[int], bool], window: int | None = None) -> list[int | None]:
    """Each layer's window. `slides` decides where the settings do not list the layers."""
    if (listed := settings.layer_flags(WINDOW_PATTERN)) is None:
        types = settings.layer_types((SLIDING, FULL), lambda layer: SLIDING if slides(layer) else FULL)
        listed = [kind == SLIDING for kind in types]
    settings.ignore("sliding_window")
    return [settings.whole("sliding_window", window) if sliding else None for sliding in listed]


def rope_in_windows(mixer: Attention, windows: Iterable[int | None]) -> list[Attention]:
    """Only the layers that slide have rope."""
    return [replace(mixer, window=window) if window else replace(mixer, rope=None) for window in windows]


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


def sigmoid_experts(settings: Settings, layer: int, key: str = "moe_intermediate_size", **features: Any) -> Experts:
    """With a selection bias, and weights that transformers always renormalises and scales."""
    settings.expect("scoring_func", "sigmoid")
    settings.expect("expert_gating_func", GGUF_SIGMOID)
    for count in ("n_group", "topk_group"):
        settings.expect(count, 1, 0)
    if not (normalise := settings.flag("norm_topk_prob", True)) and not settings.gguf:
        settings.dispute("norm_topk_prob")
    if settings.gguf and not settings.given("norm_topk_prob"):
        settings.note("GGUF does not say whether routing weights are renormalised; they are, as in transformers")
    routed = experts(settings, layer, "moe_intermediate_size" if settings.gguf else key, scale=routed_scale(settings))
    return replace(routed, scoring="sigmoid", normalise=normalise, selection_bias=True, **features)


def routed_scale(settings: Settings) -> float:
    key = "routed_scaling_factor"  # in GGUF, 0 means none
    return (settings.optional_number(key) or 1.0) if settings.gguf else settings.number(key, 1.0, zero=True)


def with_shared(settings: Settings, layer: int, routed: Experts, hidden: int | None = None, **features: Any) -> Experts:
    """The shared experts, as one. It is `hidden` neurons wide, or else `n_shared_experts` times a routed one."""
    count, key = settings.optional_whole("n_shared_experts") or 0, "shared_expert_intermediate_size"
    hidden = hidden or count * routed.expert.hidden
    if settings.gguf:  # the converter's key for the width is not always right, so it comes last
        if not hidden and f"blk.{layer}.ffn_down_shexp.weight" in settings.tensors:
            hidden = settings.of_layer(key, layer, "ffn_down_shexp.weight")
        settings.keep_up(key, hidden or settings.raw(key))
    return replace(routed, shared=replace(routed.expert, hidden=hidden, **features)) if hidden else routed


def dense_or_routed(
    settings: Settings, routed: OfLayer, is_dense: Callable[[int], bool] | None = None, plain: OfLayer = dense
) -> OfLayer:
    """As `mlp_layer_types` lists them, or else as `is_dense` says, or else with some leading layers dense."""
    leading = 0 if is_dense and not settings.gguf else settings.whole("first_k_dense_replace", 0, least=0)
    usual = is_dense or (lambda layer: layer < leading)
    types = settings.layer_types(("dense", "sparse"), lambda at: "dense" if usual(at) else "sparse", "mlp_layer_types")
    if is_dense and not settings.gguf:
        name, count = "the number of leading dense layers in mlp_layer_types", [*types, "sparse"].index("sparse")
        settings.yields_to("first_k_dense_replace", name, count, by_default=not settings.given("mlp_layer_types"))
    settings.ignore("intermediate_size")
    mixtures = [routed(settings, layer) for layer in settings.layers]  # so that their keys are read in any case
    return lambda settings, layer: plain(settings, layer) if types[layer] == "dense" else mixtures[layer]


def has_router(settings: Settings, layer: int) -> bool:
    return f"blk.{layer}.ffn_gate_inp.weight" in settings.tensors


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
