"""Gemma 4: inputs for each layer, keys shared by layers, wider heads in full layers, and experts beside the MLP."""

from dataclasses import replace
from typing import Any

from jaxref.architectures import Family, Frame, Names, Settings, names, parts
from jaxref.architectures.rope_settings import rope_of_type
from jaxref.layers.experts_beside_dense import ExpertsBesideDense
from jaxref.layers.layer_inputs import GatedInput, LayerInputs
from jaxref.spec import Attention, Block, FeedForward, Residual, Spec, Sublayer

SLIDING, FULL = parts.SLIDING, parts.FULL
ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def layer_types(settings: Settings) -> list[str]:
    types = [SLIDING if window else FULL for window in parts.alternating_windows(settings, 6)]
    if types[-1] == SLIDING and not settings.gguf:
        if settings.given("layer_types"):
            settings.reading.refuse(
                "layer_types",
                settings.unsupported("layer_types", "the last must be full_attention, as transformers makes it"),
            )
        types[-1] = FULL
        settings.note("the last layer has full attention, whatever layer_types says, as in transformers")
    return types


def _head_sizes(settings: Settings, layer: int, kind: str) -> tuple[int, int]:
    """The key heads, and the channels of a head."""
    if settings.gguf:
        suffix = "_swa" * (kind == SLIDING)
        size = settings.whole(f"attention.key_length{suffix}", most=parts.WIDEST_HEAD)
        settings.expect(f"attention.value_length{suffix}", size)
        return settings.of_layer("num_key_value_heads", layer), size
    key_heads, size = settings.whole("num_key_value_heads"), settings.whole("head_dim", most=parts.WIDEST_HEAD)
    if own := settings.for_layer(layer):
        return own.whole("num_key_value_heads", key_heads), own.whole("head_dim", size, most=parts.WIDEST_HEAD)
    if kind == SLIDING:
        return key_heads, size
    if settings.flag("attention_k_eq_v"):
        key_heads = settings.whole("num_global_key_value_heads", key_heads)
    return key_heads, settings.whole("global_head_dim", 512, most=parts.WIDEST_HEAD)


def _mixer(settings: Settings, layer: int, kind: str) -> Attention:
    heads = settings.whole("num_attention_heads", most=parts.MOST_HEADS)
    key_heads, size = _head_sizes(settings, layer, kind)
    if heads % key_heads:
        raise settings.invalid("num_key_value_heads", f"such that the key heads of layer {layer} divide {heads}")
    window = settings.whole("sliding_window") if kind == SLIDING else None
    bias = parts.has(settings, "attention_bias", *parts.QKV_BIASES)
    one_projection = settings.flag("attention_k_eq_v") and kind == FULL
    if settings.gguf:
        one_projection = not any(f"blk.{layer}.attn_{name}.weight" in settings.tensors for name in ("v", "qkv"))
    rope = rope_of_type(settings, kind, size, ROPES)
    plain = Attention(heads, key_heads, size, 1.0, rope, window, qk_norm="head", value_norm=True)
    return replace(plain, qkv_bias=bias, output_bias=bias, values_from_keys=one_projection)


def taking(settings: Settings, layer: int, kind: str) -> Attention:
    """A layer that makes no keys or values, and reads those that were left for its type."""
    return replace(_mixer(settings, layer, kind), takes=kind, values_from_keys=False)


def sharing_keys(settings: Settings, mixers: list[Attention]) -> list[Attention]:
    """Each of the last few layers takes the keys and values of the last earlier layer of its type."""
    mixers, types = list(mixers), [SLIDING if mixer.window else FULL for mixer in mixers]
    first = len(types) - settings.whole("num_kv_shared_layers", 0, least=0, most=len(types) - 1)
    makers = {kind: layer for layer, kind in enumerate(types[:first])}
    for layer, kind in list(enumerate(types))[first:]:
        maker = mixers[makers.get(kind, layer)]
        if kind not in makers or (maker.key_heads, maker.head_dim) != (mixers[layer].key_heads, mixers[layer].head_dim):
            raise settings.invalid("num_kv_shared_layers", f"such that an earlier layer has the keys of layer {layer}")
        mixers[makers[kind]] = replace(maker, leaves=kind)
        mixers[layer] = replace(mixers[layer], takes=kind, values_from_keys=False)
    return mixers


def _feed_forward(settings: Settings, layer: int, mixer: Attention) -> FeedForward | ExpertsBesideDense:
    activation = parts.activation(settings, "hidden_activation", "gelu_pytorch_tanh")
    times = 2 if settings.flag("use_double_wide_mlp") and mixer.takes else 1
    dense = FeedForward(times * settings.of_layer("intermediate_size", layer), activation)
    if not parts.has(settings, "enable_moe_block", "ffn_gate_inp.weight"):
        settings.ignore("num_experts", "top_k_experts", "moe_intermediate_size")
        return dense
    count = parts.expert_count(settings)
    chosen = settings.whole("num_experts_per_tok" if settings.gguf else "top_k_experts", most=count)
    expert = FeedForward(settings.of_layer("moe_intermediate_size", layer), activation)
    return ExpertsBesideDense(count, chosen, expert, dense=dense)


