"""OLMo Hybrid: gated delta with a doubled beta, among attention layers that norm their outputs and not their inputs."""

from jaxref.architectures import Family, Names, Settings, Stored, names, parts
from jaxref.architectures.families.qwen3_5 import LINEAR, MOST_TAPS
from jaxref.spec import Attention, Block, GatedDelta, Norm, Residual, Spec


def _attention(settings: Settings) -> Attention:
    """A base that is null switches rope off. One that is absent does not."""
    section = settings.section("rope_scaling") or settings.section("rope_parameters")
    top_level = {key: settings.raw(key) for key in {"rope_theta"}.intersection(settings.keys())}
    turns = (top_level | section).get("rope_theta", True) is not None
    return (parts.attention if turns else parts.attention_without_rope)(settings, qk_norm="projection")


def _gated_delta(settings: Settings) -> GatedDelta:
    heads = settings.whole("num_attention_heads")
    key_heads, value_heads = (settings.whole(f"linear_num_{kind}_heads", heads) for kind in ("key", "value"))
    if value_heads % key_heads:
        raise settings.invalid("linear_num_value_heads", f"a multiple of the {key_heads} key heads")
    key_dim = settings.whole("linear_key_head_dim", 3 * settings.whole("hidden_size") // (4 * key_heads))
    value_dim = settings.whole("linear_value_head_dim", 2 * key_dim)
    return GatedDelta(
        *(key_heads, value_heads, key_dim, value_dim, settings.whole("linear_conv_kernel_dim", most=MOST_TAPS)),
        activation=parts.activation(settings),
        norm=Norm(1e-5),  # whatever the config says
        apart=True,
        most_beta=2.0 if settings.flag("linear_allow_neg_eigval") else 1.0,
    )


def describe(settings: Settings) -> Spec:
    settings.ignore("linear_a_log_min", "linear_a_log_max", "linear_dt_min", "linear_dt_max", "linear_dt_init_floor")
    settings.expect("linear_use_gate", True)
    settings.expect("mlp_bias", False)
    norm, attention, delta = parts.norm(settings), _attention(settings), _gated_delta(settings)
    period = min(4, len(settings.layers))
    types = settings.layer_types((LINEAR, parts.FULL), lambda layer: LINEAR if (layer + 1) % period else parts.FULL)
    blocks = (
        Block(delta, parts.dense(settings, layer), norm)
        if kind == LINEAR
        else Block(attention, parts.dense(settings, layer), norm, join=Residual(None), output_norm=norm)
        for layer, kind in enumerate(types)
    )
    return parts.decoder(settings, "olmo_hybrid", blocks)


def three_convolutions(name: str, delta: GatedDelta) -> Stored:
    return Stored(name, depthwise=True, shards=("q", "k", "v"), shard_rows=tuple(delta.inputs.values()))


def apart_names(module: str, delta: GatedDelta) -> Names:
    """Releases have three convolutions, which transformers joins in memory."""
    own = names.weights(**{role: f"{module}.{role[0]}_proj" for role in (*delta.inputs, "beta")})
    joined = Stored(f"{module}.conv1d.weight", depthwise=True)
    own["convolution"] = [three_convolutions(f"{module}.{{shard}}_conv1d.weight", delta), joined]
    return own | names.weights(memory_norm=f"{module}.o_norm", memory_output=f"{module}.o_proj")


def tensor_names(block: Block) -> Names:
    # Saving gives a release's name to every post_attention_layernorm, whichever norm it is.
    if not isinstance(block.mixer, GatedDelta):
        return {"mixer_output_norm": ["post_attention_layernorm.weight", "feedforward_layer_norm.weight"]}
    own = names.weights(step_size="linear_attn.a_proj", memory_gate="linear_attn.g_proj")
    norms = names.weights(mixer_norm="attention_layer_norm", ffn_norm="feedforward_layer_norm")
    return apart_names("linear_attn", block.mixer) | own | norms


DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 65536,
    "linear_conv_kernel_dim": 4,
    "linear_allow_neg_eigval": True,
}
FAMILY = Family("olmo_hybrid", describe, ("olmo_hybrid",), (), DEFAULTS, tensor_names)
