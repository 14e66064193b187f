"""What a model computes, apart from its weights. Every part is frozen and hashable, so it can be static under jit."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from jaxref.layers.activations import Activation
from jaxref.layers.attention import Attention
from jaxref.layers.block import Block, Sublayer
from jaxref.layers.channel_delta import ChannelDelta
from jaxref.layers.declaration import Holds, Site, Weight, by_name, changed_fields, fields_of
from jaxref.layers.experts import ExpertGroups, Experts
from jaxref.layers.feed_forward import ClampedSwiglu, FeedForward
from jaxref.layers.gated_delta import GatedDelta
from jaxref.layers.head import Ends, Head
from jaxref.layers.head_gate import HeadGate
from jaxref.layers.indexer import Indexer
from jaxref.layers.joins import HyperConnections, MixedStreams, Residual
from jaxref.layers.latent_attention import LatentAttention
from jaxref.layers.layer_inputs import LayerInputs
from jaxref.layers.mamba import Mamba
from jaxref.layers.ngram import NgramEmbedding
from jaxref.layers.norm import LayerNorm, Norm
from jaxref.layers.rope import Rope
from jaxref.layers.rope_scaling import LinearScaling, Llama3Scaling, LongRopeScaling, Scaling, TableScaling, YarnScaling
from jaxref.layers.short_convolution import ShortConvolution
from jaxref.layers.temperature import Temperature

# The parts that a family describes a model with.
__all__ = [
    "Activation", "Attention", "Block", "ChannelDelta", "ClampedSwiglu", "ExpertGroups", "Experts", "FeedForward",
    "GatedDelta", "Head", "HeadGate", "HyperConnections", "Indexer", "LatentAttention", "LayerNorm", "LinearScaling",
    "Llama3Scaling", "LongRopeScaling", "Mamba", "MixedStreams", "NgramEmbedding", "Norm", "Residual", "Rope",
    "Scaling", "ShortConvolution", "Spec", "Sublayer", "TableScaling", "Temperature", "Tower", "YarnScaling",
]  # fmt: skip


ENDS = -1  # the layer of what lies before and after a tower's blocks
VISION = "vision"  # the name of the tower that reads images


class TowerLayer(NamedTuple):
    tower: str
    layer: int

    def __str__(self) -> str:
        return self.tower if self.layer == ENDS else f"{self.tower}.{self.layer}"


MainPlace = int | None  # a layer's number, or None for the embedding and the head
Place = MainPlace | TowerLayer


@dataclass(frozen=True)
class Tower:
    """A further stack of blocks with a stream of its own, such as a drafter. Its sites are "drafter.0.mixer.query"."""

    name: str
    width: int
    blocks: tuple[Block, ...]
    prefix: str  # of its tensors' names, up to the layer's number
    ends: Any = None  # a part with `declare()`, as `Ends` is. Its sites are such as "drafter.logits"
    # The family and the format by whose names its blocks' tensors go, if they are not the model's.
    stored_as: tuple[str, Literal["safetensors", "gguf"]] | None = None
    tensors: tuple[tuple[int, str, str], ...] = ()  # any others: a layer or `ENDS`, a role, and the tensor's whole name

    def prefix_of(self, layer: int) -> str:
        return f"{self.prefix}{layer}."


@dataclass(frozen=True)
class Vision:
    """How a model reads images. Its `tower` makes vectors that take the place of the embeddings of each `token`."""

    token: int
    family: str = ""
    tower: Tower | None = None  # whose ends are `VisionEnds`
    absence: str | None = field(default=None, compare=False)  # why there is none
    refusal: str | None = field(default=None, compare=False)  # why not even an image's embeddings can be read
    other_tokens: tuple[tuple[str, int], ...] = ()  # the placeholders of media that are not computed
    stand_in: int | None = None  # the token that the text model's tables read for any placeholder
    rope_axes: tuple[int, ...] = ()  # whether each pair of its rope turns by a token's time, row or column
    sees_ahead: Literal["always", "in_windows"] | None = None  # in which layers an image's tokens all see each other
    deepstack: int = 0  # after how many of the first layers the tower adds more
    text_tokens: int | None = None  # higher ids are embedded by parts of the wrapper that are not computed

    @property
    def stand_ins(self) -> tuple[tuple[int, int], ...]:
        tokens = self.token, *dict(self.other_tokens).values()
        return () if self.stand_in is None else tuple((token, self.stand_in) for token in tokens)


@dataclass(frozen=True, order=True)
class Limit:
    """Past so many tokens, a setting that jaxref does not compute would change the model."""

    tokens: int
    key: str


@dataclass(frozen=True)
class Spec:
    """What a model computes, apart from its weights. It is hashable, so static under `jit`. Print it for a summary.

    Attributes:
        family: Its name in jaxref, such as "llama".
        format: Whose tensor names and conventions the weights follow.
        vocab: The number of tokens.
        width: The size of the residual stream.
        blocks: Each layer's description.
        head: The final norm and the output matrix.
        embedding_scale: What multiplies the embedding.
        trained_context: The longest context that the checkpoint states, if it does.
        draft_layers: How many layers are stored after the last for speculative decoding. They are never run.
        notes: What was assumed where the file could not say, and what was overridden.
        learned_positions: The rows of a table of positions that is added to the embedding, if there is one.
        layer_inputs: Gemma's inputs for each layer, if the model has them.
        limit: The most `tokens` that can be read before a setting, `key`, that jaxref does not compute takes effect.
        towers: Further stacks of blocks, which `forward` does not run.
        vision: How it reads images, if it does. That tower's weights are read only once an image needs them.
        embedding_epsilon: That of an RMS norm without gains, if one follows the embedding.
    """

    family: str
    format: Literal["safetensors", "gguf"]
    vocab: int
    width: int
    blocks: tuple[Block, ...]
    head: Head
    embedding_scale: float = 1.0
    trained_context: int | None = None
    draft_layers: int = 0
    notes: tuple[str, ...] = field(default=(), compare=False)
    learned_positions: int | None = None
    layer_inputs: LayerInputs | None = None
    limit: Limit | None = None
    towers: tuple[Tower, ...] = ()
    vision: Vision | None = None
    embedding_epsilon: float | None = None

    @property
    def layers(self) -> int:
        """The number of blocks."""
        return len(self.blocks)

    @property
    def streams(self) -> int:
        """How many residual streams lie side by side. It is 1 without hyper-connections."""
        return self.head.hyper.streams if self.head.hyper else 1

    @property
    def placeholder(self) -> int | None:
        """The id of the tokens that stand for an image, if it reads any. It may lie beyond the vocabulary."""
        return self.vision.token if self.vision else None

    @functools.cached_property
    def ends(self) -> Ends:
        """The embedding and the head, as one part."""
        sizes = self.vocab, self.width, self.streams
        most_tokens = self.limit.tokens if self.limit else None
        ends = Ends(self.head, *sizes, self.embedding_scale, self.learned_positions, self.layer_inputs, most_tokens)
        ends, vision = dataclasses.replace(ends, embedding_epsilon=self.embedding_epsilon), self.vision
        return dataclasses.replace(ends, stand_ins=vision.stand_ins, text_tokens=vision.text_tokens) if vision else ends

    def part(self, place: Place) -> Block | Ends:
        """Gives a block's description, or that of the embedding and the head.

        Args:
            place: A layer's number, or None for the embedding and the head.
        """
        if isinstance(place, TowerLayer):
            tower = self._towers[place.tower]
            return tower.ends if place.layer == ENDS else tower.blocks[place.layer]
        return self.ends if place is None else self.blocks[place]

    def places(self, tower: str | None = None) -> list[Place]:
        """Gives the place of each block in a stack.

        Args:
            tower: A tower's name, or None for the model's own layers.
        """
        if tower is None:
            return list(range(self.layers))
        return [TowerLayer(tower, layer) for layer in range(len(self._towers[tower].blocks))]

    @functools.cached_property
    def _towers(self) -> dict[str, Tower]:
        return {tower.name: tower for tower in (*self.towers, self.vision and self.vision.tower) if tower}

    def _width_at(self, place: Place) -> int:
        return self._towers[place.tower].width if isinstance(place, TowerLayer) else self.width

    def weights_of(self, place: Place) -> dict[str, Weight]:
        """Gives the weights that a part declares, by role, each with its shape.

        Args:
            place: A layer's number, or None for the embedding and the head.
        """
        return declared(Weight, self.part(place), self._width_at(place))

    def sites_of(self, place: Place) -> dict[str, Site]:
        """Gives the sites that a part declares, by their names without the layer's number.

        Args:
            place: A layer's number, or None for the embedding and the head.
        """
        return declared(Site, self.part(place), self._width_at(place))

    def site_that(self, holds: Holds, place: Place) -> Site | None:
        """Gives the last of a part's sites that holds a kind of value, or None.

        Args:
            holds: The kind of value.
            place: A layer's number, or None for the embedding and the head.
        """
        return next((site for site in reversed(self.sites_of(place).values()) if site.holds is holds), None)

    @functools.cached_property
    def routers(self) -> dict[Place, Site]:
        """The site of the routes, in each layer that chooses experts."""
        return {layer: site for layer in range(self.layers) if (site := self.site_that(Holds.ROUTES, layer))}

    @functools.cached_property
    def calls(self) -> tuple[str, ...]:
        """The names of the vectors that an engine may round, as a `RoundingCall` has them."""
        sites = (site for place in (*range(self.layers), None) for site in self.sites_of(place).values())
        return tuple(dict.fromkeys(site.call for site in sites if site.call))

    @functools.cached_property
    def short_context(self) -> int | None:
        """The longest context that takes LongRope's short factors. None if the context changes nothing."""
        angles = filter(None, (self.site_that(Holds.ANGLE, layer) for layer in range(self.layers)))
        return min(filter(None, (site.rope.short_context for site in angles)), default=None)

    def __str__(self) -> str:
        lines = [f"{self.family} ({self.format}): {self.layers} layers, width {self.width}, vocabulary {self.vocab}"]
        for block in dict.fromkeys(self.blocks):
            layers = [layer for layer, other in enumerate(self.blocks) if other == block]
            lines.append(f"  layers {as_ranges(layers)}")
            lines += [f"    {_brief(sublayer.layer)}" for sublayer in block.sublayers]
        lines.append(f"  {_brief(self.head)}")
        if tower := self.vision and self.vision.tower:
            lines.append(f"  a vision tower of {len(tower.blocks)} layers, width {tower.width}")
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def tower_places(spec: Spec, *, vision: bool = False) -> dict[TowerLayer, str]:
    """The layers and the ends of its `towers`, and perhaps of its `vision`, each with the prefix of its tensors."""
    return {
        TowerLayer(tower.name, layer): "" if layer == ENDS else tower.prefix_of(layer)
        for tower in (spec._towers.values() if vision else spec.towers)
        for layer in (*range(len(tower.blocks)), *[ENDS] * bool(tower.ends))
    }


