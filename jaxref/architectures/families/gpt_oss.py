"""gpt-oss: attention sinks, biases everywhere, and experts with a clamped SwiGLU."""

from dataclasses import replace

from jaxref.architectures import Family, Names, Settings, Stored, names, parts
from jaxref.architectures.rope_settings import merged_rope, read_rope
from jaxref.spec import Block, ClampedSwiglu, Experts, FeedForward, Spec

DEFAULT_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def describe(settings: Settings) -> Spec:
    settings.ignore("initial_context_length")
    parameters = None
    if not (settings.gguf or settings.given("rope_scaling") or settings.given("rope_parameters")):
        top_level = {"rope_theta": settings.raw("rope_theta")}
        parameters = merged_rope(settings, ("rope_parameters.", DEFAULT_YARN), ("", top_level))
    rope = read_rope(settings, parts.head_dim(settings), base=150000.0, parameters=parameters)
    mixer, norm = parts.attention(settings, rope, sinks=True), parts.norm(settings)
    swiglu = ClampedSwiglu(settings.number("swiglu_alpha", 1.702), settings.number("swiglu_limit", 7.0))

    def experts(layer: int) -> Experts:
        routed = parts.experts(settings, layer, "moe_intermediate_size" if settings.gguf else "intermediate_size")
        key = "num_experts_per_tok"
        settings.yields_to("experts_per_token", key, routed.chosen, by_default=not settings.given(key))
        return replace(routed, router_bias=True, expert=FeedForward(routed.expert.hidden, swiglu, bias=True))

    windows = parts.alternating_windows(settings, 2)
    blocks = (Block(replace(mixer, window=window), experts(layer), norm) for layer, window in enumerate(windows))
    return parts.decoder(settings, "gpt_oss", blocks)


def tensor_names(block: Block) -> Names:
    return names.combined(
        names.weights(router="mlp.router"),
        names.fused_gate_up("mlp.experts.gate_up_proj", block, "expert_", interleaved=True, transposed=True),
        names.fused_gate_up("mlp.experts.gate_up_proj_blocks", block, "expert_", interleaved=True),
        {"expert_down": [Stored("mlp.experts.down_proj", transposed=True), "mlp.experts.down_proj_blocks"]},
    )


def gguf_names(block: Block) -> Names:
    """Ollama's names. Its fused experts keep the checkpoint's alternating rows."""
    fused = names.fused_gate_up("ffn_gate_up_exps.weight", block, "expert_", interleaved=True)
    split = names.feed_forward("ffn_{}_exps.weight", "expert_")
    return names.combined(split, fused) | {
        "output": ["attn_output.weight", "attn_out.weight"],
        "sinks": ["attn_sinks.weight", "attn_sinks"],
    }


DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "attention_bias": True,
    "num_experts_per_tok": 4,
}
FAMILY = Family("gpt_oss", describe, ("gpt_oss",), ("gpt-oss", "gptoss"), DEFAULTS, tensor_names, gguf_names)
