"""Command R and Aya: attention beside the feed-forward layer, perhaps with a LayerNorm for each head of q and k."""

from functools import partial

from jaxref.architectures import Family, Settings, names, parts
from jaxref.architectures.families import cohere2
from jaxref.spec import Spec


def describe(settings: Settings) -> Spec:
    qk_norm = "each_head" if parts.has(settings, "use_qk_norm", "attn_q_norm.weight") else None
    mixer = parts.attention(settings, parts.rope(settings, 5e5, "neighbours"), qk_norm=qk_norm)
    return cohere2.decoder(
        settings, "cohere", [mixer] * len(settings.layers), parts.dense, parts.layer_norm(settings, bias=False)
    )


FAMILY = Family(
    "cohere",
    describe,
    ("cohere",),
    ("command-r",),
    {key: value for key, value in cohere2.DEFAULTS.items() if key != "sliding_window"},
    partial(names.gains_by_head, "self_attn.{}_norm.weight"),
    partial(names.gains_by_head, "attn_{}_norm.weight"),
    pairs_neighbours=True,
    wrappers=("aya_vision",),
    wrapper_ties_head=True,
)
