"""Apertus: norms of q and k, and xIELU with no gate."""

from typing import Any

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.architectures.families import llama
from jaxref.layers.xielu import Xielu
from jaxref.spec import Block, FeedForward, Spec


def _activations(settings: Settings) -> list[Any]:
    if not settings.gguf:
        is_xielu = settings.raw("hidden_act") in (None, "xielu")
        return [Xielu() if is_xielu else parts.activation(settings)] * len(settings.layers)

    def listed(name: str) -> list[float]:
        if (values := settings.layer_numbers(key := f"xielu.{name}", signed=True)) is None:
            raise settings.invalid(key, "a number for each layer")
        return values

    layers = zip(*map(listed, ("beta", "eps", "alpha_p", "alpha_n")), strict=True)
    return [Xielu(beta, epsilon, (positive, negative)) for beta, epsilon, positive, negative in layers]


def describe(settings: Settings) -> Spec:
    mixer, activations = parts.attention(settings, parts.rope(settings, 1.2e7), qk_norm="head"), _activations(settings)
    return llama.decoder(
        settings,
        "apertus",
        mixer,
        lambda _, at: FeedForward(settings.of_layer("intermediate_size", at), activations[at], gated=False),
    )


def tensor_names(block: Block) -> Names:
    scalars: Names = {"xielu_positive": ["mlp.act_fn.alpha_p"], "xielu_negative": ["mlp.act_fn.alpha_n"]}
    return scalars | names.weights(mixer_norm="attention_layernorm", ffn_norm="feedforward_layernorm")


DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 65536,
    "rope_parameters": {
        "rope_type": "llama3",
        "factor": 8.0,
        "original_max_position_embeddings": 8192,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    },
}
FIXED = {"qk_norm": True, "post_norm": False, "mlp_bias": False}
FAMILY = Family("apertus", describe, ("apertus",), ("apertus",), DEFAULTS, tensor_names, fixed=FIXED)
