"""DeepSeek-V2: latent attention, and softmax routing, in groups or not."""

from dataclasses import replace

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import deepseek_v3
from jaxref.spec import Experts, Spec


def _experts(settings: Settings, layer: int) -> Experts:
    settings.expect("scoring_func", "softmax")
    settings.ignore("n_group", "topk_group")
    if settings.flag("norm_topk_prob"):
        settings.dispute("norm_topk_prob")
    routed = replace(deepseek_v3.with_shared(settings, layer), normalise=False)
    if routed.shared:
        routed = replace(routed, shared=replace(routed.shared, bias=settings.flag("mlp_bias")))
    grouped = settings.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") != "greedy"
    return parts.with_groups(settings, routed, scored_by=1) if grouped else routed


def describe(settings: Settings) -> Spec:
    blocks = deepseek_v3.blocks(settings, deepseek_v3.latent_attention(settings), _experts)
    return parts.decoder(settings, "deepseek_v2", blocks)


DEFAULTS = deepseek_v3.COMMON_DEFAULTS | {"max_position_embeddings": 2048, "n_shared_experts": 2}
FAMILY = Family("deepseek_v2", describe, ("deepseek_v2",), defaults=DEFAULTS)
