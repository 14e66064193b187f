"""Youtu-LLM: DeepSeek-V3 without experts. In GGUF it is DeepSeek-V3."""

from jaxref.architectures import Family, Settings
from jaxref.architectures.families import deepseek_v3, llama
from jaxref.spec import Spec


def describe(settings: Settings) -> Spec:
    return llama.decoder(settings, "youtu", deepseek_v3.attention(settings))


DEFAULTS = deepseek_v3.COMMON_DEFAULTS | {"max_position_embeddings": 131072, "tie_word_embeddings": True}
FAMILY = Family(
    "youtu",
    describe,
    ("youtu",),
    defaults=DEFAULTS,
    fixed={"mlp_bias": False},
    harmless=("embedding_initializer_range",),
)
