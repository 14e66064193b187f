"""The unified Gemma 4: no inputs for each layer, and no experts. In GGUF it is Gemma 4."""

from dataclasses import replace
from functools import partial

from jaxref.architectures import Media
from jaxref.architectures.families import gemma4

FAMILY = replace(
    gemma4.FAMILY,
    name="gemma4_unified",
    describe=partial(gemma4.describe, family="gemma4_unified"),
    model_types=("gemma4_unified_text", "gemma4_unified"),
    gguf_architectures=(),
    defaults=gemma4.DEFAULTS
    | {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0},
    fixed={"hidden_size_per_layer_input": 0, "enable_moe_block": False},
    media=Media(
        {"image": 258880, "video": 258884, "audio": 258881}, lambda text: text.whole("pad_token_id", 0, least=0)
    ),
)
