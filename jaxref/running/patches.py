"""A processor's outputs, checked, as one row of patches in the order in which a tower reads them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jaxtyping import Float, Int

from jaxref.boundary.arrays import as_numpy
from jaxref.boundary.tokens import whole_numbers
from jaxref.errors import InputError, UnsupportedError
from jaxref.kernels.span import Sight, Span, pad_time
from jaxref.layers.vision import VisionEnds

PIXELS = "pixel_values"
# A processor gives these too. They repeat the call's tokens, with which they must agree.
TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"
OF_THE_TOKENS = "input_ids", "attention_mask", *TOKEN_TYPES
COUNTS = "num_soft_tokens_per_image", "num_crops"  # and these only sum up the other arrays


class Image(NamedTuple):
    pixels: Any  # [patches, pixels]
    places: Int[np.ndarray, "patches 2"]  # the row and the column of each

    @property
    def grid(self) -> np.ndarray:
        return self.places.max(axis=0) + 1


@dataclass(frozen=True)
class Patches:
    ends: VisionEnds
    pixels: Float[Array, "patches pixels"] | Any
    places: Int[np.ndarray, "patches 4"]  # as a tower's span has them
    images: Int[np.ndarray, " patches"]  # the number of each one's image
    windows: Int[np.ndarray, " patches"]  # and of its window there
    squares: Int[np.ndarray, "tokens side*side"]  # the patches of each token
    grids: Int[np.ndarray, "images 2"]  # the rows and columns of each image's tokens

    @classmethod
    def of(cls, ends: VisionEnds, given: Mapping[str, Any]) -> "Patches":
        images = [_by_window(ends, image) for image in _images(ends, given)]
        counts = [len(image.places) for image in images]
        firsts = np.cumsum([0, *counts[:-1]])
        return cls(
            ends,
            (jnp if isinstance(images[0].pixels, Tracer) else np).concatenate([image.pixels for image in images]),
            np.concatenate([np.hstack(np.broadcast_arrays(image.places, image.grid)) for image in images]),
            np.repeat(np.arange(len(images)), counts),
            np.concatenate([_windows(ends, image) for image in images]),
            np.concatenate([first + _squares(ends, image) for first, image in zip(firsts, images, strict=True)]),
            np.array([image.grid // ends.merger.side for image in images]),
        )

    def span(self, time: int) -> Span:
        """Padded to `time`. A patch sees the whole of its image, or in a layer with a window, the whole of that."""

        def padded(values: np.ndarray) -> Any:
            return pad_time(values[None].astype(np.int32), time)

        behind, ahead = _within_runs(self.images)
        sight = Sight(padded(self.places), self.ends.rope_axes, ahead=padded(ahead))
        if self.ends.window:
            in_window = _within_runs(self.images * (self.windows.max() + 1) + self.windows)
            sight = sight.replace(window_behind=padded(in_window[0]), window_ahead=padded(in_window[1]))
        span = Span.of([np.zeros(len(behind), np.int32)], time)
        starts = np.arange(time, dtype=np.int32) - padded(behind)
        return span.replace(position_ids=span.tokens, segment_starts=starts, sight=sight)


def _within_runs(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of sorted numbers, how many equal ones lie before each, and how many after it."""
    index = np.arange(len(numbers))
    return index - np.searchsorted(numbers, numbers), np.searchsorted(numbers, numbers, "right") - 1 - index


