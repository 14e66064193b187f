"""A user's function as a hook: what it may ask for, and what it must give."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool

from jaxref.boundary.meshes import as_the_callers
from jaxref.errors import InputError
from jaxref.hooks.patches import MASK, Edit, Look


@dataclass(frozen=True)
class HookContext:
    """The second argument of a hook that has one. `at["ffn.in"]` is an earlier site's value in this call.

    Attributes:
        name: The full name of the hook's site, such as "3.ffn.out".
        layer: Its layer's number, or None at the embedding and in the head.
    """

    name: str
    layer: int | None
    _look: Look
    _full_name: Callable[[str], str]

    @property
    def mask(self) -> Bool[Array, "batch time"]:
        """True at tokens, and False at padding."""
        return self._look(MASK.name)

    def __getitem__(self, name: str) -> Array:
        return self._look(self._full_name(name))


def as_edit(function: Callable[..., Any], name: str, layer: int | None, full_name: Callable[[str], str]) -> Edit:
    """The function, held to giving an array that can stand in its argument's place."""
    second = _second_parameter(function, name)

    @as_the_callers
    def edit(value: Array, look: Look) -> Array:
        at = HookContext(name, layer, look, full_name)
        if second is None:
            result = function(value)
        else:
            result = function(value, **{second.name: at}) if second.kind is second.KEYWORD_ONLY else function(value, at)
        if not isinstance(result, Array | np.ndarray):
            raise InputError(f"the hook on {name!r} must return an array, not {type(result).__name__}")
        if result.shape != value.shape:
            raise InputError(f"the hook on {name!r} changes the shape {value.shape} to {result.shape}")
        floats = [jnp.issubdtype(each.dtype, jnp.floating) for each in (value, result)]
        whole = jnp.issubdtype(result.dtype, jnp.integer)
        if not (floats[1] and result.dtype.itemsize >= value.dtype.itemsize if floats[0] else whole):
            raise InputError(f"the hook on {name!r} narrows or changes the type {value.dtype} to {result.dtype}")
        return jnp.asarray(result, value.dtype)

    return edit


def _second_parameter(function: Callable[..., Any], name: str) -> inspect.Parameter | None:
    """Only one without a default counts, since `lambda x, donor=donor: ...` is how a loop binds its variable."""
    try:
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    except ValueError:  # a compiled function need not have a signature
        return None
    needed = [each for each in parameters if each.default is each.empty]
    needed = [each for each in needed if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if len(needed) > 2:
        raise InputError(f"the hook on {name!r} needs {len(needed)} arguments, but is given only (value, at)")
    return needed[1] if len(needed) == 2 else None
