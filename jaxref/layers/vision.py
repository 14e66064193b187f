"""What lies around a vision tower's blocks: patches become its stream, and groups of patches become the text's tokens.

A tower's span has the four shifts of each patch: its row, its column, and its image's rows and columns.
"""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxref.layers.activations import ACTIVATIONS, Activation
from jaxref.layers.block import Block
from jaxref.layers.declaration import Declarations, Holds, Initial, Scope, Use, Vectors, Weight, prefixed, site, weight
from jaxref.layers.linear import BOUNDS, linear, projection
from jaxref.layers.norm import Norm

ROW, COLUMN = 0, 1


@dataclass(frozen=True)
class PatchEmbedding:
    """norm(W pixels + b + position)"""

    width: int
    size: int  # of a patch's side, in pixels
    channels: int = 3
    frames: int = 1
    frames_apart: bool = False  # each has a matrix of its own
    bias: bool = False
    centres: bool = False  # the pixels run from 0 to 1, and it reads 2 x - 1
    # A table of `side` by `side` positions, perhaps resized to each image's grid. Or `side` for each axis, summed.
    table: Literal["fixed", "resized", "by_axis"] | None = None
    side: int = 0
    norm: Norm | None = None

    @property
    def pixels(self) -> int:
        return self.channels * self.frames * self.size**2

    @property
    def matrices(self) -> tuple[str, ...]:
        return tuple(f"frame_{frame}" for frame in range(self.frames)) if self.frames_apart else ("patch",)

    def apply(self, pixels: Float[Array, "batch time pixels"], at: Scope) -> Vectors:
        pixels = 2 * pixels - 1 if self.centres else pixels
        by_matrix = pixels.reshape(*pixels.shape[:2], self.channels, len(self.matrices), -1)
        x = jnp.zeros((), pixels.dtype)
        for number, role in enumerate(self.matrices):
            x += linear(by_matrix[..., number, :].reshape(*pixels.shape[:2], -1), role, at)
        if self.table:
            assert at.span.sight and at.span.sight.shifts is not None
            x += at("position", self._position(at.span.sight.shifts, x.dtype, at))
        return at("embedding", self.norm(x, "norm", at) if self.norm else x)

    def _position(self, shifts: Int[Array, "batch time 4"], dtype: jnp.dtype, at: Scope) -> Vectors:
        table, (row, column, rows, columns) = at.weights["position"], jnp.unstack(shifts, axis=-1)
        if self.table == "fixed":
            return table.look_up(row * self.side + column, dtype)
        if self.table == "by_axis":
            return table.look_up(column, dtype) + table.look_up(self.side + row, dtype)
        corners = [
            table.look_up(above * self.side + beside, dtype) * (by_row * by_column)[..., None]
            for above, by_row in self._neighbours(row, rows, dtype)
            for beside, by_column in self._neighbours(column, columns, dtype)
        ]
        return sum(corners[1:], corners[0])

    def _neighbours(self, index: Array, size: Array, dtype: jnp.dtype) -> list[tuple[Array, Array]]:
        """Along one axis, the table's two nearest entries and their shares. The grid's corners are the table's."""
        steps = jnp.maximum(size - 1, 1)
        below, rest = jnp.divmod(index * (self.side - 1), steps)
        share = rest.astype(dtype) / steps.astype(dtype)
        return [(below, 1 - share), (jnp.minimum(below + 1, self.side - 1), share)]

    def declare(self) -> Declarations:
        for number, role in enumerate(self.matrices):
            columns = self.pixels // len(self.matrices)
            yield from projection(role, self.width, columns, bias=self.bias and not number, trained=False)
        if self.table:
            entries = 2 * self.side if self.table == "by_axis" else self.side**2
            yield weight("position", Use.TABLE, positions=entries, width=self.width)
            position = site("position", "what the table of positions adds", width=self.width)
            yield position.given(steps={"fixed": 0, "by_axis": 1, "resized": 3}[self.table])
        if self.norm:
            yield from self.norm.declare("norm", self.width)
        stream = site("embedding", "the stream that the tower's layer 0 reads", Holds.STREAM, width=self.width)
        yield stream.given(steps=1 + 2 * bool(self.norm))


