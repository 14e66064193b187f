"""GLM-4.7-Flash: DeepSeek-V3, with a list of the layers that are dense. In GGUF it is DeepSeek-V3."""

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import deepseek_v3
from jaxref.spec import Block, Spec

DENSE, SPARSE = "dense", "sparse"


def describe(settings: Settings) -> Spec:
    settings.expect("head_dim", settings.whole("qk_rope_head_dim"))  # to transformers, another name for it
    settings.expect("moe_layer_freq", 1)
    settings.ignore("intermediate_size")
    types = settings.layer_types((DENSE, SPARSE), lambda layer: SPARSE if layer else DENSE, "mlp_layer_types")
    leading = [*types, SPARSE].index(SPARSE)
    name = "the number of leading dense layers in mlp_layer_types"
    settings.yields_to("first_k_dense_replace", name, leading, by_default=not settings.given("mlp_layer_types"))
    mixer = deepseek_v3.attention(settings)
    routed, norm = [deepseek_v3.biased_experts(settings, layer) for layer in settings.layers], parts.norm(settings)
    feed_forwards = (routed[at] if kind == SPARSE else parts.dense(settings, at) for at, kind in enumerate(types))
    return parts.decoder(settings, "glm4_moe_lite", (Block(mixer, each, norm) for each in feed_forwards))


DEFAULTS = deepseek_v3.COMMON_DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202752,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
    "num_nextn_predict_layers": 1,
}
FAMILY = Family("glm4_moe_lite", describe, ("glm4_moe_lite",), defaults=DEFAULTS, drafts=deepseek_v3.FAMILY.drafts)
