"""Muse Spark: Glimmer with gates on the residual, normed heads, and experts that work in a normed latent."""

from dataclasses import replace

from jaxref.architectures import Family, Media, Names, Settings, names, parts
from jaxref.architectures.families import mistral4, muse_glimmer
from jaxref.layers.joins import GatedResidual
from jaxref.spec import Block, Experts, HeadGate, Norm, Spec


def _experts(settings: Settings, layer: int) -> Experts:
    norms = parts.norm(settings, zero_centred=True), replace(muse_glimmer.output_norm(settings), gains="before")
    scale = 1.0 if settings.gguf else settings.number("output_multiplier")  # the converter multiplies the router by it
    return parts.sigmoid_experts(
        settings, layer, epsilon=1e-15, router_scale=scale, latent=settings.whole("moe_hidden_size"), latent_norms=norms
    )


def describe(settings: Settings) -> Spec:
    norm, after = parts.norm(settings, zero_centred=True), muse_glimmer.output_norm(settings)
    mixers = muse_glimmer.mixers(
        settings, HeadGate("channel", heads_norm=Norm(norm.epsilon)), 1e4 if settings.given("rope_parameters") else 5e5
    )
    join = GatedResidual(norm, None if settings.gguf else settings.number("residual_gate_temperature", 0.3))
    feed_forward = parts.dense_or_routed(settings, _experts)
    blocks = parts.blocks(settings, mixers, feed_forward, norm, join=join, output_norm=replace(after, gains="before"))
    blocks = [block.changed("mixer", output_norm=Norm(after.epsilon, gains=None)) for block in blocks]
    return muse_glimmer.decoder(settings, "muse_spark", blocks)


def tensor_names(block: Block) -> Names:
    return names.combined(
        {
            "mixer_residual_gate": ["post_attention_residual_gate.gate"],
            "ffn_residual_gate": ["post_feedforward_residual_gate.gate"],
        },
        names.weights(to_latent="mlp.pre_expert_proj", from_latent="mlp.post_expert_proj"),
        names.weights(latent_input_norm="mlp.pre_expert_norm", latent_output_norm="mlp.experts.post_expert_norm"),
        mistral4.tensor_names(block),
    )


def gguf_names(block: Block) -> Names:
    shares = {
        f"{own}_{share}": f"{name}_resid_{share}"
        for own, name in (("mixer", "attn"), ("ffn", "ffn"))
        for share in ("alpha", "beta")
    }
    norms = {"latent_input_norm": "ffn_pre_exp_norm", "latent_output_norm": "ffn_post_exp_norm"}
    return names.weights(to_latent="ffn_latent_down", from_latent="ffn_latent_up", **norms, **shares)


DEFAULTS = muse_glimmer.DEFAULTS | {
    "max_position_embeddings": 1048576,
    "num_key_value_heads": 16,
    "head_dim": 64,
    "qk_scale_factor": 5.4730064863875,
    "output_multiplier": 0.1767766952966369,
    "num_experts_per_tok": 8,
    "moe_hidden_size": 4096,
}
FAMILY = Family(
    "muse_spark",
    describe,
    ("muse_spark_text", "muse_spark"),
    ("muse-spark",),
    DEFAULTS,
    tensor_names,
    gguf_names,
    gguf_scales_weights=True,
    text_class="MuseSparkForConditionalGeneration",
    media=Media(muse_glimmer.PLACEHOLDERS | {"audio": 200038}, lambda text: 0),
)
