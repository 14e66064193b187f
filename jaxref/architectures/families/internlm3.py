"""InternLM3: Llama, with other names for its biases. In GGUF it is Llama."""

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import llama
from jaxref.spec import Spec


def describe(settings: Settings) -> Spec:
    mixer = parts.attention(settings, output_bias=settings.flag("mlp_bias"))
    return llama.decoder(settings, "internlm3", mixer)


DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 32768, "num_key_value_heads": 2, "head_dim": 128}
SPELLINGS = {"attention_bias": "qkv_bias", "mlp_bias": "bias"}
FAMILY = Family("internlm3", describe, ("internlm3",), defaults=DEFAULTS, spellings=SPELLINGS)