@dataclass(frozen=True)
class Merger:
    """One token from a square of patches: down(activation(up(matrix(norm(join(patch_norm(x))))))), or some of that."""

    width: int  # of a patch
    side: int  # of the square
    out: int
    # Their mean, or side by side, with either the patch or the channel changing slowest.
    join: Literal["mean", "by_patch", "by_channel"]
    patch_norm: Norm | None = None
    scale: float = 1.0
    standardises: bool = False  # by a stored shift and factor for each channel
    norm: Norm | None = None
    norm_has_gain: bool = True
    matrix: int | None = None  # its rows
    hidden: int | None = None  # without it, the matrix gives the result
    activation: Activation = "gelu"
    bias: bool = False  # of up and down

    @property
    def joined(self) -> int:
        return self.width if self.join == "mean" else self.width * self.side**2

    def apply(self, squares: Float[Array, "batch time patches*width"], at: Scope) -> Vectors:
        x = squares.reshape(*squares.shape[:2], -1, self.width)
        x = self.patch_norm(x, "patch_norm", at) if self.patch_norm else x
        x = x.mean(axis=2) if self.join == "mean" else x.swapaxes(2, 3) if self.join == "by_channel" else x
        x = x.reshape(*x.shape[:2], -1) * self.scale
        if self.standardises:
            x = (x - at.weights["shift"].astype(x.dtype)) * at.weights["factor"].astype(x.dtype)
        x = at("joined", x)
        x = self.norm(x, "norm", at) if self.norm else x
        x = linear(x, "matrix", at) if self.matrix else x
        if self.hidden:
            x = linear(at("activated", ACTIVATIONS[self.activation](linear(x, "up", at))), "down", at)
        return at("out", x)

    def declare(self) -> Declarations:
        if self.patch_norm:
            yield from self.patch_norm.declare("patch_norm", self.width, patches=self.side**2)
        if self.standardises:
            yield weight("shift", Use.BIAS, channels=self.joined)
            yield weight("factor", Use.GAIN, channels=self.joined)
        joined = site("joined", "a square of patches as one vector", width=self.joined)
        yield joined.given(steps=(1 + bool(self.patch_norm)) * (self.join == "mean") + self.standardises)
        if self.norm:
            yield from self.norm.declare("norm", self.joined if self.norm_has_gain else None)
        if self.matrix:
            yield from projection("matrix", self.matrix, self.joined, "ffn_in", trained=False)
        if self.hidden:
            yield from projection(
                "up", self.hidden, self.matrix or self.joined, "ffn_in", bias=self.bias, trained=False
            )
            activated = site(
                "activated", "the up projection after its activation", Holds.ACTIVATED, neurons=self.hidden
            )
            yield activated.given(activation=self.activation)
            yield from projection("down", self.out, self.hidden, "ffn_hidden", bias=self.bias, trained=False)
        yield site("out", "a vector for each of the images' tokens", Holds.STREAM, width=self.out).given(steps=0)


@dataclass(frozen=True)
class VisionEnds:
    """The processor's `format` is named for the array that says where each patch lies, if one does."""

    patches: PatchEmbedding
    merger: Merger
    format: Literal["image_grid_thw", "image_position_ids", "image_sizes"] | None
    rope_axes: tuple[int, ...] = (ROW,)  # by which each pair of the blocks' rope turns
    window: int | None = None  # the side of a square of tokens, beyond which a layer with a window sees nothing
    # Blocks whose outputs pass mergers of their own. The k-th is added to the image's tokens after the text's layer k.
    deepstack: tuple[tuple[int, Merger], ...] = ()
    channels_last: bool = False  # in the rows of the patches' matrix

    @property
    def mergers(self) -> dict[str, Merger]:
        """By the names of their sites. Their roles begin in the same way, with underscores for dots."""
        return {f"deepstack.{level}": each for level, (_, each) in enumerate(self.deepstack)} | {"merger": self.merger}

    def merged(self, name: str, squares: Array, at: Scope) -> Vectors:
        return self.mergers[name].apply(squares, at.within(*prefixes_of(name)))

    def declare(self) -> Declarations:
        yield from self.patches.declare()
        for name, merger in self.mergers.items():
            yield from prefixed(merger.declare(), *prefixes_of(name))


def prefixes_of(merger: str) -> tuple[str, str]:
    """Of its sites, and of its roles."""
    return f"{merger}.", f"{merger.replace('.', '_')}_"


class ClippedBlock(Block):
    """Each of its projections clips what it reads, and what it gives, to stored bounds."""

    def declare(self, width: int) -> Declarations:
        for each in super().declare(width):
            yield each
            if isinstance(each, Weight) and each.use is Use.PROJECTION:
                for bound in BOUNDS:
                    initial = Initial(-3.0 if bound.endswith("min") else 3.0)
                    yield weight(f"{each.name}_{bound}", Use.OTHER, initial, scalar=1).given(sublayer=each.sublayer)
