"""Ministral 3: Mistral whose queries grow with their position. In GGUF, Mistral Small 3 may be here too."""

from dataclasses import replace

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.rope_settings import read_rope, rope_parameters, yarn_gain
from jaxref.spec import Attention, Block, Spec, Temperature, YarnScaling


def temperature(parameters: Settings, context: int) -> Temperature | None:
    parameters.ignore("max_position_embeddings")
    scale = parameters.number("llama_4_scaling_beta", zero=True)
    interval = parameters.whole("original_max_position_embeddings", context)
    return Temperature(scale, interval, offset=0) if scale else None


def gguf_temperature(settings: Settings, usual: float | None = None) -> Temperature | None:
    scale = settings.number("attention.temperature_scale", usual or 0.0, zero=True)
    interval = settings.whole("rope.scaling.original_context_length", settings.whole("max_position_embeddings"))
    return Temperature(scale, settings.whole("attention.temperature_length", interval), offset=0) if scale else None


def _attention(settings: Settings) -> Attention:
    size, context = parts.head_dim(settings), settings.whole("max_position_embeddings")
    if settings.gguf:
        rope = read_rope(settings, size, pairing="neighbours")
        strength = settings.optional_number("rope.scaling.yarn_log_multiplier")
        if strength and isinstance(rope.scaling, YarnScaling):
            settings.note("GGUF stores only YaRN's mscale_all_dim; mscale is taken to be 1, as in llama.cpp")
            rope = replace(rope, gain=rope.gain / yarn_gain(rope.scaling.factor, strength))
        growth = gguf_temperature(settings)
    else:
        parameters = rope_parameters(settings)
        rope, growth = read_rope(settings, size, parameters=parameters), temperature(parameters, context)
    return parts.attention(settings, rope, temperature=growth, window=settings.optional_whole("sliding_window"))


def describe(settings: Settings) -> Spec:
    mixer, norm = _attention(settings), parts.norm(settings)
    blocks = (Block(mixer, parts.dense(settings, layer), norm) for layer in settings.layers)
    return parts.decoder(settings, "mistral" if settings.gguf and not mixer.temperature else "ministral3", blocks)


DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262144,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
FAMILY = Family(
    "ministral3", describe, ("ministral3",), ("mistral3",), DEFAULTS, wrapper_ties_head=True, wrappers=("mistral3",)
)
