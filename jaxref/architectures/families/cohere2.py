"""Command R7B and Command A: attention beside the feed-forward layer, and rope in the sliding layers only."""

from collections.abc import Iterable

from jaxref.architectures import Family, Settings, parts
from jaxref.spec import Attention, Norm, Spec

# The releases state these, and transformers knows no other value.
FIXED = {
    "order_of_interleaved_layers": "local_attn_first",
    "position_embedding_type": "rope_gptj",
    "rotary_pct": 1,
    "use_gated_activation": True,
    "use_parallel_block": True,
    "use_qk_norm": False,
}
HARMLESS = "layer_switch", "_sliding_window_pattern", "use_embedding_sharing", "use_parallel_embedding"


def decoder(
    settings: Settings, family: str, mixers: Iterable[Attention], feed_forward: parts.OfLayer, norm: Norm
) -> Spec:
    blocks = parts.blocks(settings, mixers, feed_forward, norm, beside="same_input")
    # In GGUF a scale of 0 means none.
    scale = (settings.optional_number("logit_scale") or 1.0) if settings.gguf else settings.number("logit_scale")
    return parts.decoder(settings, family, blocks, divisor=1 / scale)


def describe(settings: Settings) -> Spec:
    if not (settings.given("sliding_window_pattern") or settings.given("layer_types")):
        settings.yields_to("layer_switch", "sliding_window_pattern", 4, by_default=True)
    mixer = parts.attention(settings, parts.rope(settings, pairing="neighbours"))
    mixers = parts.rope_in_windows(
        mixer, parts.alternating_windows(settings, settings.whole("sliding_window_pattern", 4))
    )
    return decoder(settings, "cohere2", mixers, parts.dense, parts.layer_norm(settings, bias=False))


DEFAULTS = {
    "layer_norm_eps": 1e-5,
    "logit_scale": 0.0625,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
FAMILY = Family(
    "cohere2",
    describe,
    ("cohere2", "aya_vision"),
    ("cohere2",),
    DEFAULTS,
    pairs_neighbours=True,
    fixed=FIXED,
    harmless=HARMLESS,
    wrapper_ties_head=True,
)
