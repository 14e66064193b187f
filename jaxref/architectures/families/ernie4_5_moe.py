"""ERNIE 4.5's mixtures: softmax routing with a selection bias, and shared experts."""

from dataclasses import replace

from jaxref.architectures import Family, Names, Settings, Stored, parts
from jaxref.architectures.families import ernie4_5, llama
from jaxref.layers.declaration import Layer
from jaxref.spec import Block, Experts, Spec


def _experts(settings: Settings, layer: int) -> Experts:
    routed = parts.experts(
        settings, layer, selection_bias=True, least_sum=settings.number("moe_norm_min", 1e-12, zero=True)
    )
    if settings.gguf and "exp_probs_b.bias" not in settings.block_tensors:
        routed = replace(routed, selection_bias=False)
    return parts.with_shared(settings, layer, routed, bias=parts.has(settings, "attention_bias", "ffn_up_shexp.bias"))


def describe(settings: Settings) -> Spec:
    first = settings.whole("first_k_dense_replace", 0, least=0)
    step = settings.whole("interleave_moe_layer_step" if settings.gguf else "moe_layer_interval", 1)
    last = settings.whole("moe_layer_end_index", -1, least=-1) % (1 << 31)
    routed = [_experts(settings, layer) for layer in settings.layers]

    def feed_forward(settings: Settings, layer: int) -> Layer:
        is_routed = (
            parts.has_router(settings, layer) if settings.gguf else first <= layer <= last and (layer + 1) % step == 0
        )
        return routed[layer] if is_routed else ernie4_5.dense(settings, layer)

    settings.ignore("intermediate_size")
    spec = llama.decoder(settings, "ernie4_5_moe", ernie4_5.attention(settings), feed_forward)
    biased = "output.bias" in settings.tensors if settings.gguf else settings.flag("attention_bias")
    return replace(spec, head=replace(spec.head, bias=biased))


def tensor_names(block: Block) -> Names:
    if not isinstance(routed := block.feed_forward, Experts):
        return {}
    modules = "mlp.moe_statics", "mlp.gate.moe_statics"
    return {"selection_bias": [Stored(f"{each}.e_score_correction_bias", shape=(1, routed.count)) for each in modules]}


def gguf_names(block: Block) -> Names:
    shape = 1, getattr(block.feed_forward, "count", 0)
    return {"selection_bias": [Stored("exp_probs_b.bias", shape=shape, squeezable=True)]}


DEFAULTS = ernie4_5.COMMON_DEFAULTS | {
    "num_key_value_heads": 4,
    "num_experts_per_tok": 6,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
}
SPELLINGS = {
    "attention_bias": "use_bias",
    "num_experts": "moe_num_experts",
    "num_experts_per_tok": "moe_k",
    "n_shared_experts": "moe_num_shared_experts",
    "first_k_dense_replace": "moe_layer_start_index",
}
FAMILY = Family(
    "ernie4_5_moe",
    describe,
    ("ernie4_5_moe",),
    ("ernie4_5-moe",),
    DEFAULTS,
    tensor_names,
    gguf_names,
    spellings=SPELLINGS,
    pairs_neighbours=True,
    fixed={**ernie4_5.FAMILY.fixed, "moe_use_aux_free": True, "moe_gate_act": "softmax"},
    harmless=(*ernie4_5.FAMILY.harmless, "moe_capacity", "moe_gate", "multi_token_pred_lambda"),
)
