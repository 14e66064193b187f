"""Gemma 3n: AltUp's streams, a low-rank branch beside attention, sparse gates, and what Gemma 4 shares among layers."""

import math
from dataclasses import replace
from statistics import NormalDist

from jaxref.architectures import Family, Frame, Media, Settings, names, parts
from jaxref.architectures.families import deepseek_v4, gemma4
from jaxref.architectures.rope_settings import ropes_by_layer_type
from jaxref.layers.alt_up import ActiveStream, Correcting, Predicting
from jaxref.layers.layer_inputs import GatedInput
from jaxref.layers.low_rank_branch import LowRankBranch
from jaxref.layers.mean_of_streams import MeanOfStreams
from jaxref.spec import Attention, Block, FeedForward, Spec, Sublayer


def _mixers(settings: Settings) -> list[Attention]:
    full, sliding = ropes_by_layer_type(settings, parts.head_dim(settings), (1e6, 1e4), "rope_local_base_freq")
    mixer = parts.attention(settings, full, scale=1.0, qk_norm="head", value_norm=True)
    windows = parts.alternating_windows(settings, 5)
    return gemma4.sharing_keys(
        settings, [replace(mixer, window=each, rope=sliding) if each else mixer for each in windows]
    )


def _cutoffs(settings: Settings) -> list[float | None]:
    """In standard deviations. A config gives the share of a normal distribution that lies below."""
    if settings.gguf:
        stated = settings.raw(key := "activation_sparsity_scale")
        listed = stated if isinstance(stated, list) else []
        finite = settings.replacing(**{key: [each if each != -math.inf else 0 for each in listed]})
        cutoffs = finite.layer_numbers(key, signed=True) or []
        return [None if listed[layer] == -math.inf else each for layer, each in enumerate(cutoffs)]
    usual = [0.95 * (layer < 10 < len(settings.layers)) for layer in settings.layers]
    if max(shares := settings.layer_numbers(key := "activation_sparsity_pattern") or usual) >= 1:
        raise settings.invalid(key, "a share below 1 for each layer")
    return [NormalDist().inv_cdf(share) if share else None for share in shares]


def _rank(settings: Settings) -> int:
    stored = settings.tensors.get("blk.0.laurel_r.weight")
    return settings.whole("laurel_rank", stored.shape[-1] if stored and stored.shape else 64)


def describe(settings: Settings) -> Spec:
    hyper, norm = (
        MeanOfStreams(settings.whole("altup_num_inputs", least=2, most=deepseek_v4.MOST_STREAMS), projected=True),
        parts.norm(settings),
    )
    joined = hyper, norm, settings.whole("altup_active_idx", 0, least=0, most=hyper.streams - 1)
    activation = parts.activation(settings, "hidden_activation", "gelu_pytorch_tanh")
    branch = Sublayer.of(
        "branch",
        LowRankBranch(_rank(settings)),
        norm,
        join=ActiveStream(*joined, 0.5**0.5),
        beside="same_input",
        after="middle",
    )
    correcting = Correcting(*joined, scaled=settings.flag("altup_correct_scale", True))
    last = Sublayer.of(
        "layer_input",
        GatedInput(settings.whole("hidden_size_per_layer_input"), activation),
        norm,
        join=correcting,
        output_norm=norm,
    )
    blocks = []
    for layer, (mixer, cutoff) in enumerate(zip(_mixers(settings), _cutoffs(settings), strict=True)):
        first = Sublayer.of("mixer", mixer, norm, join=Predicting(*joined), output_norm=norm, after="with_mixer")
        dense = FeedForward(settings.of_layer("intermediate_size", layer), activation, cutoff=cutoff)
        blocks.append(
            Block(
                sublayers=(
                    first,
                    branch,
                    Sublayer.of("ffn", dense, norm, join=ActiveStream(*joined), output_norm=norm),
                    last,
                )
            )
        )
    return gemma4.decoder(settings, "gemma3n", blocks, least_rows=1, hyper=hyper)


# For each role, its name in safetensors and in GGUF.
NAMES = {
    "mixer_modalities": ("altup.modality_router.weight", "altup_router.weight"),
    "mixer_modalities_norm": ("altup.router_norm.weight", "altup_router_norm.weight"),
    "mixer_prediction": ("altup.prediction_coefs.weight", "altup_predict_coef.weight"),
    "layer_input_correction": ("altup.correction_coefs.weight", "altup_correct_coef.weight"),
    "layer_input_scale": ("altup.correct_output_scale", "altup_correct_scale.weight"),
    "branch_down": ("laurel.linear_left.weight", "laurel_l.weight"),
    "branch_up": ("laurel.linear_right.weight", "laurel_r.weight"),
    "branch_up_norm": ("laurel.post_laurel_norm.weight", "laurel_post_norm.weight"),
}


def leftovers(block: Block) -> tuple[str, ...]:
    unscaled = () if getattr(block.sublayers[-1].join, "scaled", True) else NAMES["layer_input_scale"]
    return *gemma4.leftovers(block), *unscaled


FRAME = Frame(
    names=gemma4.FRAME.names
    | names.weights(spread="altup_projections.{expert}", gather="altup_unembed_projections.{expert}", norm="norm"),
    gguf_names=gemma4.FRAME.gguf_names | names.weights(spread="altup_proj", gather="altup_unembd_proj"),
)
DEFAULTS = gemma4.DEFAULTS | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 2,
    "final_logit_softcapping": 30.0,
    "altup_num_inputs": 4,
    "num_kv_shared_layers": 15,
}
FAMILY = Family(
    "gemma3n",
    describe,
    ("gemma3n_text", "gemma3n"),
    ("gemma3n",),
    DEFAULTS,
    lambda block: gemma4.tensor_names(block) | {role: [both[0]] for role, both in NAMES.items()},
    lambda block: gemma4.gguf_names(block) | {role: [both[1]] for role, both in NAMES.items()},
    wrapper_ties_head=True,
    frame=FRAME,
    leftovers=leftovers,
    harmless=("altup_coef_clip", "altup_lr_multiplier", "query_pre_attn_scalar"),  # for training, or left from Gemma 3
    media=Media(
        {"image": 262145, "audio": 262273},
        first_token=lambda outer: Settings(outer.section("vision_config"), outer.origin).whole("vocab_offset", 262144),
    ),
)
