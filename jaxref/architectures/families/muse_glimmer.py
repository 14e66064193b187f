"""Muse Glimmer: a norm on the embedding, unit q and k, gated attention, and layers without rope."""

from collections.abc import Iterator
from dataclasses import replace

from jaxref.architectures import Family, Media, Settings, parts
from jaxref.spec import Attention, Block, HeadGate, Norm, Spec


def mixers(settings: Settings, gate: HeadGate, base: float = 1e4) -> Iterator[Attention]:
    rope, last = parts.reordered_rope(settings, base), len(settings.layers) - 1
    mixer = parts.attention(settings, rope, qk_norm="head", gate=gate)
    if settings.gguf:  # the converter makes gains of the queries' factor
        settings.expect("rope.freq_base_swa", rope.base)
        own = parts.rope_in_windows(mixer, parts.alternating_windows(settings, 4))
        yield from (replace(each, paired_rows=not each.rope) for each in own)
        return
    mixer = replace(
        mixer, scale=mixer.scale * settings.number("qk_scale_factor"), norm=replace(parts.norm(settings), gains=None)
    )
    bases = settings.layer_numbers("layer_rope_theta") or [rope.base * bool((last - at) % 4) for at in settings.layers]
    if set(bases) - {0, rope.base}:
        settings.dispute("layer_rope_theta", f"gives rope_theta, {rope.base}, to every layer whose entry is not 0")
    for window, own_base in zip(parts.windows(settings, lambda layer: bool((last - layer) % 4)), bases, strict=True):
        yield replace(mixer, window=window, rope=rope if own_base else None)


def output_norm(settings: Settings) -> Norm:
    return replace(parts.norm(settings, zero_centred=True), epsilon=settings.number("post_norm_eps", 1e-8, zero=True))


def decoder(settings: Settings, family: str, blocks: list[Block]) -> Spec:
    """Unlike the others, the last norm's gains are stored whole."""
    divisor, softcap = 1 / settings.number("output_multiplier"), settings.optional_number("final_logit_softcapping")
    spec, norm = parts.decoder(settings, family, blocks, divisor=divisor, softcap=softcap), parts.norm(settings)
    return replace(spec, head=replace(spec.head, norm=norm), embedding_epsilon=norm.epsilon)


def describe(settings: Settings) -> Spec:
    norm = parts.norm(settings, zero_centred=True)
    blocks = parts.blocks(
        settings, mixers(settings, HeadGate("channel")), parts.dense, norm, output_norm=output_norm(settings)
    )
    return decoder(settings, "muse_glimmer", blocks)


DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "sliding_window": 2048,
    "final_logit_softcapping": 20.0,
    "qk_scale_factor": 3.87,
    "output_multiplier": 0.19611613513818404,
}
PLACEHOLDERS = {"image": 200092, "video": 200091}
FAMILY = Family(
    "muse_glimmer",
    describe,
    ("muse_glimmer_text", "muse_glimmer"),
    ("muse-glimmer",),
    DEFAULTS,
    spellings={"hidden_act": "hidden_activation"},
    text_class="MuseGlimmerForConditionalGeneration",
    media=Media(PLACEHOLDERS, lambda text: 0),
)
