"""The text half of Qwen3-VL's mixtures of experts."""

from dataclasses import replace
from functools import partial

from jaxref.architectures import Family, Names, Settings, Stored, names
from jaxref.architectures.families import qwen2_moe, qwen3_vl
from jaxref.spec import Block, Spec


def describe(settings: Settings) -> Spec:
    settings.expect("norm_topk_prob", True)
    return qwen3_vl.decoder(settings, "qwen3_vl_moe", partial(qwen2_moe.feed_forward, shared=False))


def tensor_names(block: Block) -> Names:
    """The releases store their stacks of experts transposed, and transformers tells that by the shape."""
    stacks = names.fused_gate_up("mlp.experts.gate_up_proj", block, "expert_")
    stacks["expert_down"] = [Stored("mlp.experts.down_proj")]
    return {role: [replace(at, maybe_transposed=True)] for role, (at,) in stacks.items() if isinstance(at, Stored)}


MODEL_TYPES = ("qwen3_vl_moe_text", "qwen3_vl_moe")
DEFAULTS = qwen3_vl.COMMON_DEFAULTS | {
    "norm_topk_prob": True,
    "num_key_value_heads": 16,
    "num_experts_per_tok": 4,
    "tie_word_embeddings": True,
}
FAMILY = Family("qwen3_vl_moe", describe, MODEL_TYPES, ("qwen3vlmoe",), DEFAULTS, tensor_names, text_type="qwen3_moe")
