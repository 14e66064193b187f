"""MiniCPM3: dense layers with latent attention, and three multipliers."""

import math

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import deepseek_v3
from jaxref.spec import LatentAttention, Spec


def _attention(settings: Settings) -> LatentAttention:
    heads = settings.whole("num_attention_heads", most=parts.MOST_HEADS)
    share = settings.whole("hidden_size") // heads
    if not settings.gguf:
        return deepseek_v3.latent_attention(
            settings.replacing(v_head_dim=settings.whole("v_head_dim", share)), "halves"
        )
    stated = {"attention.value_length": settings.whole("attention.value_length", share)}
    return deepseek_v3.latent_attention(settings.replacing(**stated), "halves")


def describe(settings: Settings) -> Spec:
    width, layers = settings.whole("hidden_size"), len(settings.layers)
    if settings.gguf:
        settings.note(
            "GGUF does not store rope's base or the three multipliers; they are the release's, as in llama.cpp"
        )
        settings = settings.replacing(**MULTIPLIERS)
    scale = settings.number("scale_depth", math.sqrt(layers)) / math.sqrt(layers)
    blocks = parts.blocks(settings, [_attention(settings)] * layers, parts.dense, parts.norm(settings), scale=scale)
    divisor = width / settings.number("dim_model_base", width)
    return parts.decoder(settings, "minicpm3", blocks, settings.number("scale_emb"), divisor=divisor)


MULTIPLIERS = {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256}
DEFAULTS = MULTIPLIERS | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 32768,
    "kv_lora_rank": 256,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "tie_word_embeddings": True,
}
FAMILY = Family("minicpm3", describe, ("minicpm3",), ("minicpm3",), DEFAULTS)
