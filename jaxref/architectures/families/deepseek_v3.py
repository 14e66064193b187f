"""DeepSeek-V3: latent attention, and sigmoid routing with groups and a selection bias. In GGUF, V2 is here too."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from jaxref.architectures import DraftLayers, Family, Frame, Settings, parts
from jaxref.architectures.families import llama
from jaxref.architectures.rope_settings import Pairing, read_rope, rope_parameters, yarn_gain
from jaxref.layers.declaration import Layer
from jaxref.spec import Block, Experts, LatentAttention, Norm, Rope, Spec, YarnScaling

GGUF_SCORINGS = GGUF_SOFTMAX, GGUF_SIGMOID = parts.GGUF_SOFTMAX, parts.GGUF_SIGMOID


def _rope_and_gain(settings: Settings, pairing: Pairing, parameters: Settings | None) -> tuple[Rope, float]:
    """Rope, and YaRN's gain on all channels of both q and k, which belongs in the softmax scale."""
    if not settings.gguf:
        parameters = parameters or rope_parameters(settings)
        size = settings.whole("qk_rope_head_dim", most=parts.WIDEST_HEAD)
        rope = read_rope(settings, size, pairing=pairing, parameters=parameters)
        strength = parameters.number("mscale_all_dim", 0.0, zero=True)
        return rope, yarn_gain(rope.scaling.factor, strength) if isinstance(rope.scaling, YarnScaling) else 1.0
    rope = read_rope(settings, settings.whole("rope.dimension_count", most=parts.WIDEST_HEAD), pairing=pairing)
    strength = 10 * settings.number("rope.scaling.yarn_log_multiplier", 0.0, zero=True)  # stored times 0.1
    if not isinstance(rope.scaling, YarnScaling) or not strength:
        return rope, 1.0
    settings.note("GGUF stores one YaRN multiplier; mscale is taken to equal mscale_all_dim, as in llama.cpp")
    factor = rope.scaling.factor
    return replace(rope, gain=rope.gain / yarn_gain(factor)), yarn_gain(factor, strength)


def latent_attention(
    settings: Settings, pairing: Pairing = "neighbours", parameters: Settings | None = None
) -> LatentAttention:
    """`parameters` are rope's, if not the usual ones."""
    heads, rank = settings.whole("num_attention_heads"), settings.whole("kv_lora_rank")
    rope, gain = _rope_and_gain(settings, pairing, parameters)
    if settings.gguf:
        absorbed = settings.given("attention.key_length_mla")  # older files have a key and a value for each head
        suffix = "_mla" if absorbed else ""
        plain_dim = settings.whole(f"attention.key_length{suffix}", least=rope.dims + 1) - rope.dims
        value_dim = settings.whole(f"attention.value_length{suffix}")
        settings.expect("num_key_value_heads", 1, heads)
        if absorbed:
            settings.expect("head_dim", rank + rope.dims)
            settings.expect("attention.value_length", rank)
    else:
        plain_dim, value_dim = settings.whole("qk_nope_head_dim"), settings.whole("v_head_dim")
        settings.expect("num_key_value_heads", heads)
        settings.ignore("head_dim", "qk_head_dim")  # transformers derives both again
    # transformers leaves the latents' norms at their default epsilon, whatever the config says.
    norm = parts.norm(settings) if settings.gguf else Norm(1e-6)
    scale = gain**2 * (plain_dim + rope.dims) ** -0.5
    query_rank, bias = settings.optional_whole("q_lora_rank"), settings.flag("attention_bias")
    return LatentAttention(heads, query_rank, rank, plain_dim, value_dim, scale, rope, norm, bias)


def with_shared(settings: Settings, layer: int) -> Experts:
    """Routed experts with their scale, and the shared ones."""
    return parts.with_shared(settings, layer, parts.experts(settings, layer, scale=parts.routed_scale(settings)))


def biased_experts(settings: Settings, layer: int, gguf_scoring: int = GGUF_SOFTMAX) -> Experts:
    settings.expect("scoring_func", "sigmoid")
    settings.expect("topk_method", "noaux_tc")
    scoring = settings.choice("expert_gating_func", GGUF_SCORINGS, gguf_scoring) if settings.gguf else GGUF_SIGMOID
    sigmoid = scoring == GGUF_SIGMOID
    routed = replace(
        with_shared(settings, layer),
        scoring="sigmoid" if sigmoid else "softmax",
        normalise=settings.flag("norm_topk_prob"),
        selection_bias=not settings.gguf or f"blk.{layer}.exp_probs_b.bias" in settings.tensors,
    )
    routed = parts.with_groups(settings, routed, scored_by=2)
    if routed.groups and not sigmoid:
        settings.note("GGUF does not say how a group of experts is scored; by its best two, as in llama.cpp")
    return routed


def blocks(settings: Settings, mixer: Layer, experts: parts.OfLayer) -> list[Block]:
    """The first few layers are dense."""
    settings.expect("moe_layer_freq", 1)
    settings.ignore("intermediate_size")
    leading, norm = settings.whole("first_k_dense_replace", 0, least=0), parts.norm(settings)
    routed = [experts(settings, layer) for layer in settings.layers]
    dense = [parts.dense(settings, layer) for layer in settings.layers[:leading]]
    return [Block(mixer, feed_forward, norm) for feed_forward in (*dense, *routed[leading:])]


def attention(settings: Settings, parameters: Settings | None = None) -> LatentAttention:
    return latent_attention(settings, "neighbours" if settings.flag("rope_interleave", True) else "halves", parameters)


def _unstated_scoring(settings: Settings) -> int:
    if "exp_probs_b.bias" not in settings.block_tensors or settings.given("expert_gating_func"):
        return GGUF_SOFTMAX
    settings.note(
        "the file has no expert_gating_func; it is the sigmoid, as in every release with a selection bias. "
        "llama.cpp assumes that only at the size of GLM-4.7-Flash"
    )
    return GGUF_SIGMOID


def draft_layers(mixer: Callable[[Settings], Layer], gguf_scoring: int | None = GGUF_SIGMOID) -> DraftLayers:
    """They always have experts."""

    def block(settings: Settings, layer: int) -> Block:
        experts = biased_experts(settings, layer, gguf_scoring or _unstated_scoring(settings))
        return Block(mixer(settings), experts, parts.norm(settings))

    return DraftLayers(block)


def describe(settings: Settings) -> Spec:
    mixer, unstated = attention(settings), _unstated_scoring(settings)
    if settings.gguf and not settings.optional_whole("expert_count"):
        settings.ignore("first_k_dense_replace", "moe_intermediate_size", "n_shared_experts")
        return llama.decoder(settings, "youtu", mixer)
    version_2 = settings.gguf and settings.choice("expert_gating_func", GGUF_SCORINGS, unstated) != GGUF_SIGMOID
    described = blocks(settings, mixer, partial(biased_experts, gguf_scoring=unstated))
    return parts.decoder(settings, "deepseek_v2" if version_2 else "deepseek_v3", described)


COMMON_DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
DEFAULTS = COMMON_DEFAULTS | {
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
MODEL_TYPES = ("deepseek_v3", "kimi_k2", "kimi_k25")
FRAME = Frame(saved_layers="blocks")  # in Kimi K2.5
FAMILY = Family(
    "deepseek_v3",
    describe,
    MODEL_TYPES,
    ("deepseek2",),
    DEFAULTS,
    wrapper_ties_head=True,
    frame=FRAME,
    drafts=draft_layers(attention, None),
    text_type="deepseek_v3",
)