def blocks_of(settings: Settings, mixers: list[Attention]) -> list[Block]:
    settings.expect("use_bidirectional_attention", "vision")  # only an image's tokens see ahead
    settings.ignore("global_head_dim", "num_global_key_value_heads", "vocab_size_per_layer_input")
    settings.ignore(
        "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa", "rope.freq_base_swa"
    )
    norm, dim, blocks = parts.norm(settings), settings.optional_whole("hidden_size_per_layer_input"), []
    gated = GatedInput(dim, parts.activation(settings, "hidden_activation", "gelu_pytorch_tanh")) if dim else None
    for layer, mixer in enumerate(mixers):
        scaled = not settings.gguf or f"blk.{layer}.layer_output_scale.weight" in settings.tensors
        block = Block(mixer, _feed_forward(settings, layer, mixer), norm, output_norm=norm)
        if gated:
            last = Sublayer.of("layer_input", gated, norm, join=Residual(None), output_norm=norm)
            block = Block(sublayers=(*block.sublayers, last))
        blocks.append(block.changed(block.sublayers[-1].name, rescales=scaled))
    return blocks


def decoder(settings: Settings, family: str, blocks: list[Block], least_rows: int | None = None, **head: Any) -> Spec:
    """The table of the layers' inputs has at least so many rows, or else one for each token."""
    softcap = settings.optional_number("final_logit_softcapping")
    spec = parts.decoder(settings, family, blocks, settings.whole("hidden_size") ** 0.5, softcap=softcap, **head)
    if not (dim := settings.optional_whole("hidden_size_per_layer_input")):
        return spec
    table = settings.tensors.get("per_layer_token_embd.weight")
    stored = table.shape[0] if table else spec.vocab
    rows = settings.whole("vocab_size_per_layer_input", stored, least=least_rows or spec.vocab)
    return replace(spec, layer_inputs=LayerInputs(spec.layers, dim, rows, parts.norm(settings)))


def describe(settings: Settings, family: str = "gemma4") -> Spec:
    mixers = [_mixer(settings, layer, kind) for layer, kind in enumerate(layer_types(settings))]
    return decoder(settings, family, blocks_of(settings, sharing_keys(settings, mixers)))


def tensor_names(block: Block) -> Names:
    return names.combined(
        names.weights(
            layer_input_gate="per_layer_input_gate",
            layer_input_down="per_layer_projection",
            layer_input_output_norm="post_per_layer_input_norm",
            dense_output_norm="post_feedforward_layernorm_1",
            routed_norm="pre_feedforward_layernorm_2",
            routed_output_norm="post_feedforward_layernorm_2",
            router="router.proj",
        ),
        {
            "router_norm": ["router.scale"],
            "route_scales": ["router.per_expert_scale"],
            "output_scale": ["layer_scalar"],
        },
        names.fused_gate_up("experts.gate_up_proj", block, "expert_"),
        {"expert_down": ["experts.down_proj"]},
        names.feed_forward("experts.{expert}.{}_proj.weight", "expert_"),
    )


def gguf_names(block: Block) -> Names:
    scales: Names = {"router_norm": ["ffn_gate_inp.scale"], "route_scales": ["ffn_down_exps.scale"]}
    return scales | names.weights(
        layer_input_gate="inp_gate",
        layer_input_down="proj",
        layer_input_output_norm="post_norm",
        dense_output_norm="post_ffw_norm_1",
        routed_norm="pre_ffw_norm_2",
        routed_output_norm="post_ffw_norm_2",
        output_scale="layer_output_scale",
    )


def leftovers(block: Block) -> tuple[str, ...]:
    stored = ("self_attn.k_proj.", "self_attn.v_proj.", "self_attn.k_norm.", "attn_k.", "attn_v.", "attn_k_norm.")
    return stored if getattr(block.mixer, "takes", None) else ()


FRAME = Frame(
    names=names.weights(
        inputs_table="embed_tokens_per_layer",
        inputs_projection="per_layer_model_projection",
        inputs_norm="per_layer_projection_norm",
    ),
    gguf_names=names.weights(
        inputs_table="per_layer_token_embd", inputs_projection="per_layer_model_proj", inputs_norm="per_layer_proj_norm"
    ),
)
DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "tie_word_embeddings": True,
}
FAMILY = Family(
    "gemma4", describe, ("gemma4_text", "gemma4"), ("gemma4",), DEFAULTS, tensor_names, gguf_names,
    wrapper_ties_head=True, frame=FRAME, leftovers=leftovers,
)  # fmt: skip
