"""Where images stand among a call's tokens, and what that changes for the text model."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jaxtyping import Bool, Float, Int

from jaxref.boundary.arrays import as_numpy
from jaxref.errors import InputError, UnsupportedError
from jaxref.kernels.span import GivenEmbeddings, Sight, Span
from jaxref.loading.vision import vision_of
from jaxref.running.patches import OF_THE_TOKENS, TOKEN_TYPES, Patches
from jaxref.running.positions import spoilt
from jaxref.spec import Spec

Images = Mapping[str, Any]
GIVE_IMAGES = "pass the processor's outputs as images=, or to read the placeholders as text, images={}"


def placeholder_of(spec: Spec, images: Images | None) -> int | None:
    """The token that these images stand for. It may lie beyond the vocabulary."""
    if not isinstance(images, Mapping | None):
        raise InputError(f"images must map names such as pixel_values to arrays, and is a {type(images).__name__}")
    return vision_of(spec).token if images else None


def require_agreement(spec: Spec, images: Images | None, tokens: Any, real: Any, advice: str = GIVE_IMAGES) -> None:
    """Between the `tokens`, which are `real` or else padding, and the images that come with them, or do not.

    A placeholder alone may be one of some random tokens, and is read as transformers reads it without pixels.
    """
    if not spec.vision or any(isinstance(each, Tracer) for each in (tokens, real)) or images == {}:
        return
    refuse_other_media(spec, tokens, real)
    if images is None and has_run((tokens == (token := spec.vision.token)) & real):
        raise InputError(f"the tokens have an image's placeholders, id {token}, but there is no image: {advice}")
    for name in OF_THE_TOKENS:
        if images and name in images and not isinstance(images[name], Tracer):
            given = as_numpy(name, images[name])
            own = tokens == spec.vision.token if name in TOKEN_TYPES else tokens if name == "input_ids" else real
            if given.size != tokens.size or ((given.reshape(tokens.shape) != own) & (real | (own is real))).any():
                raise InputError(f"the {name} among the images does not agree with this call's tokens and padding")


def refuse_other_media(spec: Spec, tokens: np.ndarray, real: Any) -> None:
    for medium, token in spec.vision.other_tokens if spec.vision else ():
        if has_run((tokens == token) & real):
            raise UnsupportedError(f"the tokens have placeholders of {medium}, id {token}, which is not computed")


def has_run(where: np.ndarray) -> bool:
    return bool((where[..., 1:] & where[..., :-1]).any())


def require_fit(spec: Spec, span: Span, patches: Patches) -> None:
    """A run of placeholders ends only with an image, or where a processor puts a token after each row, with a row."""
    if any(isinstance(each, Tracer) for each in (span.tokens, span.lengths)):
        return
    token, counts = vision_of(spec).token, patches.grids.prod(axis=1)
    where = (np.asarray(span.tokens) == token) & (np.arange(span.tokens.shape[1]) < np.asarray(span.lengths)[:, None])
    last = where & ~np.pad(where[:, 1:], [(0, 0), (0, 1)])
    ends, whole = np.cumsum(where)[last.ravel()], np.cumsum(counts)
    breaks = np.cumsum(np.repeat(*patches.grids.T[::-1])) if patches.ends.format == "image_sizes" else whole
    by_row = np.cumsum(where.sum(axis=1))
    if by_row[-1] != whole[-1] or not np.isin(ends, breaks).all() or not np.isin(by_row, [0, *whole]).all():
        raise InputError(
            f"the images make {_listed(counts)} tokens, but the placeholders, id {token}, come in runs of "
            f"{_listed(np.diff(ends, prepend=0))}. Each image lies whole in one call"
        )


def _listed(counts: np.ndarray) -> str:
    return ", ".join(map(str, counts[:12])) + f" and so on, {counts.sum()} in all" * (len(counts) > 12) or "none"


def with_images(spec: Spec, span: Span, grids: np.ndarray | None, features: Sequence[Array]) -> Span:
    """`features` are the tower's: a row for each placeholder, from its merger and then from each of deepstack's."""
    vision = vision_of(spec)
    embeddings = _spread(vision.token, spec.layers, span, features)
    sight = Sight(axis_of_pair=vision.rope_axes or (0,))
    if vision.sees_ahead:
        ahead = _ahead(span, embeddings.where)
        sight = sight.replace(window_ahead=ahead, ahead=ahead if vision.sees_ahead == "always" else None)
    if vision.rope_axes and grids is not None:
        shifts, lags = on_grids(span, embeddings.where, grids)
        sight = sight.replace(shifts=shifts, lags=lags)
    span = span.replace(embeddings=embeddings, sight=sight)
    if isinstance(span.tokens, Tracer) or isinstance(span.lengths, Tracer):
        return spoilt(span, jnp.full(len(span.tokens), embeddings.where.sum() != len(features[0])))
    return span


def _numbered(where: Bool[Array, "batch time"]) -> Int[Array, "batch time"]:
    return (jnp.cumsum(where.ravel(), dtype=jnp.int32) - 1).reshape(where.shape).clip(0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _spread(token: int, layers: int, span: Span, features: Sequence[Float[Array, "tokens width"]]) -> GivenEmbeddings:
    where = (span.tokens == token) & span.valid
    vectors, *levels = (jnp.where(where[..., None], each[_numbered(where)], 0) for each in features)
    between = jnp.stack(levels[: layers - 1], axis=2) if levels[: layers - 1] else None
    return GivenEmbeddings(vectors, where, between, levels[layers - 1] if len(levels) >= layers else None)


@jax.jit
def _ahead(span: Span, where: Bool[Array, "batch time"]) -> Int[Array, "batch time"]:
    """How many more placeholders follow each without a break."""
    goes_on = where if span.depths is None else where & (span.depths > 0)
    goes_on = where & jnp.pad(goes_on[:, 1:], [(0, 0), (0, 1)])
    columns = jnp.arange(where.shape[1], dtype=jnp.int32)
    return lax.cummin(jnp.where(goes_on, where.shape[1], columns), axis=1, reverse=True) - columns


def on_grids(span: Span, where: Any, grids: np.ndarray) -> tuple[Array, Array]:
    """A `Sight`'s shifts and lags, for images with these rows and columns `where` the placeholders are."""
    return _on_grids(span, where, _steps(grids))


def _steps(grids: np.ndarray) -> Int[np.ndarray, "tokens 4"]:
    """Each token's time, row and column within its image, and by how much it puts positions further behind slots.

    The position stands still through an image, and then jumps by its longer side.
    """
    tables = []
    for rows, columns in grids.tolist():
        row, column = np.divmod(np.arange(rows * columns), columns)
        tables.append(np.stack([0 * row, row, column, np.ones_like(row)], axis=1))
        tables[-1][-1, -1] -= max(rows, columns)
    return np.concatenate(tables).astype(np.int32)


@jax.jit
def _on_grids(span: Span, where: Bool[Array, "batch time"], steps: Int[Array, "tokens 4"]) -> tuple[Array, Array]:
    steps = jnp.where(where[..., None], steps[_numbered(where)], 0)
    before = jnp.cumsum(steps[..., 3], axis=1, dtype=jnp.int32) - steps[..., 3]
    if span.segment_starts is not None:
        before -= jnp.take_along_axis(before, (span.segment_starts - span.start[:, None]).clip(0), axis=1)
    return steps[..., :3] - before[..., None], before + steps[..., 3]
