"""EXAONE 3: Llama under other names."""

from jaxref.architectures import Family, Frame, Names, Settings, names, parts
from jaxref.architectures.families import llama
from jaxref.spec import Block, Spec


def describe(settings: Settings) -> Spec:
    if settings.gguf and not settings.given("rms_norm_eps"):  # the converter may take its key for a LayerNorm's
        settings = settings.replacing(rms_norm_eps=settings.raw("attention.layer_norm_epsilon"))
    return llama.decoder(settings, "exaone", parts.attention(settings, parts.rope(settings, 5e5)))


def tensor_names(block: Block) -> Names:
    attention = {role: f"attn.attention.{role[0]}_proj" for role in names.QKV} | {"output": "attn.attention.out_proj"}
    mlp = names.weights(gate="mlp.c_fc_0", up="mlp.c_fc_1", down="mlp.c_proj")
    return names.weights(mixer_norm="ln_1", ffn_norm="ln_2", **attention) | mlp


DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "num_key_value_heads": 8}
SPELLINGS = {
    "num_hidden_layers": "num_layers",
    "rms_norm_eps": "layer_norm_epsilon",
    "hidden_act": "activation_function",
}
FRAME = Frame(
    roots=("transformer.", "model.", ""),
    layers="h",
    saved_layers="layers",
    embeddings=("wte", "embed_tokens"),
    names=names.weights(norm="ln_f"),
)
FAMILY = Family("exaone", describe, ("exaone",), ("exaone",), DEFAULTS, tensor_names, frame=FRAME, spellings=SPELLINGS)
