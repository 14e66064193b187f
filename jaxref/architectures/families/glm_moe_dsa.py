"""GLM-5: DeepSeek-V3.2, in which a layer may have no indexer, and reuse the last choice of tokens."""

from collections.abc import Sequence
from dataclasses import replace

from jaxref.architectures import Family, Settings
from jaxref.architectures.families import deepseek_v3, deepseek_v32
from jaxref.spec import Block, LatentAttention, Spec

OWN, REUSED = "full", "shared"
GLM_5_2_CONTEXT = 1 << 20


def has_indexer(settings: Settings) -> list[bool]:
    if settings.gguf:
        if listed := settings.layer_flags("attention.indexer.types"):
            return listed
        if reuses := settings.whole("max_position_embeddings") >= GLM_5_2_CONTEXT:
            settings.note("the file does not say which layers have an indexer; they are GLM-5.2's, as in llama.cpp")
        return [not reuses or layer < 2 or layer % 4 == 2 for layer in settings.layers]
    pattern = settings.raw("index_topk_pattern")
    period = settings.whole("index_topk_freq", 1, least=0) or 1
    offset = settings.whole("index_skip_topk_offset", 2, least=0)
    if isinstance(pattern, str) and not settings.given("indexer_types"):
        if len(pattern) != len(settings.layers) or set(pattern) - {"F", "S"}:
            raise settings.invalid("index_topk_pattern", "an F or an S for each layer")
        return [letter == "F" for letter in pattern]
    key = "indexer_types" if pattern is None or settings.given("indexer_types") else "index_topk_pattern"
    types = settings.layer_types((OWN, REUSED), lambda at: REUSED if max(at - offset + 1, 0) % period else OWN, key)
    return [kind == OWN for kind in types]


def sharing_choices(settings: Settings, mixer: LatentAttention, owns: Sequence[bool]) -> list[LatentAttention]:
    """A mixer for each entry of `owns`. One that owns no indexer takes the last choice that was made."""
    if owns and not owns[0]:
        raise settings.invalid("attention.indexer.types" if settings.gguf else "indexer_types", "an indexer in layer 0")
    leaving, taking = replace(mixer, choice="leaves"), replace(mixer, indexer=None, choice="takes")
    reused = [not own for own in owns[1:]] + [False]
    return [(leaving if reused[layer] else mixer) if own else taking for layer, own in enumerate(owns)]


def describe(settings: Settings) -> Spec:
    settings.expect("indexer_rope_interleave", True)
    settings.ignore("index_share_for_mtp_iteration", "moe_router_dtype")
    mixer, owns = deepseek_v32.indexed_attention(settings, "neighbours"), has_indexer(settings)
    return deepseek_v32.decoder(settings, "glm_moe_dsa", sharing_choices(settings, mixer, owns))


def leftovers(block: Block) -> tuple[str, ...]:
    return () if getattr(block.mixer, "indexer", None) else ("self_attn.indexer.", "indexer.")


DEFAULTS = deepseek_v32.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202752,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
}
NAMES = deepseek_v32.tensor_names, deepseek_v32.gguf_names
DRAFTS = replace(
    deepseek_v3.draft_layers(lambda settings: deepseek_v32.indexed_attention(settings, "neighbours")),
    first_step_only=("index_share_for_mtp_iteration",),
)
FAMILY = Family(
    "glm_moe_dsa", describe, ("glm_moe_dsa",), ("glm-dsa",), DEFAULTS, *NAMES, leftovers=leftovers, drafts=DRAFTS
)
