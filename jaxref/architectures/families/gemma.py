"""The first Gemma: Llama with zero-centred gains, GELU and a scaled embedding."""

from jaxref.architectures import Family, Settings, parts
from jaxref.spec import Block, FeedForward, Spec


def describe(settings: Settings) -> Spec:
    settings.expect("use_bidirectional_attention", False)
    # The releases say "gelu", and mean its tanh form.
    name = settings.choice("hidden_act", parts.ACTIVATION_NAMES, "gelu")
    name = "gelu_pytorch_tanh" if name == "gelu" else name
    settings.yields_to("hidden_activation", "hidden_act", name, by_default=not settings.given("hidden_act"))
    mixer, norm = parts.attention(settings), parts.norm(settings, zero_centred=True)
    widths = (settings.of_layer("intermediate_size", layer) for layer in settings.layers)
    blocks = (Block(mixer, FeedForward(each, parts.ACTIVATION_NAMES[name]), norm) for each in widths)
    return parts.decoder(settings, "gemma", blocks, settings.whole("hidden_size") ** 0.5)


DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 8192,
    "head_dim": 256,
    "num_key_value_heads": 16,
    "tie_word_embeddings": True,
}
FAMILY = Family("gemma", describe, ("gemma",), ("gemma",), DEFAULTS)
