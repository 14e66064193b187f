"""GLM-4.5: DeepSeek-V3's experts behind ordinary attention with partial rope."""

from functools import partial

from jaxref.architectures import Family, Settings, parts, read_rope
from jaxref.architectures.families import deepseek_v3
from jaxref.spec import Attention, Spec


def attention(settings: Settings) -> Attention:
    rope = read_rope(settings, parts.head_dim(settings), fraction=0.5)
    qk_norm = "head" if parts.has(settings, "use_qk_norm", "attn_q_norm.weight") else None
    return parts.attention(settings, rope, qk_norm=qk_norm, output_bias=False)


def describe(settings: Settings) -> Spec:
    experts = partial(deepseek_v3.biased_experts, gguf_scoring=deepseek_v3.GGUF_SIGMOID)
    return parts.decoder(settings, "glm4_moe", deepseek_v3.blocks(settings, attention(settings), experts))


DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
}
FAMILY = Family("glm4_moe", describe, ("glm4_moe",), ("glm4moe",), DEFAULTS, drafts=deepseek_v3.draft_layers(attention))
