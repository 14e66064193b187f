"""LFM2 with experts after its first few layers, routed by sigmoids."""

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.architectures.families import deepseek_v3, lfm2
from jaxref.layers.declaration import Layer
from jaxref.spec import Block, Spec


def _feed_forward(settings: Settings, layer: int) -> Layer:
    settings.expect("expert_gating_func", deepseek_v3.GGUF_SIGMOID)
    settings.ignore("intermediate_size")
    routed = parts.experts(
        settings,
        layer,
        scoring="sigmoid",
        normalise=settings.flag("norm_topk_prob", True),
        scale=parts.routed_scale(settings),
        selection_bias=parts.has(settings, "use_expert_bias", "exp_probs_b.bias"),
        epsilon=1e-6,
    )
    leading = settings.whole("first_k_dense_replace" if settings.gguf else "num_dense_layers", 0, least=0)
    return parts.dense(settings, layer) if layer < leading else routed


def describe(settings: Settings) -> Spec:
    return parts.decoder(settings, "lfm2_moe", lfm2.blocks(settings, _feed_forward))


def tensor_names(block: Block) -> Names:
    by_expert = {f"expert_{role}": f"feed_forward.experts.{{expert}}.{name}" for role, name in lfm2.MATRICES.items()}
    return names.combined(
        lfm2.tensor_names(block),
        names.weights(router="feed_forward.gate", **by_expert),
        names.fused_gate_up("feed_forward.experts.gate_up_proj", block, "expert_"),
        {"expert_down": ["feed_forward.experts.down_proj"], "selection_bias": ["feed_forward.expert_bias"]},
    )


DEFAULTS = lfm2.COMMON_DEFAULTS | {"num_dense_layers": 2, "num_experts_per_tok": 4, "use_expert_bias": True}
FAMILY = Family(
    "lfm2_moe",
    describe,
    ("lfm2_moe",),
    ("lfm2moe",),
    DEFAULTS,
    tensor_names,
    lfm2.gguf_names,
    frame=lfm2.FRAME,
    spellings=lfm2.SPELLINGS,
)
