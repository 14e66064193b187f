"""Falcon-H1: attention beside Mamba-2 in every block, and fourteen multipliers, which GGUF folds into the weights."""

from dataclasses import replace
from typing import Any

from jaxref.architectures import Family, Frame, Names, Settings, names, parts
from jaxref.architectures.families import granitemoehybrid, mamba2
from jaxref.spec import Attention, Block, Mamba, Norm, Spec, Sublayer

KEYS = granitemoehybrid.KEYS._replace(output_bias="projectors_bias")


def _multipliers(settings: Settings, key: str, count: int) -> tuple[float, ...] | None:
    values = settings.numbers(key, count) if settings.given(key) else None
    return None if values == (1.0,) * count else values


def _mamba(settings: Settings, norm: Norm) -> Mamba:
    normed = parts.has(settings, "mamba_rms_norm", "ssm_norm.weight")
    if settings.gguf:
        return mamba2.mamba(settings, KEYS, norm if normed else None)
    expanded = settings.whole("mamba_expand") * settings.whole("hidden_size")
    return replace(
        mamba2.mamba(settings, KEYS, norm if normed else None, settings.whole("mamba_d_ssm", expanded)),
        norm_before_gate=settings.flag("mamba_norm_before_gate") and normed,
        multipliers=_multipliers(settings, "ssm_multipliers", 5),
    )


def describe(settings: Settings) -> Spec:
    def multiplier(name: str) -> float:
        return 1.0 if settings.gguf else settings.number(f"{name}_multiplier", 1.0)

    settings.ignore("mamba_chunk_size", "num_logits_to_keep", "mlp_expansion_factor", "time_step_min", "time_step_max")
    settings.expect("mamba_use_mlp", True)
    norm, attention = parts.norm(settings), parts.attention(settings, key_scale=multiplier("key"))

    def mixer(name: str, layer: Attention | Mamba, key: str, **more: Any) -> Sublayer:
        return Sublayer.of(
            name, layer, norm, input_scale=multiplier(f"{key}_in"), scale=multiplier(f"{key}_out"), **more
        )

    mixers = (
        mixer("mixer", attention, "attention", after="with_mixer"),
        mixer("ssm", _mamba(settings, norm), "ssm", after="middle", beside="same_input"),
    )
    multipliers = _multipliers(settings, "mlp_multipliers", 2)
    dense = (replace(parts.dense(settings, layer), multipliers=multipliers) for layer in settings.layers)  # type: ignore[arg-type]
    blocks = (Block(None, each, norm, sublayers=mixers) for each in dense)
    return parts.decoder(settings, "falcon_h1", blocks, multiplier("embedding"), divisor=1 / multiplier("lm_head"))


def tensor_names(block: Block) -> Names:
    own = names.weights(ffn_norm="pre_ff_layernorm") | names.feed_forward("feed_forward.{}_proj.weight")
    return own | mamba2.mamba_names("mamba", block.sublayers[1].layer, "ssm_")


def gguf_names(block: Block) -> Names:
    return names.combined({"ffn_norm": ["ffn_norm"]}, mamba2.mamba_gguf_names(block.sublayers[1].layer, "ssm_"))


FRAME = Frame(names=names.weights(norm="final_layernorm"))
DEFAULTS = granitemoehybrid.MAMBA_DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "num_key_value_heads": 8,
    "mamba_d_ssm": 1024,
    "mamba_norm_before_gate": True,
}
FAMILY = Family(
    "falcon_h1",
    describe,
    ("falcon_h1",),
    ("falcon-h1",),
    DEFAULTS,
    tensor_names,
    gguf_names,
    frame=FRAME,
    gguf_scales_weights=True,
)
