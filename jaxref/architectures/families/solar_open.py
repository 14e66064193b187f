"""Solar Open: GLM-4.5 with experts in every layer, and no norms of q and k. In GGUF it is GLM-4.5."""

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import deepseek_v3, glm4_moe, llama
from jaxref.spec import Spec


def describe(settings: Settings) -> Spec:
    mixer = parts.attention(settings, parts.rope(settings, 1e6), output_bias=False)
    return llama.decoder(settings, "solar_open", mixer, deepseek_v3.biased_experts)


FAMILY = Family(
    "solar_open",
    describe,
    ("solar_open",),
    defaults=glm4_moe.DEFAULTS | {"head_dim": 128, "first_k_dense_replace": 0, "num_nextn_predict_layers": 0},
    fixed={"first_k_dense_replace": 0, "use_qk_norm": False},
    harmless=("intermediate_size",),
)
