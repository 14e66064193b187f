"""A user's functions and captures, as hooks.

A function is traced anew at every call, so whatever it closes over is never stale. Its numbers and arrays become the
hook's data, and only its operations are static: a sweep over positions, strengths or vectors then compiles once.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.extend.core import Jaxpr, Literal, Var

from jaxref.errors import InputError
from jaxref.hooks.scope import Hook, Scope
from jaxref.hooks.sites import Site

Patch = Callable[[Array], Any]


@dataclass(frozen=True)
class Operations:
    """A traced function, equal to any other that applies the same primitives in the same way."""

    key: Any
    jaxpr: Jaxpr = field(compare=False)


class Traced(struct.PyTreeNode):
    operations: Operations = struct.field(pytree_node=False)
    constants: list[Any]

    @classmethod
    def of(cls, function: Patch, value: jax.ShapeDtypeStruct) -> "Traced":
        def with_constants_folded(x: Array) -> Array:
            with jax.ensure_compile_time_eval():
                return function(x)

        closed = jax.make_jaxpr(with_constants_folded)(value)
        constants = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))

        def as_variable(atom: Any) -> Var:
            if isinstance(atom, Literal):
                constants[variable := Var(atom.aval)] = np.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
                return variable
            return atom

        equations = [each.replace(invars=list(map(as_variable, each.invars))) for each in closed.jaxpr.eqns]
        results = list(map(as_variable, closed.jaxpr.outvars))
        jaxpr = closed.jaxpr.replace(constvars=list(constants), eqns=equations, outvars=results)
        return cls(Operations(_key(jaxpr), jaxpr), list(constants.values()))

    def __call__(self, value: Array) -> Array:
        return jax.core.eval_jaxpr(self.operations.jaxpr, self.constants, value)[0]


def _key(jaxpr: Jaxpr) -> Any:
    """Parameters that hold programs or functions compare by identity, which at worst compiles again."""
    variables = [*jaxpr.constvars, *jaxpr.invars, *(result for each in jaxpr.eqns for result in each.outvars)]
    number: dict[Any, int] = {variable: index for index, variable in enumerate(variables)}
    steps = tuple((each.primitive, tuple(each.params.items()), *map(number.get, each.invars)) for each in jaxpr.eqns)
    key = tuple(variable.aval for variable in variables), steps, tuple(map(number.get, jaxpr.outvars))
    try:
        hash(key)
    except TypeError:
        return object()
    return key


def checked(name: str, function: Patch) -> Patch:
    """The function, held to giving an array that can stand in its argument's place."""

    def patch(value: Array) -> Array:
        result = function(value)
        if not isinstance(result, Array | np.ndarray):
            raise InputError(f"the hook on {name!r} must return an array, not {type(result).__name__}")
        if result.shape != value.shape:
            raise InputError(f"the hook on {name!r} changes the shape {value.shape} to {result.shape}")
        floats = [jnp.issubdtype(each.dtype, jnp.floating) for each in (value, result)]
        whole = jnp.issubdtype(result.dtype, jnp.integer)
        if not (floats[1] and result.dtype.itemsize >= value.dtype.itemsize if floats[0] else whole):
            raise InputError(f"the hook on {name!r} narrows or changes the type {value.dtype} to {result.dtype}")
        return jnp.asarray(result, value.dtype)

    return patch


class Patcher(Hook):
    by_tile = False
    patches: dict[str, Traced]

    def wants(self, site: Site) -> bool:
        return site.name in self.patches

    def __call__(self, site: Site, value: Array, at: Scope, *, carried_on: Any = None, **_: Any) -> Array:
        """A recurrence says how a change at one token is `carried_on` to the later ones."""
        patched = self.patches[site.name](value)
        return carried_on(value, patched) if carried_on else patched


class Captured(NamedTuple):
    value: Array


class Capturer(Hook):
    by_tile = False
    names: frozenset[str] = struct.field(pytree_node=False)

    def wants(self, site: Site) -> bool:
        return site.name in self.names

    def __call__(self, site: Site, value: Array, at: Scope, **_: Any) -> Array:
        at.record[site.name] = Captured(value)
        return value
