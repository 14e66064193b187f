"""One block: sublayers, each of which reads the residual stream and adds to it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxref.errors import UnsupportedError
from jaxref.hooks.sites import Holds, Site, site
from jaxref.kernels.cache import KVCache
from jaxref.layers.declaration import Declarations, Initial, Layer, Scope, Use, Vectors, Weight, prefixed, weight
from jaxref.layers.joins import Join, Residual, Stream
from jaxref.layers.norm import BLOCKS_NORM, Norm


class BlockState(struct.PyTreeNode):
    """The state of each of a block's layers, under the name that the layer `keeps` it by."""

    cache: KVCache | None = None
    delta: Any = None
    ngram: Any = None
    others: dict[str, Any] = struct.field(default_factory=dict)

    @classmethod
    def of(cls, states: Iterable[tuple[Layer, Any]]) -> "BlockState":
        others: dict[str, Any] = {}
        for layer, state in states:
            others.update(zip(layer.state_names, state if len(layer.state_names) > 1 else [state], strict=False))
        return cls(others.pop("cache", None), others.pop("delta", None), others.pop("ngram", None), others)

    def part(self, layer: Layer) -> Any:
        parts = [self.others.get(name, getattr(self, name, None)) for name in layer.state_names]
        return tuple(parts) if len(parts) > 1 else next(iter(parts), None)


# What a sublayer has in common with the one before it, when the two stand side by side: the stream that they read,
# each through its own norm, or the input that one norm makes of it.
Beside = Literal["same_stream", "same_input"]
MIXER, FEED_FORWARD = "mixer", "ffn"  # the names of the usual sublayers


class SublayerInput(NamedTuple):
    """What a sublayer takes from the stream."""

    stream: Stream
    x: Vectors
    strengths: Any  # what its join needs in order to add the output


@dataclass(frozen=True)
class Sublayer:
    """stream + scale * output_norm(layer(input_scale * norm(stream))), where the `join` has the norm and the sum."""

    name: str  # of its sites, and of its norms' roles
    layer: Layer
    join: Join
    after: str  # the site of the stream once it has added to it, unless it is the block's last
    output_norm: Norm | None = None
    scale: float = 1.0
    input_scale: float = 1.0
    beside: Beside | None = None
    widths: int = 1  # how many of the model's widths the layer reads and gives
    rescales: bool = False  # the whole stream, by a learned factor, once it has added to it

    @classmethod
    def of(cls, name: str, layer: Any, norm: Norm, **settings: Any) -> "Sublayer":
        """By default it reads the stream through `norm`, which is also that of a layer which has none of its own."""
        layer = replace(layer, norm=norm) if getattr(layer, "norm", None) == BLOCKS_NORM else layer
        usual: dict[str, Any] = {"join": Residual(norm), "after": "middle" if name == MIXER else f"with_{name}"}
        sublayer = cls(name, layer, **usual | settings)
        return replace(sublayer, join=Residual(None)) if layer.norms_its_input else sublayer

    @property
    def roles(self) -> str:
        """The prefix of its layer's weights. The two usual sublayers need none."""
        return "" if self.name in (MIXER, FEED_FORWARD) else f"{self.name}_"

    def read(self, stream: Stream, previous: SublayerInput | None, at: Scope) -> SublayerInput:
        if previous and self.beside == "same_input":
            return previous
        stream = previous.stream if previous and self.beside else stream
        return SublayerInput(stream, *self.join.read(stream, at.within(f"{self.name}.", f"{self.name}_")))

    def apply(self, stream: Stream, reading: SublayerInput, state: Any, at: Scope) -> tuple[Stream, Any]:
        around, (_, x, strengths) = at.within(f"{self.name}.", f"{self.name}_"), reading
        x = x if self.input_scale == 1 else x * self.input_scale
        y, state = self.layer.apply(around("in", x), state, at.within(f"{self.name}.", self.roles))
        if self.output_norm:
            y = self.output_norm(y, "output_norm", around)
        stream = self.join.add(stream, around("out", y * self.scale), strengths)
        return stream * at.weights["output_scale"].astype(stream.dtype) if self.rescales else stream, state

    def declare(self, width: int) -> Declarations:
        sites, roles, own = f"{self.name}.", f"{self.name}_", width * self.widths
        if self.beside != "same_input":
            yield from prefixed(self.join.declare(width), sites, roles)
        yield site(f"{sites}in", "what the sublayer reads, after its norm", Holds.NORMED, width=own).given(steps=0)
        yield from prefixed(map(self._with_own_call, self.layer.declare(own)), sites, self.roles)
        if self.output_norm:
            yield from prefixed(self.output_norm.declare("output_norm", own), sites, roles)
        yield site(f"{sites}out", "what the sublayer adds to the stream", Holds.UPDATE, width=own)
        if self.rescales:
            yield weight("output_scale", Use.OTHER, Initial(1.0), scalar=1)

    def _with_own_call(self, declared: Weight | Site) -> Weight | Site:
        """A second mixer reads other vectors than the first, so near calls must tell the two apart."""
        if not self.roles or isinstance(declared, Weight) or declared.call is None:
            return declared
        return replace(declared, call=declared.call.replace(MIXER, self.name))


