"""StarCoder and SantaCoder: GPT-2 with one key head."""

from dataclasses import replace
from functools import partial

from jaxref.architectures import Family, Names, Settings, names
from jaxref.architectures.families import gpt2
from jaxref.spec import Attention, Block


def _attention(settings: Settings, layer: int) -> Attention:
    mixer = gpt2.attention(settings.replacing(num_key_value_heads=None), layer)
    key_heads = 1 if settings.flag("multi_query", True) else mixer.heads
    settings.expect("num_key_value_heads", key_heads)
    return replace(mixer, key_heads=key_heads)


def tensor_names(block: Block) -> Names:
    plain = names.weights(mixer_norm="ln_1", ffn_norm="ln_2", output="attn.c_proj", up="mlp.c_fc", down="mlp.c_proj")
    return plain | names.fused_qkv("attn.c_attn.weight", block, by_head=True)


SOFTMAX_TYPES = "attention_softmax_in_fp32", "scale_attention_softmax_in_fp32"
OF_ITS_OWN_ENGINE = (
    "inference_runner",
    "max_batch_size",
    "pad_key_length",
    "pre_allocate_kv_cache",
    "validate_runner_input",
)
FAMILY = Family(
    "gpt_bigcode",
    partial(gpt2.describe, family="gpt_bigcode", mixer=_attention),
    ("gpt_bigcode",),
    ("starcoder",),
    gpt2.DEFAULTS,
    tensor_names,
    frame=gpt2.FRAME,
    spellings=gpt2.SPELLINGS,
    fixed={"scale_attn_by_inverse_layer_idx": False},
    harmless=(*SOFTMAX_TYPES, *OF_ITS_OWN_ENGINE, "runner_max_sequence_length"),
)
