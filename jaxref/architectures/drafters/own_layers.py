"""A checkpoint's own multi-token-prediction layers. Each is a block of its family's, between a join and a norm."""

from collections.abc import Callable, Collection
from dataclasses import replace

from jaxref.architectures import DraftLayers, Family, Settings
from jaxref.drafter import Drafter, numbered
from jaxref.errors import UnsupportedError
from jaxref.layers.drafting import DraftEnds, Entry, JoinedInput
from jaxref.spec import ENDS, Spec

ROLES = (0, "input_embedding_norm"), (0, "input_hidden_norm"), (0, "input_projection"), (ENDS, "norm")
IN_LAYER = "enorm", "hnorm", "eh_proj", "shared_head.norm"
IN_MODULE = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
IN_GGUF = "nextn.enorm", "nextn.hnorm", "nextn.eh_proj", "nextn.shared_head_norm"
# Releases repeat the target's. transformers and vLLM pass over these copies, and llama.cpp uses those of a GGUF.
COPIES = "embed_tokens.", "shared_head.head."
GGUF_COPIES = {"embedding": "nextn.embed_tokens.weight", "head": "nextn.shared_head_head.weight"}
ROOTS = "", "model.", "model.language_model.", "language_model.", "language_model.model."


def draft_layers_of(family: Family) -> DraftLayers:
    if family.drafts is None:
        raise UnsupportedError(
            f"jaxref runs no draft layers of a {family.name} checkpoint's own. For a separate drafter, give its path"
        )
    return family.drafts


def describe(
    family: Family, settings: Settings, target: Spec, tensors: Collection[str], prefix_of: Callable[[int], str]
) -> tuple[Drafter, ...]:
    """Those that are among the `tensors`, or without any, that the config declares. `prefix_of` is a layer's."""
    drafts = draft_layers_of(family)
    if drafts.module and not settings.gguf:
        roots = (f"{root}{drafts.module}." for root in ROOTS)
        root = next((root for root in roots if f"{root}fc.weight" in tensors), f"{drafts.module}.")

        def places(step: int) -> tuple[str, list[str]]:
            return f"{root}layers.{step}.", [root + name for name in IN_MODULE]
    else:

        def places(step: int) -> tuple[str, list[str]]:
            prefix = prefix_of(target.layers + step)
            return prefix, [prefix + name for name in (IN_GGUF if settings.gguf else IN_LAYER)]

    count = 0 if tensors else drafts.declared(settings)
    while any(name.startswith(places(count)[0]) for name in tensors):
        count += 1

    def drafter(step: int, name: str) -> Drafter:
        (prefix, modules), block = places(step), drafts.block(settings, target.layers + step)
        own = {role: prefix + copy for role, copy in GGUF_COPIES.items() if prefix + copy in tensors}
        stated = [(*role, f"{module}.weight") for role, module in zip(ROLES, modules, strict=True)]
        ends = DraftEnds(
            *(replace(target.head, norm=block.norm, tied=False), target.vocab, target.width, 1, target.embedding_scale),
            table=(target.vocab, target.width),
            borrowed=tuple(role for role in GGUF_COPIES if role not in own),
        )
        return Drafter(
            *(name, target.width, (Entry.before(block, JoinedInput(target.width, block.norm)),)),
            tensors=(*stated, *((ENDS, *each) for each in own.items())),
            ends=ends,
            prefix=prefix,
            single_step=next(filter(settings.flag, drafts.first_step_only), None),
        )

    return tuple(drafter(step, name) for step, name in enumerate(numbered(count)))
