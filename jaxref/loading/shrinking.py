"""From a released config to its twin's. Counts and widths shrink, while the size of every head stays."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxref.architectures.registry import family_named
from jaxref.errors import JaxrefError
from jaxref.loading.resizing import NEURON_KEYS, Described, with_layers
from jaxref.loading.text_model import text_model

WIDTH, HEADS, NEURONS = 256, 4, 384
USUAL_DEPTH = 8  # the most layers that are kept for the sake of their order
# What a key may be at most. Every width is a multiple of 128, as quantised kernels need, unless the release's is less.
MOST = {
    r"moe_intermediate_size|moe_(latent|hidden)_size|[qo]_lora_rank|hc_lowrank|hidden_size_per_layer_input": 128,
    r"ple_embed_dim": WIDTH,
    r"num_(sliding_)?attention_heads(_per_layer)?|n_head": HEADS,
    r"linear_num_(value_)?heads|linear_attn_config\.num_heads": HEADS,
    r"(moe_)?num_experts|num_local_experts|n_routed_experts": 8,
    r"num_experts_per_tok(en)?|top_k_experts|moe_(top_?)?k": 2,
    r"n_group|num_expert_group|o_groups|(mamba_)?n_groups": 2,
    r"index(er)?_n_heads": 32,  # with few, many scores would tie at 0
    r"index_topk|(index|sparse)_block_size": 8,
    r"index_kpool|(index|sparse)_topk_blocks": 2,
    r"sliding_window(_size)?|attention_chunk_size|floor_scale|indexer_budget": 16,
    r"ngram_vocab_size_base": 200,
    r"split_ngram_parts": 2,
}
ORIGINAL_CONTEXT, SHORT_CONTEXT = "original_max_position_embeddings", 64
# A count that divides another, or is chosen from it, with the keys of that other and its most.
PARTS_OF = {
    r"num_(global_)?key_value_heads|num_attention_groups": ("num_attention_heads", HEADS),
    r"linear_num_key_heads": ("linear_num_value_heads", HEADS),
    r"topk_group": ("n_group|num_expert_group", 2),
}
MAMBA_HEADS = r"^num_heads|mamba_(n|num)_heads"
# Made for trained weights, these would all but silence random ones.
DAMPING = r"(key|\w+_in|\w+_out|ssm|mlp)_multipliers?"
TOKEN_KEYS = re.compile(r"\w+_token_(ids?|index)")


def shrunk(
    config: Mapping[str, Any], vocab: int, tokens: Mapping[str, int | None], fewest: int = 2, *, renamed: bool = True
) -> Described:
    """A small text model with each kind of layer. `tokens` are the ids of its BOS and the like, by their keys."""
    text = text_model(config, "bfloat16", renamed=renamed)
    own_tokens = {key: None for key in text.settings if TOKEN_KEYS.fullmatch(key)} | dict(tokens)
    small = text.changed(dict(_sizes(text, vocab)) | own_tokens)
    *preferred, last = _choices_of_layers(small, fewest)
    drafts = family_named(small.spec.family).drafts is not None
    for kept in preferred:
        with contextlib.suppress(JaxrefError):
            if set((cut := with_layers(small, kept, drafts=drafts)).spec.blocks) >= set(small.spec.blocks):
                return cut
    return with_layers(small, last, drafts=drafts)


def _sizes(model: Described, vocab: int) -> Iterator[tuple[str, Any]]:
    rules = size_rules(model, vocab)
    for name, _, value in model.entries():
        rule = next((rule for keys, rule in rules.items() if re.search(rf"(^|\.)({keys})$", name)), None)
        numbers = value if isinstance(value, list) else [value]
        if rule and all(type(each) in (int, float) and each > 0 for each in numbers) and not _is_idle(model, name):
            new = list(map(rule, value)) if isinstance(value, list) else rule(value)
            if new != value:
                yield name, new


def _is_idle(model: Described, name: str) -> bool:
    """A length that changes nothing in the release must not come into play."""
    if any(name.startswith(limit.key) for limit in model.reading.limits):
        return True
    if name.endswith(ORIGINAL_CONTEXT):
        return not any(each.endswith(ORIGINAL_CONTEXT) for each in model.reading.sizes)
    return name == "sliding_window" and model.reading.sizes.get(name, 0) > (model.spec.trained_context or 1 << 31)


def size_rules(model: Described, vocab: int) -> dict[str, Callable[[Any], Any]]:
    """For the names of keys, the new value from the old. The first that fits applies."""
    before, width = model.spec.width, _width(model)

    def size(keys: str) -> int | None:
        return next((value for name, value in model.reading.sizes.items() if re.fullmatch(keys, name)), None)

    def at_most(most: int) -> Callable[[int], int]:
        return lambda value: min(value, most)

    def part_of(keys: str, most: int) -> Callable[[int], int]:
        """All stays all, and one stays one. Anything between becomes half."""
        whole = size(keys) or most
        return lambda value: value if whole <= most else most if value == whole else min(value, most // 2)

    def mamba_heads(heads: int) -> int:
        """In proportion, since their channels are often a multiple of the width."""
        return heads if width == before else 2 * max(round(heads * width / before / 2), 1)

    heads = size(MAMBA_HEADS) or 1
    return {
        r"vocab_size(_per_layer_input)?": lambda _: vocab,
        r"hidden_size|n_embd": lambda _: width,
        ORIGINAL_CONTEXT: at_most(SHORT_CONTEXT),
        **{keys: at_most(most) for keys, most in MOST.items()},
        **{keys: part_of(*whole) for keys, whole in PARTS_OF.items()},
        NEURON_KEYS.pattern: lambda neurons: 4 * width if neurons == 4 * before else min(neurons, NEURONS),
        MAMBA_HEADS: mamba_heads,
        "mamba_d_ssm": lambda channels: channels // heads * mamba_heads(heads),
        DAMPING: lambda multiplier: round(multiplier**0.25, 3),
    }


def _width(model: Described) -> int:
    """Where a head's size is its share of the width, that share stays."""
    spec = model.spec
    if model.settings.get("head_dim") is None and "head_dim" not in family_named(spec.family).defaults:
        for layer in (sublayer.layer for block in spec.blocks for sublayer in block.sublayers):
            if size := getattr(layer, "head_dim", None):
                return min(spec.width, HEADS * size)
    return min(spec.width, WIDTH)


def _choices_of_layers(model: Described, fewest: int) -> list[list[int]]:
    """The first layers are best, since engines assume some patterns. Then come one of each kind, and longer runs."""
    blocks = model.spec.blocks
    firsts = [blocks.index(block) for block in dict.fromkeys(blocks)]
    runs = [list(range(count)) for count in range(min(max(firsts[-1] + 1, fewest), len(blocks)), len(blocks) + 1)]
    return [*(run for run in runs if len(run) <= USUAL_DEPTH), *[firsts] * (len(firsts) >= fewest), *runs]