def _windows(ends: VisionEnds, image: Image) -> np.ndarray:
    row, column = (image.places // ((ends.window or image.grid.max()) * ends.merger.side)).T
    return row * image.grid[1] + column


def _by_window(ends: VisionEnds, image: Image) -> Image:
    if not ends.window:
        return image
    order = np.argsort(_windows(ends, image), kind="stable")
    return Image(image.pixels[order], image.places[order])


def _squares(ends: VisionEnds, image: Image) -> np.ndarray:
    """Patches beyond the last whole square belong to no token."""
    side, numbers = ends.merger.side, np.zeros(image.grid, np.int32)
    numbers[*image.places.T] = np.arange(len(image.places))
    rows, columns = image.grid // side
    if not rows * columns:
        raise InputError(
            f"an image of {image.grid.tolist()} patches is smaller than a token, which is {side} by {side}"
        )
    return (
        numbers[: rows * side, : columns * side].reshape(rows, side, columns, side).swapaxes(1, 2).reshape(-1, side**2)
    )


def _images(ends: VisionEnds, given: Mapping[str, Any]) -> list[Image]:
    takes = [PIXELS, *filter(None, [ends.format])]
    if unread := [name for name in given if name not in (*takes, *OF_THE_TOKENS, *COUNTS)]:
        if any(word in str(unread[0]) for word in ("video", "second_per", "input_features")):
            raise UnsupportedError(f"images has {unread[0]!r}: video and audio are not computed")
        raise InputError(f"images has {unread[0]!r}, which this model does not read. It takes {' and '.join(takes)}")
    if lacking := [name for name in takes if name not in given and name != "image_sizes"]:
        raise InputError(f"images has no {lacking[0]!r}. This model takes {' and '.join(takes)}, from its processor")
    if isinstance(layout := given.get(ends.format or ""), Tracer):
        raise InputError(f"{ends.format} decides the shapes of a run, so under jit it must be a constant")
    layout = None if layout is None else whole_numbers(str(ends.format), layout).astype(np.int64)
    read = {"image_grid_thw": _in_squares, "image_position_ids": _with_positions}.get(ends.format or "", _whole)
    return list(read(ends, _pixels(given[PIXELS]), layout))


def _pixels(given: Any) -> Any:
    pixels = given if isinstance(given, Tracer) else as_numpy(PIXELS, given)
    if not jnp.issubdtype(pixels.dtype, jnp.floating):
        raise InputError(f"{PIXELS} must be floats, as a processor has scaled them, and not {pixels.dtype}")
    if not isinstance(pixels, Tracer) and not np.isfinite(pixels).all():
        raise InputError(f"{PIXELS} has values that are not finite")
    return pixels


def _require_shape(name: str, array: Any, *axes: int | str) -> None:
    sizes = zip(array.shape, axes, strict=False)
    if array.ndim != len(axes) or not array.size or any(isinstance(own, int) and own != size for size, own in sizes):
        raise InputError(f"{name} must be [{', '.join(map(str, axes))}], and has the shape {list(array.shape)}")


def _raster(rows: int, columns: int) -> np.ndarray:
    return np.indices((rows, columns)).transpose(1, 2, 0)


def _in_squares(ends: VisionEnds, pixels: Any, grids: Any) -> Iterator[Image]:
    """Qwen's: all the patches in a row, with each token's together."""
    _require_shape("image_grid_thw", grids, "images", 3)
    side, first = ends.merger.side, 0
    if (grids[:, 0] != 1).any():
        raise UnsupportedError("image_grid_thw must have one frame for each image: video is not computed")
    if (grids < 1).any() or (grids[:, 1:] % side).any():
        raise InputError(f"the rows and columns of image_grid_thw must be multiples of {side}, not {grids.tolist()}")
    _require_shape(
        f"for this image_grid_thw, {PIXELS}", pixels, sum(map(math.prod, grids.tolist())), ends.patches.pixels
    )
    for _, rows, columns in grids.tolist():
        places = _raster(rows, columns).reshape(rows // side, side, columns // side, side, 2).swapaxes(1, 2)
        yield Image(pixels[first : (first := first + rows * columns)], places.reshape(-1, 2))


def _with_positions(ends: VisionEnds, pixels: Any, positions: Any) -> Iterator[Image]:
    """Gemma 4's: each patch has its column and its row, or -1 for both if it is padding."""
    own, side = ends.patches, ends.merger.side
    _require_shape(PIXELS, pixels, "images", "patches", own.pixels)
    _require_shape("image_position_ids", positions, *pixels.shape[:2], 2)
    if not ends.channels_last:
        pixels = pixels.reshape(*pixels.shape[:2], -1, own.channels).swapaxes(2, 3).reshape(pixels.shape)
    for number, places in enumerate(positions[..., ::-1]):
        image = Image(pixels[number][kept := np.flatnonzero((places != -1).any(axis=1))], places[kept])
        is_grid = len(kept) and 0 <= image.places.min() <= image.places.max() < own.side
        if (
            not is_grid
            or (image.grid % side).any()
            or {len(kept), len(np.unique(image.places, axis=0))} != {image.grid.prod()}
        ):
            raise InputError(
                f"image {number} of image_position_ids must fill a grid, whose sides are multiples of {side} "
                f"and at most {own.side}"
            )
        yield image


def _whole(ends: VisionEnds, pixels: Any, sizes: Any) -> Iterator[Image]:
    """Whole images, padded to the largest if their `sizes` are given."""
    own = ends.patches
    _require_shape(PIXELS, pixels, "images", own.channels, "height", "width")
    if own.table and any(side // own.size != own.side for side in pixels.shape[2:]):
        _require_shape(PIXELS, pixels, "images", own.channels, *[own.side * own.size] * 2)
    sizes = np.tile(pixels.shape[2:], (len(pixels), 1)) if sizes is None else sizes
    _require_shape("image_sizes", sizes, len(pixels), 2)
    if (sizes < own.size).any() or (sizes > pixels.shape[2:]).any():
        limits = f"one patch of {own.size} pixels and the {list(pixels.shape[2:])} of {PIXELS}"
        raise InputError(f"image_sizes must lie between {limits}, not {sizes.tolist()}")
    for number, (rows, columns) in enumerate((sizes // own.size).tolist()):
        image = pixels[number, :, : rows * own.size, : columns * own.size]
        image = image.reshape(own.channels, rows, own.size, columns, own.size).transpose(1, 3, 0, 2, 4)
        yield Image(image.reshape(rows * columns, -1), _raster(rows, columns).reshape(-1, 2))
