"""Gemma 4's assistants: a narrow Gemma 4 that has only queries, which meet the target's keys and values."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.architectures import Settings, parts
from jaxref.architectures.drafters.separate import Separate, require_size, token_ids
from jaxref.architectures.families import gemma4
from jaxref.checkpoint.source import Source
from jaxref.drafter import DRAFTER, Drafter
from jaxref.errors import CheckpointError
from jaxref.layers.drafting import Clusters, DraftEnds, Entry, JoinedInput
from jaxref.layers.hashed_experts import RouteTable
from jaxref.spec import ENDS, Attention, Head, Spec

ORDERING = "masked_embedding.token_ordering"
NAMES: dict[tuple[int, str], tuple[str, str]] = {
    (0, "input_projection"): ("pre_projection", "nextn.pre_projection"),
    (ENDS, "norm"): ("model.norm", "output_norm"),
    (ENDS, "head"): ("model.embed_tokens", "token_embd"),
    (ENDS, "clusters"): ("masked_embedding.centroids", ""),
    (ENDS, "feedback"): ("post_projection", "nextn.post_projection"),
}


def _makers(settings: Settings, target: Spec, mixers: list[Attention]) -> dict[str, int]:
    """For each type of layer, the last of the target's that makes keys and values."""
    own: Any = [block.mixer for block in target.blocks] if target.family == "gemma4" else []
    makers = {parts.SLIDING if each.window else parts.FULL: layer for layer, each in enumerate(own) if not each.takes}
    for mixer in mixers:
        maker = own[makers[mixer.takes]] if mixer.takes in makers else None
        if not maker or (maker.key_heads, maker.head_dim) != (mixer.key_heads, mixer.head_dim):
            raise CheckpointError(
                f"{settings.origin} is a drafter for another model: it needs a Gemma 4 whose {mixer.takes} has "
                f"{mixer.key_heads} key heads of {mixer.head_dim} channels"
            )
    return {kind: layer for kind, layer in makers.items() if any(mixer.takes == kind for mixer in mixers)}


def _clusters(settings: Settings, vocab: int, source: Source) -> Clusters | None:
    """GGUF's converter leaves them out, and llama.cpp computes every logit."""
    settings.ignore("num_centroids", "centroid_intermediate_top_k")
    if not settings.flag("use_ordered_embeddings"):
        return None
    if vocab % (count := settings.whole("num_centroids", 2048)):
        raise settings.invalid("num_centroids", f"a divisor of the {vocab} tokens")
    of_token = np.argsort(token_ids(source, ORDERING, vocab, vocab)) // (vocab // count)
    return Clusters(count, settings.whole("centroid_intermediate_top_k", 32, most=count), RouteTable(of_token))


def describe(settings: Settings, target: Spec, source: Source) -> Drafter:
    if settings.gguf:  # which counts every block as a draft layer
        settings.expect("nextn_predict_layers", settings.whole("num_hidden_layers"))
    own = settings.without("nextn_predict_layers") if settings.gguf else settings.within("text_config", DEFAULTS)
    require_size(settings, "embedding_length_out" if settings.gguf else "backbone_hidden_size", target.width)
    require_size(own, "vocab_size", target.vocab, target.vocab)
    own.expect("num_kv_shared_layers", len(own.layers), 0)
    own.expect("hidden_size_per_layer_input", 0)
    for key in ("enable_moe_block", "use_double_wide_mlp"):
        own.expect(key, False)
    own.ignore("tie_word_embeddings", "final_logit_softcapping", "max_position_embeddings")  # no engine caps its logits

    mixers = [gemma4.taking(own, layer, kind) for layer, kind in enumerate(gemma4.layer_types(own))]
    # transformers' mask shows the keys at a distance of up to a window from the last, which makes one more.
    mixers = [replace(each, window=each.window and each.window + 1) for each in mixers]
    first, *rest = gemma4.blocks_of(own, mixers)
    names = NAMES if settings.flag("tie_word_embeddings", True) else {**NAMES, (ENDS, "head"): ("lm_head", "")}
    width = own.whole("hidden_size")
    return Drafter(
        *(DRAFTER, width, (Entry.before(first, JoinedInput(target.width, None)), *rest)),
        stored_as=("gemma4", "gguf" if settings.gguf else "safetensors"),
        tensors=tuple((*role, f"{spellings[settings.gguf]}.weight") for role, spellings in names.items()),
        ends=DraftEnds(
            *(Head(parts.norm(own)), target.vocab, width, 1, target.embedding_scale),
            table=(target.vocab, target.width),
            borrowed=("embedding",),
            feeds_back="projected",
            clusters=_clusters(settings, target.vocab, source),
        ),
        prefix="blk.{}." if settings.gguf else "model.layers.{}.",
        takes=tuple(_makers(settings, target, mixers).items()),
    )


def recognises(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "gemma4_assistant" or config.get("general.architecture") == "gemma4-assistant"


def tables_of(drafter: Drafter) -> dict[str, np.ndarray]:
    clusters = drafter.ends.clusters
    return {ORDERING: np.argsort(clusters.of_token.routes, kind="stable")} if clusters else {}


DEFAULTS = gemma4.DEFAULTS | {"hidden_size_per_layer_input": 0}
# An embedding of its own is never read, except as a tied head.
TABLES = ORDERING, "model.embed_tokens.weight"
KIND = Separate("a Gemma 4 assistant", recognises, describe, TABLES, tables_of, {"backbone_hidden_size": 1536})
