"""Hunyuan-A13B: softmax experts, beside a shared one of the same size."""

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.architectures.families import hunyuan_v1_dense, llama
from jaxref.spec import Block, Experts, Spec


def _experts(settings: Settings, layer: int) -> Experts:
    """A release lists its counts for each layer."""
    chosen = settings.of_layer("num_experts_per_tok", layer)
    routed = parts.experts(
        settings.replacing(num_experts_per_tok=chosen),
        layer,
        "moe_intermediate_size" if settings.gguf else "intermediate_size",
    )
    return parts.with_shared(settings, layer, routed, routed.expert.hidden)


def describe(settings: Settings) -> Spec:
    if not settings.gguf:
        widths = [settings.of_layer("intermediate_size", layer) for layer in settings.layers]
        settings.expect("moe_intermediate_size", widths, settings.raw("intermediate_size"))
        settings.expect("num_shared_expert", [1] * len(widths), 1)
    return llama.decoder(settings, "hunyuan_v1_moe", hunyuan_v1_dense.attention(settings), _experts)


def tensor_names(block: Block) -> Names:
    shared = names.feed_forward("mlp.shared_mlp.{}_proj.weight", "shared_")
    return hunyuan_v1_dense.tensor_names(block) | shared | names.weights(router="mlp.gate.wg")


FIXED = {
    "use_mixed_mlp_moe": True,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1,
    "moe_layer_num_skipped": 0,
    "group_limited_greedy": False,
    "moe_drop_tokens": False,
}
FAMILY = Family(
    "hunyuan_v1_moe",
    describe,
    ("hunyuan_v1_moe",),
    ("hunyuan-moe",),
    hunyuan_v1_dense.DEFAULTS | {"num_experts_per_tok": 1},
    tensor_names,
    spellings={"num_experts_per_tok": "moe_topk"},
    fixed=hunyuan_v1_dense.FIXED | FIXED,
    harmless=(*hunyuan_v1_dense.HARMLESS, "moe_random_routing_dropped_token"),
)