@functools.lru_cache(maxsize=1024)
def declared(kind: type, part: Block | Ends, width: int) -> dict[str, Any]:
    """A part's weights or sites, by name."""
    return by_name(kind, part.declare(width) if isinstance(part, Block) else part.declare())


def shown_fields(part: Any) -> dict[str, Any]:
    """A part's fields as commands show them. A block has its layers by name, apart from what stands around each."""
    if isinstance(part, Block):
        layers = {each.name: each.layer for each in part.sublayers if each.roles}
        return {"mixer": part.mixer, "feed_forward": part.feed_forward, **layers, "norm": part.norm} | fields_of(part)
    hidden = "layer" if isinstance(part, Sublayer) else None
    return {name: value for name, value in fields_of(part).items() if name != hidden}


def identity(part: Any) -> str:
    """A spec as stored records know it: the fields that differ from their defaults, without notes or vision."""
    if dataclasses.is_dataclass(part):
        own = {name: each for name, each in changed_fields(part).items() if name not in ("notes", "vision")}
        fields = (f"{name}={identity(each)}" for name, each in own.items())
        return f"{type(part).__name__}({', '.join(fields)})"
    if isinstance(part, tuple):
        return f"({', '.join(map(identity, part))}{',' * (len(part) == 1)})"
    return repr(part)


def _brief(part: Any) -> str:
    """Like a dataclass's repr, without the fields that have their default."""
    if not dataclasses.is_dataclass(part):
        long_table = isinstance(part, tuple) and len(part) > 4
        return f"<{len(part)} values>" if long_table else f"{part:.10g}" if isinstance(part, float) else str(part)
    fields = (f"{name}={_brief(value)}" for name, value in changed_fields(part).items())
    return f"{type(part).__name__}({', '.join(fields)})"


def as_ranges(numbers: list[int]) -> str:
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
