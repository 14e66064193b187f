"""The text half of Qwen2-VL and Qwen2.5-VL: Qwen2, since for text their rope in sections is the plain one."""

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import qwen2
from jaxref.architectures.rope_settings import read_rope, rope_parameters
from jaxref.spec import Spec


def describe(settings: Settings) -> Spec:
    settings.ignore("vision_config")  # the releases have the text model's keys beside it, and no text_config
    parameters = None if settings.gguf else rope_parameters(settings, type_aliases={"mrope": "default"})
    rope = read_rope(settings, parts.head_dim(settings), base=1e6, parameters=parameters)
    mixers = qwen2.windowed(settings, parts.attention(settings, rope, qkv_bias=True, output_bias=False))
    return parts.decoder(settings, "qwen2_vl", parts.blocks(settings, mixers, parts.dense, parts.norm(settings)))


MODEL_TYPES = ("qwen2_vl_text", "qwen2_vl", "qwen2_5_vl_text", "qwen2_5_vl")
DEFAULTS = qwen2.DEFAULTS | {"rms_norm_eps": 1e-5, "num_key_value_heads": 8, "max_window_layers": 80}
# Some versions of transformers saved the text model's keys in both places.
REPEATED = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act"),
    *("num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "rope_theta", "rope_scaling"),
    *("use_sliding_window", "sliding_window", "max_window_layers"),
)
FAMILY = Family(
    "qwen2_vl",
    describe,
    MODEL_TYPES,
    ("qwen2vl",),
    DEFAULTS,
    wrapper_repeats=REPEATED,
    text_model_may_tie_head=True,
    text_type="qwen2",
)
