"""What an engine's state holds at some position and the model's does not, as an unknown that can be fitted."""

from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxref.hooks.scope import Scope
from jaxref.hooks.sites import Holds, Site
from jaxref.kernels.attention import Operands
from jaxref.kernels.attention.formula import as_written
from jaxref.kernels.recurrence import by_token

RECURRENT = (Holds.CONVOLVED, Holds.RECALLED)  # the sites at which a recurrent layer's state shows
MASKING = 4.0  # a score that all but hides a key


class Leftovers(struct.PyTreeNode):
    """Changes to the state that the position `start` finds, in units of the state's own size.

    Cached rows are changed where they are made, so the output before `start` then means nothing. At what
    attention gives, the change is to its mask.
    """

    start: int
    changes: dict[str, Any]  # by the site at which each shows

    @classmethod
    def none(cls, start: int, time: int, sites: Iterable[Site], chosen: Collection[Site]) -> "Leftovers":
        """For the `chosen` of a block's `sites`, in a call of so many tokens."""
        shapes, memory = {}, tuple[int, ...]()
        for site in sites:
            memory = site.shape(1, 1, 0)[2:] if site.holds is Holds.MEMORY else memory
            if site in chosen:
                shapes[site.name] = (1, *memory) if site.holds is Holds.RECALLED else site.shape(1, time, time)
        return cls(start, {name: np.zeros(shape) for name, shape in shapes.items()})

    def added_to(self, site: Site, value: Array, at: Scope, context: dict[str, Any]) -> Array:
        if (change := self.changes.get(site.name)) is None:
            return value

        def only(where: Array, array: Array) -> Array:
            return jnp.where(jnp.expand_dims(where, range(2, array.ndim)), array, 0)

        since = at.span.slots - self.start
        if site.holds is Holds.RECALLED:
            # A recurrence is linear in its memory, and tokens whose inputs are zero leave it as it is.
            # It goes by token, since the triangular solves of several chunked forms can block each other on a CPU.
            size = _size(by_token(jax.lax.stop_gradient(context["inputs"]), jnp.zeros_like(change))[1], (-2, -1))
            later = jax.tree.map(lambda each: only(since >= 0, each), context["inputs"])
            return value + by_token(later._replace(values=jnp.zeros_like(later.values)), size * change)[0]
        if site.holds is Holds.ATTENDED:
            return _with_biased_keys(value, only(since < 0, MASKING * change[:, :, :1, :1]), at, context["operands"])
        # Other inputs before `start` can make anything of a convolution, for as long as it reads them.
        reached = (since >= 0) & (since < context["taps"].shape[1] - 1) if "taps" in context else since < 0
        return value + only(reached, _size(value, (1, -1)) * change)


def _with_biased_keys(heads: Array, biases: Array, at: Scope, given: Operands) -> Array:
    """One more channel adds a number to all of a key's scores, as a mask does."""
    if given.compressed is not None:
        return heads
    keys = jnp.concatenate([given.rows.keys, biases.swapaxes(1, 2) * jnp.ones_like(given.rows.keys[..., :1])], axis=-1)
    queries = jnp.concatenate([given.queries, jnp.ones_like(given.queries[..., :1])], axis=-1)
    return as_written(given.replace(queries=queries, rows=given.rows.replace(keys=keys)), at.by_tile)


def _size(array: Array, axes: tuple[int, ...]) -> Array:
    return jnp.sqrt(jnp.mean(jax.lax.stop_gradient(array) ** 2, axis=axes, keepdims=True))
