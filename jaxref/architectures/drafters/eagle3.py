"""EAGLE-3: a Llama block on the streams of several of the target's layers, often with a smaller vocabulary."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.architectures import Settings, parts
from jaxref.architectures.drafters.separate import Separate, require_size, token_ids
from jaxref.architectures.families import llama
from jaxref.checkpoint.source import Source
from jaxref.drafter import DRAFTER, Drafter
from jaxref.layers.block import MIXER
from jaxref.layers.declaration import fields_of
from jaxref.layers.drafting import AttentionWithEmbedding, DraftEnds, Entry, FusedInput, NormedResidual
from jaxref.layers.hashed_experts import RouteTable
from jaxref.spec import ENDS, Block, Head, Spec

LAYERS, NESTED = "eagle_aux_hidden_state_layer_ids", "transformer_layer_config"
SWITCHES = "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"


def _streams_read(settings: Settings, further: Settings, target: Spec) -> tuple[str, ...]:
    """A layer's number names the stream that enters it."""
    key = "target_layers" if settings.gguf else LAYERS
    layers = settings.wholes(key) or further.wholes(key) or [2, target.layers // 2, target.layers - 3]
    if further.wholes(key) not in (None, [], layers):
        raise further.invalid(key, f"the same as {settings.name(key)}")
    if not all(0 <= layer <= target.layers for layer in layers):
        raise settings.invalid(key, f"layers of the target, which has {target.layers}; they are taken to be {layers}")
    return tuple(f"{layer - 1}.out" if layer else "embedding" for layer in layers)


def _further_settings(settings: Settings) -> Settings:
    """NVIDIA's releases have a section of their own, and Red Hat's say how they were trained and are to be served."""
    settings.ignore("speculators_config", "speculators_model_type", "speculators_version", "has_no_defaults_at_init")
    settings.ignore("embed_requires_grad", "target_model_type")
    further = settings.within("eagle_config")
    for key in ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"):
        further.expect(key, True)
    further.expect("use_mtp_layernorm", False)
    further.expect("next_layer_regular", True)
    further.expect("parallel_draft_step", 1)
    further.ignore("parallel_draft_heads_num_layers")
    return further


def _block_settings(settings: Settings) -> Settings:
    own = settings.within(NESTED, llama.FAMILY.defaults) if settings.given(NESTED) else settings
    own.expect("model_type", "llama")
    own.expect("bias", False)
    own.expect("use_sliding_window", False)
    own.ignore("max_window_layers")
    own.layer_types((parts.FULL,), lambda layer: parts.FULL)
    for section in (settings, own):
        section.ignore(
            "tie_word_embeddings", "max_position_embeddings"
        )  # a head or an embedding is stored, or borrowed
    return own


def _proposed_tokens(settings: Settings, target: Spec, source: Source) -> np.ndarray | None:
    """A config's `d2t` is what must be added to a draft token to give the target's. A GGUF's is the target's id."""
    size = source.tensors["d2t"].shape[0] if settings.gguf and "d2t" in source.tensors else target.vocab
    size = settings.whole("draft_vocab_size", size, most=target.vocab)
    if size == target.vocab and "d2t" not in source.tensors:
        return None
    return token_ids(source, "d2t", size, target.vocab, 0 if settings.gguf else np.arange(size))


def describe(settings: Settings, target: Spec, source: Source) -> Drafter:
    further, own = _further_settings(settings), _block_settings(settings)
    width, norm, reads = own.whole("hidden_size"), parts.norm(own), _streams_read(settings, further, target)
    require_size(settings, "target_hidden_size", target.width * target.streams, width)
    require_size(own, "vocab_size", target.vocab, target.vocab)
    on = {key: settings.flag(key) or further.flag(key) for key in SWITCHES}

    first, *rest = (Block(llama.attention(own), parts.dense(own, layer), norm) for layer in own.layers)
    changes: dict[str, Any] = {"join": NormedResidual(norm)} if on["norm_before_residual"] else {}
    first = first.changed(MIXER, layer=AttentionWithEmbedding(**fields_of(first.mixer)), **changes)
    norms = (norm if on[key] else None for key in ("norm_before_fc", "fc_norm"))
    first = Entry.before(first, FusedInput(target.width * target.streams, len(reads), *norms))

    root = "model." if "model.fc.weight" in source.tensors else ""
    numbered = rest or any(name.startswith(f"{root}layers.") for name in source.tensors)
    prefix = "blk.{}." if settings.gguf else root + ("layers.{}." if numbered else "midlayer.")
    names = {
        (0, "input_projection"): (f"{root}fc", "fc"),
        (0, "input_norm"): (f"{root}input_norm", "enc.output_norm"),
        **{(0, f"input_norm_{number}"): (f"{root}fc_norm.{number}",) * 2 for number in range(len(reads))},
        (0, "embedding_norm"): (f"{prefix.format(0)}input_layernorm", "blk.0.attn_norm"),
        (0, "mixer_norm"): (f"{prefix.format(0)}hidden_norm", "blk.0.attn_norm_2"),
        (ENDS, "embedding"): (f"{root}embed_tokens", "token_embd"),
        (ENDS, "norm"): (f"{root}norm", "output_norm"),
        (ENDS, "head"): ("lm_head", "output"),
    }
    tensors = {role: f"{spellings[settings.gguf]}.weight" for role, spellings in names.items()}
    tokens = _proposed_tokens(settings, target, source)
    vocab = target.vocab if tokens is None else len(tokens)
    lendable = ("embedding", "head")[: (width == target.width) * (1 + (vocab == target.vocab))]
    ends = DraftEnds(
        *(Head(norm), vocab, width, 1, 1.0),
        table=(target.vocab, width),
        borrowed=tuple(role for role in lendable if tensors[ENDS, role] not in source.tensors),
        feeds_back="normed" if on["norm_output"] else "stream",
    )
    return Drafter(
        *(DRAFTER, width, (first, *rest)),
        stored_as=("llama", "gguf" if settings.gguf else "safetensors"),
        tensors=tuple((*role, name) for role, name in tensors.items()),
        ends=ends if tokens is None else replace(ends, tokens=RouteTable(tokens)),
        prefix=prefix,
        reads=reads,
        first_position=0,
    )


def recognises(config: dict[str, Any]) -> bool:
    """Releases go by several names, among them plain Llama's."""
    named = f"{config.get('architectures')} {config.get('speculators_model_type')} {config.get('general.architecture')}"
    others = config.get("speculators_model_type") or any(word in named.lower() for word in ("dflash", "dspark"))
    return "eagle3" in named.lower() or ("draft_vocab_size" in config and not others)


def tables_of(drafter: Drafter) -> dict[str, np.ndarray]:
    ids = np.sort(drafter.ends.tokens.routes) if drafter.ends.tokens else np.arange(drafter.ends.vocab)
    return {"d2t": ids.astype(np.int64) - np.arange(len(ids)), "t2d": np.isin(np.arange(drafter.ends.table[0]), ids)}


# `t2d` only says which tokens `d2t` reaches.
KIND = Separate("EAGLE-3", recognises, describe, ("d2t", "t2d"), tables_of, llama.FAMILY.defaults)