@dataclass(frozen=True, init=False)
class Block:
    """Sublayers in turn. `Block(mixer, feed_forward, norm)` is the usual pair, of which either may be None:

        middle = x + mixer(norm(x))        out = middle + feed_forward(norm(middle))

    Any `settings` are fields of both `Sublayer`s, such as `output_norm`. Any other `sublayers` come before the pair.
    """

    sublayers: tuple[Sublayer, ...]

    def __init__(
        self,
        mixer: Layer | None = None,
        feed_forward: Layer | None = None,
        norm: Norm = BLOCKS_NORM,
        *,
        sublayers: Iterable[Sublayer] = (),
        **settings: Any,
    ) -> None:
        pair = {MIXER: mixer, FEED_FORWARD: feed_forward}
        held = [*sublayers, *(Sublayer.of(name, layer, norm, **settings) for name, layer in pair.items() if layer)]
        if not held:
            raise UnsupportedError("a block needs a mixer or a feed-forward layer")
        for names in ([each.name for each in held], [name for each in held for name in each.layer.state_names]):
            if len(names) > len(set(names)):
                raise UnsupportedError(
                    f"a block's layers, and their states, must go under different names, not {names}"
                )
        object.__setattr__(self, "sublayers", (replace(held[0], beside=None), *held[1:]))

    def apply(self, stream: Stream, state: BlockState, at: Scope) -> tuple[Stream, BlockState]:
        """Of a cache, the new state holds only this call's rows. They are appended once every block has succeeded."""
        states, reading = [], None
        for sublayer in self.sublayers:
            reading = sublayer.read(stream, reading, at)
            stream, own = sublayer.apply(stream, reading, state.part(sublayer.layer), at)
            stream = at(self._site_after(sublayer), stream)
            states.append((sublayer.layer, own))
        return stream, BlockState.of(states)

    def declare(self, width: int) -> Declarations:
        for sublayer in self.sublayers:
            for each in sublayer.declare(width):
                yield replace(each, sublayer=sublayer.name) if isinstance(each, Weight) else each
            meaning = f"the stream after the {sublayer.name}"
            yield site(self._site_after(sublayer), meaning, Holds.STREAM, width=width * self.streams)

    def init_state(self, width: int, batch: int, capacity: int, dtype: np.dtype) -> BlockState:
        def zeros(*shape: int) -> Array:
            return jnp.zeros((batch, *shape), dtype)

        return BlockState.of(
            (each.layer, each.layer.init_state(zeros, width * each.widths, capacity)) for each in self.sublayers
        )

    def _site_after(self, sublayer: Sublayer) -> str:
        return "out" if sublayer is self.sublayers[-1] else sublayer.after

    def sublayer(self, name: str) -> Sublayer | None:
        return next((each for each in self.sublayers if each.name == name), None)

    def changed(self, *names: str, **settings: Any) -> "Block":
        """With other values for some fields of the named sublayers, or of all."""
        own = names or [each.name for each in self.sublayers]
        return Block(sublayers=(replace(each, **settings) if each.name in own else each for each in self.sublayers))

    @property
    def mixer(self) -> Layer | None:
        return own.layer if (own := self.sublayer(MIXER)) else None

    @property
    def feed_forward(self) -> Layer | None:
        return own.layer if (own := self.sublayer(FEED_FORWARD)) else None

    @property
    def norm(self) -> Norm:
        """The first that stands around a sublayer."""
        return next(norm for each in self.sublayers for norm in (each.join.norm, each.output_norm) if norm)

    @property
    def streams(self) -> int:
        return max(each.join.hyper.streams if each.join.hyper else 1 for each in self.sublayers)

    @property
    def shares(self) -> bool:
        return any(sublayer.layer.shares for sublayer in self.sublayers)

    @property
    def needs_x64(self) -> bool:
        return any(sublayer.layer.needs_x64 for sublayer in self.sublayers)

    @property
    def numbered(self) -> bool:
        return any(sublayer.layer.numbered for sublayer in self.sublayers)
