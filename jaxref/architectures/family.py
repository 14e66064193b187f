"""What it takes to describe a family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxref.architectures.settings import Settings
from jaxref.spec import Block, Place, Spec


@dataclass(frozen=True)
class Rows:
    """Part of a fused tensor. Its rows repeat the pattern of `sizes`, `repeats` times; these are the `parts` wanted."""

    sizes: tuple[int, ...]
    parts: tuple[int, ...]
    repeats: int = 1

    @property
    def total(self) -> int:
        return sum(self.sizes) * self.repeats

    def index(self) -> np.ndarray:
        pieces = np.split(np.arange(self.total).reshape(self.repeats, -1), np.cumsum(self.sizes)[:-1], axis=1)
        return np.concatenate([pieces[part].ravel() for part in self.parts])


@dataclass(frozen=True)
class Stored:
    """A tensor that may hold a weight. The name is within its layer; "{expert}" in it means one tensor an expert."""

    name: str
    rows: Rows | None = None
    transposed: bool = False
    transposed_by_head: bool = False
    depthwise: bool = False  # a convolution stored as [channels, 1, taps]
    squeezable: bool = False  # some writers leave out its first axes, whose size is 1
    shape: tuple[int, ...] | None = None  # as stored, where the rest does not imply it
    maybe_transposed: bool = False  # it is if only that gives its shape
    shards: tuple[str, ...] = ()  # what stands for "{shard}" in the name, if not 0, 1, 2 and so on
    shard_rows: tuple[int, ...] = ()  # of each of those, in a release
    outside: bool = False  # the name is whole, and not within its layer


# For each role, where to look, in order of preference.
Names = dict[str, list[Stored | str]]
Constants = Mapping[tuple[Place, str], np.ndarray]


@dataclass(frozen=True)
class Frame:
    """Where a checkpoint keeps its blocks, and what lies around them. Of several spellings, the first is the usual."""

    # Where the text model's tensors may begin. The head is outside, and the rest are within.
    roots: tuple[str, ...] = ("model.", "model.language_model.", "language_model.model.", "")
    layers: str = "layers"
    saved_layers: str | None = None  # what transformers calls them when it saves the model, if that differs
    embeddings: tuple[str, ...] = ("embed_tokens",)
    heads: tuple[str, ...] = ("lm_head",)
    names: Names = field(default_factory=dict)  # of the other weights at the ends, tried before the usual ones
    gguf_names: Names = field(default_factory=dict)
    buffers: tuple[str, ...] = ()  # endings of tensors that may be left unused, such as the masks of old checkpoints


@dataclass(frozen=True)
class DraftLayers:
    """A family's own multi-token-prediction layers."""

    block: Callable[[Settings, int], Block]  # by its number, which counts on from the last layer's
    module: str | None = None  # that holds them in safetensors, where they do not just follow the last layer
    declared: Callable[[Settings], int] = lambda settings: settings.draft_layers  # how many a release has
    first_step_only: tuple[str, ...] = ()  # flags that change the later steps in a way that jaxref does not compute


@dataclass(frozen=True)
class Media:
    """What a wrapper, whose towers jaxref does not compute, does to some ids even in plain text."""

    placeholders: Mapping[str, int]  # their usual ids, by medium
    stand_in: Callable[[Settings], int] | None = None  # from the text model's settings, the id that replaces them
    first_token: Callable[[Settings], int] | None = None  # from the wrapper's, the first id that it embeds by itself


@dataclass(frozen=True)
class Family:
    name: str
    describe: Callable[[Settings], Spec]
    model_types: tuple[str, ...]  # in config.json
    gguf_architectures: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', for keys that a config leaves out
    names: Callable[[Block], Names] = lambda block: {}  # in safetensors, tried before the usual ones
    gguf_names: Callable[[Block], Names] = lambda block: {}
    wrapper_owns_head: bool = True  # a multimodal wrapper's tie_word_embeddings overrides the text model's
    wrapper_ties_head: bool = False  # its default
    frame: Frame = field(default_factory=Frame)
    spellings: Mapping[str, str] = field(default_factory=dict)  # its own names for transformers' usual keys
    pairs_neighbours: bool = False  # in transformers too, so that GGUF's converter leaves q and k as they are
    wrappers: tuple[str, ...] = ()  # the model types of other families whose text model may be of this one
    wrapper_repeats: tuple[str, ...] = ("vocab_size", "hidden_size")  # keys of the text model's, which prevail
    text_model_may_tie_head: bool = False  # even if the wrapper says that it is not tied
    # The beginnings of the names, within a layer, of tensors that releases keep although the block does not use them.
    leftovers: Callable[[Block], tuple[str, ...]] = lambda block: ()
    gguf_scales_weights: bool = False  # the converter multiplies them, so that no adapter fits both formats
    peft_swaps_experts: bool = False  # it does not know that their stacks are stored transposed
    # Changes to a config, with whatever else must change for a width in them to be taken as it is.
    with_exact_widths: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda changes: changes
    drafts: DraftLayers | None = None
    text_type: str | None = None  # under which engines run its text model alone, if some of its own will not do
    text_class: str | None = None  # and its entry in `architectures`, if that does not follow from the type
    # Keys of releases that transformers does not read: those that must have one value, and those that may have any.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    harmless: tuple[str, ...] = ()
    wrapped_defaults: Mapping[str, Any] = field(default_factory=dict)  # further ones, for a sparse text_config
    media: "Media | None" = None
    # What a new checkpoint of this config must have for its constants, by layer and role. Any others are random.
    new_constants: Callable[[Mapping[str, Any], Spec], Constants] = lambda config, spec: {}
