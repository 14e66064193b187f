"""What a model computes, apart from its weights. Every part is frozen and hashable, so it can be static under jit."""

from dataclasses import dataclass, field
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "gelu_sigmoid", "relu", "sigmoid"]


@dataclass(frozen=True)
class Norm:
    """RMS norm with the gain `offset + weight`."""

    epsilon: float
    offset: float = 0.0


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True


@dataclass(frozen=True)
class TableScaling:
    """Each frequency is divided by its own entry."""

    divisors: tuple[float, ...]


@dataclass(frozen=True)
class LongRopeScaling:
    """Two tables of divisors. A run takes `long` throughout if its context exceeds `original_context`."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    original_context: int


Scaling = LinearScaling | Llama3Scaling | YarnScaling | TableScaling | LongRopeScaling


@dataclass(frozen=True)
class Rope:
    """Rotates the first `dims` channels of a head, and multiplies them by `gain`."""

    dims: int
    base: float
    pairing: Literal["halves", "neighbours"] = "halves"
    scaling: Scaling | None = None
    gain: float = 1.0


@dataclass(frozen=True)
class Temperature:
    """Queries at position p are multiplied by 1 + scale * log(1 + floor((p + 1) / interval))."""

    scale: float
    interval: int


@dataclass(frozen=True)
class Indexer:
    """Picks the `budget` keys that a query may see, in groups of `group_size` neighbours."""

    heads: int
    head_dim: int
    budget: int
    group_size: int


@dataclass(frozen=True)
class Attention:
    heads: int
    key_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int | None = None  # keys that a query sees, its own among them
    chunk: int | None = None  # a query sees only keys of its own chunk
    softcap: float | None = None
    sinks: bool = False
    # "head" norms each head and "projection" all heads as one, both before rope; "unit" has no gain, and follows rope.
    qk_norm: Literal["head", "projection", "unit"] | None = None
    gate: Literal["channel", "head"] | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    temperature: Temperature | None = None
    indexer: Indexer | None = None
    # Query head h reads key head h // (heads / key_heads) if "grouped", and h % key_heads if "tiled".
    head_order: Literal["grouped", "tiled"] = "grouped"


@dataclass(frozen=True)
class LatentAttention:
    heads: int
    query_rank: int | None
    latent_rank: int
    plain_dim: int  # the channels of a query or key that rope leaves alone
    value_dim: int
    scale: float
    rope: Rope
    norm: Norm
    bias: bool = False

    @property
    def key_width(self) -> int:
        return self.latent_rank + self.rope.dims


@dataclass(frozen=True)
class GatedDelta:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    activation: Activation = "silu"
    gate_activation: Activation = "silu"
    head_order: Literal["grouped", "tiled"] = "grouped"  # as in Attention, for value heads
    log_decay_rate: bool = True  # the checkpoint holds log A; otherwise -A

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class ClampedSwiglu:
    """g * sigmoid(alpha g) * (u + 1), with g at most `limit` and u within plus or minus `limit`."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class FeedForward:
    hidden: int
    activation: Activation | ClampedSwiglu = "silu"
    bias: bool = False


@dataclass(frozen=True)
class ExpertGroups:
    """Only experts of the best `chosen` groups compete. A group scores the sum of its `scored_by` best experts."""

    count: int
    chosen: int
    scored_by: int


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    expert: FeedForward
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True
    scale: float = 1.0
    router_bias: bool = False
    selection_bias: bool = False  # moves the choice, but not the weights
    groups: ExpertGroups | None = None
    weigh_input: bool = False  # the routing weight multiplies an expert's input instead of its output
    shared: FeedForward | None = None
    shared_gate: bool = False

    @property
    def has_runner_up(self) -> bool:
        """Whether any expert that could be chosen is passed over."""
        return self.chosen < (self.count // self.groups.count * self.groups.chosen if self.groups else self.count)


@dataclass(frozen=True)
class HyperConnections:
    """The residual stream is `streams` widths wide; each layer reads and writes a learned mix of them."""

    streams: int
    rank: int


@dataclass(frozen=True)
class NgramEmbedding:
    """Adds to the stream an embedding of the hashed 2-grams to `size`-grams that end at each token."""

    size: int
    heads_per_size: int
    dim: int
    taps: int
    boundary_token: int  # an n-gram does not reach back across this token
    rows_multiple: int  # that the table is padded to
    rows: int = 0
    multipliers: tuple[int, ...] = ()
    moduli: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()

    @property
    def heads(self) -> int:
        return (self.size - 1) * self.heads_per_size


Mixer = Attention | LatentAttention | GatedDelta


@dataclass(frozen=True)
class Block:
    mixer: Mixer
    feed_forward: FeedForward | Experts
    norm: Norm
    output_norms: bool = False  # each layer's output is normed too
    residual_scale: float = 1.0
    hyper: HyperConnections | None = None
    ngram: NgramEmbedding | None = None


@dataclass(frozen=True)
class Head:
    norm: Norm
    tied: bool = False
    divisor: float = 1.0
    softcap: float | None = None
    hyper: HyperConnections | None = None


@dataclass(frozen=True)
class Spec:
    family: str
    format: Literal["safetensors", "gguf"]  # whose tensor names and conventions the weights follow
    vocab: int
    width: int
    blocks: tuple[Block, ...]
    head: Head
    embedding_scale: float = 1.0
    trained_context: int | None = None
    draft_layers: int = 0  # stored after the last block for speculative decoding, and never run
    # What was assumed where the file could not say.
    notes: tuple[str, ...] = field(default=(), compare=False)

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def streams(self) -> int:
        return self.head.hyper.streams if self.head.hyper else 1

    def __str__(self) -> str:
        lines = [f"{self.family} ({self.format}): {self.layers} layers, width {self.width}, vocabulary {self.vocab}"]
        for block in dict.fromkeys(self.blocks):
            layers = [layer for layer, other in enumerate(self.blocks) if other == block]
            lines.append(f"  layers {_as_ranges(layers)}")
            lines += [f"    {_brief(part)}" for part in (block.ngram, block.mixer, block.feed_forward) if part]
        return "\n".join([*lines, f"  {_brief(self.head)}"])

    def _repr_pretty_(self, printer: object, cycle: bool) -> None:
        printer.text(str(self))  # type: ignore[attr-defined]


def _brief(part: object) -> str:
    """Like a dataclass's repr, without the fields that have their default."""
    if not hasattr(part, "__dataclass_fields__"):
        long_table = isinstance(part, tuple) and len(part) > 4
        return f"<{len(part)} values>" if long_table else f"{part:.10g}" if isinstance(part, float) else str(part)  # type: ignore[arg-type]
    changed = [name for name, declared in part.__dataclass_fields__.items() if getattr(part, name) != declared.default]
    return f"{type(part).__name__}({', '.join(f'{name}={_brief(getattr(part, name))}' for name in changed)})"


def _as_ranges(numbers: list[int]) -> str:
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
