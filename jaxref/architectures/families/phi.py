"""Phi-1 and Phi-2: attention beside the feed-forward layer, behind one LayerNorm, and a head with a bias."""

from jaxref.architectures import Family, Frame, Names, Settings, names, parts, read_rope
from jaxref.spec import Block, Spec


def describe(settings: Settings) -> Spec:
    rope = read_rope(settings, parts.head_dim(settings), fraction=0.5)
    qk_norm = "head" if settings.flag("qk_layernorm") else None
    mixer = parts.attention(settings, rope, qk_norm=qk_norm, qkv_bias=True, output_bias=True)
    norm, widths = parts.layer_norm(settings), (settings.of_layer("intermediate_size", at) for at in settings.layers)
    blocks = (Block(mixer, parts.ungated(settings, each), norm, beside="same_input") for each in widths)
    return parts.decoder(settings, "phi", blocks, bias=True)


def tensor_names(block: Block) -> Names:
    norms = names.weights(query_norm="self_attn.q_layernorm", key_norm="self_attn.k_layernorm")
    return norms | names.weights(output="self_attn.dense", up="mlp.fc1", down="mlp.fc2")


DEFAULTS = {"layer_norm_eps": 1e-5, "max_position_embeddings": 2048}
FRAME = Frame(names=names.weights(norm="final_layernorm"))
FAMILY = Family("phi", describe, ("phi",), ("phi2",), DEFAULTS, tensor_names, frame=FRAME)
