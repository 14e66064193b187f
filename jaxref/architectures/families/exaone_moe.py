"""K-EXAONE: EXAONE 4's attention and DeepSeek-V3's experts, with the usual norms."""

from functools import partial

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import deepseek_v3, exaone4
from jaxref.spec import Experts, Spec


def describe(settings: Settings) -> Spec:
    mixers = exaone4.mixers(settings)
    feed_forward = parts.dense_or_routed(settings, partial(deepseek_v3.biased_experts, gguf_scoring=parts.GGUF_SIGMOID))
    blocks = parts.blocks(settings, mixers, feed_forward, parts.norm(settings))
    settings.expect("sliding_windows", [mixer.window or 0 for mixer in mixers])
    settings.expect("is_moe_layer", [isinstance(block.feed_forward, Experts) for block in blocks])
    return parts.decoder(settings, "exaone_moe", blocks)


DEFAULTS = exaone4.DEFAULTS | {
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
FAMILY = Family(
    "exaone_moe",
    describe,
    ("exaone_moe",),
    ("exaone-moe",),
    DEFAULTS,
    lambda block: {"selection_bias": ["mlp.e_score_correction_bias"]},
    spellings={"n_shared_experts": "num_shared_experts"},
    fixed=exaone4.FAMILY.fixed,
    harmless=exaone4.OF_DRAFT_LAYERS,
)
