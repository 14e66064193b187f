"""A caller's tokens, lengths and masks, checked, and laid out as the executor reads them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jaxtyping import Int

from jaxref.boundary.arrays import as_numpy
from jaxref.boundary.tokens import check_range, whole_numbers
from jaxref.errors import CapacityError, InputError
from jaxref.hooks.patches import Patch
from jaxref.hooks.sites import Site
from jaxref.kernels.span import Span, pad_time
from jaxref.kernels.tiles import bucket
from jaxref.running.backward import Batch
from jaxref.running.placeholders import Images, placeholder_of, require_agreement
from jaxref.running.positions import positioned, spoilt
from jaxref.spec import Spec
from jaxref.state import State


class CallerRows(NamedTuple):
    """The executor takes each row's tokens first and its padding last. `order` has the caller's column of each."""

    span: Span
    time: int  # as the caller gave it
    order: Int[Array, "batch time"] | None

    @classmethod
    def of(
        cls,
        spec: Spec,
        tokens: Any,
        lengths: Any,
        attention_mask: Any,
        state: State | None = None,
        *,
        position_ids: Any = None,
        images: Images | None = None,
        exact: bool = False,
    ) -> "CallerRows":
        """Checks what the host can see. Unless the length must stay `exact`, it is padded to one of a few."""
        tokens, start = as_whole("tokens", tokens), None if state is None else state.position
        if tokens.ndim != 2 or not tokens.size or (start is not None and len(tokens) != len(start)):
            batch = "batch" if start is None else len(start)
            raise InputError(
                f"tokens must be whole numbers of shape ({batch}, time), not {tokens.dtype} {tokens.shape}"
            )
        real, sound = _real(tokens.shape, lengths, attention_mask)
        placeholder = placeholder_of(spec, images)
        require_agreement(spec, images, tokens, real)
        if isinstance(tokens, Tracer) or isinstance(real, Tracer):
            # Checked before narrowing to int32, which could wrap a bad id into range. Token -1 reads as NaN.
            wide = jnp.asarray(tokens).astype(int)
            known = (wide < spec.vocab) | (wide == (placeholder or 0))
            tokens = jnp.where(real, jnp.where((wide >= 0) & known & sound, wide, -1), 0)
            exact = True  # under the caller's jit each length is a program of its own, so padding would buy nothing
        else:
            check_range(tokens := np.where(real, tokens, 0), spec.vocab, spared=placeholder)
        lengths, time = real.sum(axis=1).astype(np.int32), tokens.shape[1]
        order = None if attention_mask is None else (~real).argsort(axis=1, stable=True)
        tokens = pad_time(_reordered(tokens.astype(np.int32), order, 1), time if exact else bucket(time))
        slots: Any = np.zeros(len(tokens), np.int32) if start is None else start
        rows = cls(Span(tokens, slots, lengths, lengths), time, order)
        position_ids = None if position_ids is None else rows.packed(_for_each_row(position_ids, real.shape))
        return rows._replace(span=positioned(rows.span, position_ids, state))

    def packed(self, array: Any, filling: int = 0) -> Any:
        """From the caller's columns to the executor's."""
        return pad_time(_reordered(array, self.order, 1), self.span.tokens.shape[1], filling)

    def unpacked(self, array: Any, axis: int = 1) -> Any:
        array = array[(slice(None),) * axis + (slice(self.time),)]
        return array if self.order is None else _reordered(array, self.order.argsort(axis=1), axis)

    def view(self, site: Site, patch: Patch, value: Array) -> Array:
        """A hook sees the caller's columns, among the keys too."""
        patched = _reordered(patch(self.shown(site, value)), self.order, site.time_axis)
        if (axis := site.key_axis) is None or self.order is None:
            return patched
        return _reordered(patched, self._key_order(value.shape[axis]), axis)

    def shown(self, site: Site, value: Array) -> Array:
        """A site's value in the caller's columns. Among the keys, these follow the keys of earlier calls."""
        value = self.unpacked(value, site.time_axis)
        if (axis := site.key_axis) is None or self.order is None:
            return value
        return _reordered(value, self._key_order(value.shape[axis]).argsort(axis=1), axis)

    @property
    def padding_before_last(self) -> Any:
        """How many columns of padding lie before each row's last token."""
        if self.order is None:
            return 0
        is_token = np.arange(self.time) < self.span.lengths[:, None]
        return ((self.order + 1) * is_token).max(axis=1) - self.span.lengths

    def _key_order(self, keys: int) -> Int[Array, "batch keys"]:
        """As `order`, for the rows of the cache."""
        assert self.order is not None
        columns = jnp.arange(keys, dtype=jnp.int32) - self.span.start[:, None]
        places = jnp.take_along_axis(self.order.argsort(axis=1), columns.clip(0, self.time - 1), axis=1)
        is_empty = (columns >= self.time) | ((columns >= 0) & (places >= self.span.lengths[:, None]))
        return is_empty.argsort(axis=1, stable=True)


