"""Command R7B and Command A: attention beside the feed-forward layer, and rope in the sliding layers only."""

from dataclasses import replace

from jaxref.architectures import Family, Settings, parts, read_rope
from jaxref.spec import Spec

# The releases state these, and transformers knows no other value.
FIXED = {
    "order_of_interleaved_layers": "local_attn_first",
    "position_embedding_type": "rope_gptj",
    "rotary_pct": 1,
    "use_gated_activation": True,
    "use_parallel_block": True,
    "use_qk_norm": False,
}


def describe(settings: Settings) -> Spec:
    for key, value in FIXED.items():
        settings.expect(key, value)
    settings.ignore("layer_switch", "_sliding_window_pattern", "use_embedding_sharing", "use_parallel_embedding")
    if not (settings.given("sliding_window_pattern") or settings.given("layer_types")):
        settings.yields_to("layer_switch", "sliding_window_pattern", 4, by_default=True)
    sliding = parts.attention(settings, read_rope(settings, parts.head_dim(settings), pairing="neighbours"))
    windows = parts.alternating_windows(settings, settings.whole("sliding_window_pattern", 4))
    mixers = (replace(sliding, window=window) if window else replace(sliding, rope=None) for window in windows)
    norm = parts.layer_norm(settings, bias=False)
    blocks = parts.blocks(settings, mixers, parts.dense, norm, beside="same_input")
    # In GGUF a scale of 0 means none.
    scale = (settings.optional_number("logit_scale") or 1.0) if settings.gguf else settings.number("logit_scale")
    return parts.decoder(settings, "cohere2", blocks, divisor=1 / scale)


DEFAULTS = {
    "layer_norm_eps": 1e-5,
    "logit_scale": 0.0625,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
FAMILY = Family("cohere2", describe, ("cohere2",), ("cohere2",), DEFAULTS, pairs_neighbours=True)
