"""Reads what earlier releases stored. Nothing else in jaxref knows that there were any."""

import dataclasses
from typing import Any

from jaxref.layers.block import FEED_FORWARD, MIXER, Block
from jaxref.layers.declaration import changed_fields, fields_of
from jaxref.layers.gated_delta import GatedDelta
from jaxref.layers.norm import BLOCKS_NORM, Norm

# Up to 0.2.0, evaluation records knew a model by its spec's repr, which left out these fields unless they were set.
SHOWN_IF_SET = {
    "Attention": "norm key_scale paired_rows value_dim value_scale value_norm values_from_keys leaves takes",
    "Block": "input_norms parallel second_mixer layer_input scaled_output",
    "Experts": "latent latent_bias epsilon",
    "FeedForward": "gated multipliers limit",
    "GatedDelta": "norm apart most_beta",
    "Head": "bias",
    "LatentAttention": "unturned_dim indexer choice",
    "NgramEmbedding": "norm streams",
    "Rope": "trailing",
    "Spec": "learned_positions layer_inputs",
    "Temperature": "offset",
}
UNKNOWN_THEN = {"limit", "towers"}  # they change no result of the model's own layers


def released_text(part: Any, block_norm: Norm | None = None) -> str:
    """A spec as 0.1.0 and 0.2.0 wrote it out, in order to hash it."""
    if isinstance(part, tuple):
        return f"({', '.join(released_text(each, block_norm) for each in part)}{',' * (len(part) == 1)})"
    if not dataclasses.is_dataclass(part) or isinstance(part, type):
        return repr(part)
    if isinstance(part, Block):
        part, block_norm = _released_block(part), part.norm
    for field in dataclasses.fields(part):
        if field.default == BLOCKS_NORM and getattr(part, field.name) == block_norm and not _had_own_norm(part):
            part = dataclasses.replace(part, **{field.name: BLOCKS_NORM})
    kinds = [kind.__name__.removeprefix("_Released") for kind in type(part).__mro__]
    unset = {name for kind in kinds for name in SHOWN_IF_SET.get(kind, "").split()} - changed_fields(part).keys()
    values = {name: value for name, value in fields_of(part).items() if name not in unset | UNKNOWN_THEN}
    shown = (f"{name}={released_text(value, block_norm)}" for name, value in values.items())
    return f"{kinds[0]}({', '.join(shown)})"


def _had_own_norm(part: Any) -> bool:
    """OLMo's gated delta states its norm, which may happen to equal the block's."""
    return type(part) is GatedDelta and part.apart


@dataclasses.dataclass(frozen=True)
class _ReleasedSecondMixer:
    layer: Any
    input_scales: tuple[float, float]
    output_scales: tuple[float, float]


@dataclasses.dataclass(frozen=True)
class _ReleasedBlock:
    mixer: Any
    feed_forward: Any
    norm: Norm
    output_norms: bool
    residual_scale: float
    hyper: Any
    ngram: Any
    input_norms: bool = True
    parallel: str | None = None
    second_mixer: _ReleasedSecondMixer | None = None
    layer_input: Any = None
    scaled_output: bool = False


def _released_block(block: Block) -> _ReleasedBlock:
    mixer, ffn, ngram, ssm, layer_input = map(block.sublayer, (MIXER, FEED_FORWARD, "ngram", "ssm", "layer_input"))
    first, second = mixer or ffn or block.sublayers[0], None
    if ssm:
        second = _ReleasedSecondMixer(ssm.layer, (first.input_scale, ssm.input_scale), (first.scale, ssm.scale))
    return _ReleasedBlock(
        *(block.mixer, block.feed_forward, block.norm, first.output_norm is not None, (ffn or first).scale),
        hyper=getattr(first.join, "hyper", None),
        ngram=ngram and dataclasses.replace(ngram.layer, streams=1),  # type: ignore[type-var]
        input_norms=first.join.norm is not None,
        parallel=ffn.beside if ffn else None,
        second_mixer=second,
        layer_input=layer_input and layer_input.layer,
        scaled_output=block.sublayers[-1].rescales,
    )