def for_loss(
    spec: Spec,
    tokens: Any,
    mask: Any,
    lengths: Any,
    attention_mask: Any,
    dtype: np.dtype,
    *,
    position_ids: Any = None,
    images: Images | None = None,
    exact: bool = False,
) -> tuple[CallerRows, Batch]:
    """One sequence counts as a batch of one. No sequence's first token is a target."""
    tokens = as_whole("tokens", tokens)
    if tokens.ndim == 0 or tokens.shape[-1] < 2:
        raise InputError(
            f"a next-token loss needs at least 2 tokens, not {tokens.size and np.atleast_1d(tokens).shape[-1]}"
        )
    mask, attention_mask = (
        each if each is None or isinstance(each, Tracer) else as_numpy("a mask", each)
        for each in (mask, attention_mask)
    )
    if mask is not None and mask.shape != tokens.shape:
        raise InputError(f"the mask has the shape {mask.shape}, and the tokens {tokens.shape}")
    if tokens.ndim == 1:
        tokens, mask, attention_mask = (each if each is None else each[None] for each in (tokens, mask, attention_mask))
    rows = CallerRows.of(spec, tokens, lengths, attention_mask, position_ids=position_ids, images=images, exact=exact)
    # Where the tokens are known this stays on the host, as an accelerator would stand idle through each small step.
    valid = rows.span.lengths[:, None] > np.arange(rows.span.tokens.shape[1], dtype=np.int32)
    if rows.span.position_ids is not None:
        valid = valid & (rows.span.position_ids != 0)
    ids = rows.span.tokens
    if images:  # a placeholder that lies beyond the vocabulary cannot be predicted
        valid, ids = valid & (ids < spec.vocab), ids * (ids < spec.vocab)
    counted = valid.astype(dtype) * (1 if mask is None else rows.packed(mask.astype(dtype)))
    counted, targets = (pad_time(each[:, 1:], each.shape[1]) for each in (counted, ids))
    return rows, Batch(rows.span, targets, counted)


def in_context(batch: Batch, context: int | None, time: int) -> Batch:
    """With a declared context in place of each row's own length."""
    if context is None:
        return batch
    span = batch.span
    if span.position_ids is not None:
        if isinstance(span.context, Tracer):
            span, time = spoilt(span, span.context.max(axis=1) > context), 0
        else:
            time = int(span.context.max())
    if time > context:
        raise CapacityError(f"{time} tokens exceed the declared context of {context}")
    return batch._replace(span=span.replace(context=np.full(len(batch.targets), context, np.int32)))


def with_shares(batch: Batch) -> Batch:
    """Each position's share of the mean, in place of its weight."""
    if not isinstance(batch.shares, Tracer) and not (batch.shares.min() >= 0 and 0 < batch.shares.sum() < np.inf):
        raise InputError("the mask must be finite, not negative, and count some token after a sequence's first")
    return batch._replace(shares=batch.shares / batch.shares.sum())


def as_whole(name: str, values: Any) -> Any:
    if isinstance(values, Tracer) and values.dtype.kind not in "iu":
        raise InputError(f"{name} must be whole numbers, not {values.dtype}")
    return values if isinstance(values, Tracer) else whole_numbers(name, values)


def _for_each_row(position_ids: Any, shape: tuple[int, int]) -> Any:
    """As in transformers, one row of them may stand for all."""
    ids = as_whole("position_ids", position_ids)
    if ids.shape not in (shape, shape[1:], (1, shape[1])):
        raise InputError(f"position_ids has the shape {ids.shape}, but should have one for each token: {shape}")
    return (jnp if isinstance(ids, Tracer) else np).broadcast_to(ids, shape)


def _real(shape: tuple[int, int], lengths: Any, attention_mask: Any) -> tuple[Any, Any]:
    """Which columns hold tokens, and whether each row's description was sound, which under jit cannot be refused."""
    batch, time = shape
    if attention_mask is not None:
        if lengths is not None:
            raise InputError("give lengths or an attention_mask, not both")
        given = attention_mask if isinstance(attention_mask, Tracer) else as_numpy("attention_mask", attention_mask)
        if given.shape != shape:
            raise InputError(f"attention_mask has the shape {given.shape}, but covers just this call's tokens, {shape}")
        sound = ((given == 0) | (given == 1)).all(axis=1, keepdims=True)
        if not isinstance(sound, Tracer) and not sound.all():
            raise InputError("attention_mask must hold 1 for a token and 0 for padding")
        return given != 0, sound
    lengths = np.full(batch, time) if lengths is None else as_whole("lengths", lengths)
    if lengths.shape != (batch,):
        raise InputError(f"lengths must be whole numbers of shape {(batch,)}, not {lengths.dtype} {lengths.shape}")
    sound = ((lengths >= 0) & (lengths <= time))[:, None]
    if not isinstance(sound, Tracer) and not sound.all():
        raise InputError(f"lengths must lie between 0 and the {time} tokens of a row, not {lengths.tolist()}")
    return (lengths[:, None] > np.arange(time, dtype=np.int32)) | ~sound, sound


def _reordered(array: Any, order: Any, axis: int) -> Any:
    if order is None:
        return array
    index = order.reshape(len(order), *[1] * (axis - 1), -1, *[1] * (array.ndim - axis - 1))
    on_host = isinstance(array, np.ndarray) and isinstance(order, np.ndarray)
    return (np if on_host else jnp).take_along_axis(array, index, axis)
