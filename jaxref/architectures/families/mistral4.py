"""Mistral Small 4: DeepSeek-V3 with softmax routing, and with Ministral 3's queries, which grow with their position."""

from dataclasses import replace

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.architectures.families import deepseek_v3, ministral3
from jaxref.architectures.rope_settings import rope_parameters
from jaxref.spec import Block, Experts, LatentAttention, Spec


def _attention(settings: Settings) -> LatentAttention:
    if settings.gguf:
        if not settings.given("attention.temperature_scale"):
            settings.note(
                "the file does not say that queries grow with their position, so they do not, as in llama.cpp. "
                "The release's attention.temperature_scale is 0.1"
            )
        return replace(deepseek_v3.attention(settings), temperature=ministral3.gguf_temperature(settings))
    parameters, turning = rope_parameters(settings), settings.whole("qk_rope_head_dim")
    # transformers counts the channels that turn as a part of the whole head.
    parameters.expect("partial_rotary_factor", turning / (turning + settings.whole("qk_nope_head_dim")))
    mixer = deepseek_v3.attention(settings, parameters.without("partial_rotary_factor"))
    return replace(mixer, temperature=ministral3.temperature(parameters, settings.whole("max_position_embeddings")))


def _experts(settings: Settings, layer: int) -> Experts:
    settings.expect("expert_gating_func", parts.GGUF_SOFTMAX)
    routed = replace(deepseek_v3.with_shared(settings, layer), normalise=settings.flag("norm_topk_prob"))
    return parts.with_groups(settings, routed, scored_by=2)


def describe(settings: Settings) -> Spec:
    return parts.decoder(settings, "mistral4", deepseek_v3.blocks(settings, _attention(settings), _experts))


def tensor_names(block: Block) -> Names:
    return names.fused_gate_up("mlp.experts.gate_up_proj", block, "expert_") | {
        "expert_down": ["mlp.experts.down_proj"]
    }


DEFAULTS = deepseek_v3.COMMON_DEFAULTS | {
    "max_position_embeddings": 1048576,
    "kv_lora_rank": 256,
    "q_lora_rank": 1024,
    "qk_nope_head_dim": 64,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 128.0,
        "original_max_position_embeddings": 8192,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
FAMILY = Family(
    "mistral4",
    describe,
    ("mistral4",),
    ("mistral4",),
    DEFAULTS,
    tensor_names,
    wrapper_ties_head=True,
    wrappers=("mistral3",),
    fixed={"mlp_bias": False},
)
