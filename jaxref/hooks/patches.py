"""A user's functions and captures, as hooks.

A function is traced anew at every call, so whatever it closes over is never stale. Its numbers and arrays become the
hook's data, and only its operations are static: a sweep over positions, strengths or vectors then compiles once.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from jax import Array
from jax.extend.core import Jaxpr, Literal, Var

from jaxref.boundary.meshes import Look as Look, current_caller
from jaxref.hooks.scope import Hook, Scope
from jaxref.hooks.sites import Site, site

Patch = Callable[[Array], Any]
Edit = Callable[[Array, Look], Array]
MASK = site("mask of tokens", "which columns are not padding")  # no layer has it, but hooks read it like a site


@dataclass(frozen=True)
class Operations:
    """A traced function, equal to any other that applies the same primitives in the same way."""

    key: Any
    jaxpr: Jaxpr = field(compare=False)


class Traced(struct.PyTreeNode):
    operations: Operations = struct.field(pytree_node=False)
    constants: list[Any]

    @classmethod
    def of(cls, function: Callable[..., Any], *values: jax.ShapeDtypeStruct) -> "Traced":
        def with_constants_folded(*arrays: Array) -> Array:
            # Under a `shard_map`, a constant must be cast to vary as the arrays do, which cannot be done ahead.
            with nullcontext() if (caller := current_caller()) and caller.varying else jax.ensure_compile_time_eval():
                return function(*arrays)

        closed = jax.make_jaxpr(with_constants_folded)(*values)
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

    def __call__(self, *values: Array) -> Array:
        return jax.core.eval_jaxpr(self.operations.jaxpr, self.constants, *values)[0]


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


@jax.tree_util.register_static
@dataclass(frozen=True)
class Earlier:
    """Stands for a value that a hook reads: by its name within the hook's own block, or else by its full name."""

    name: str


class Patcher(Hook):
    by_tile = False
    patches: dict[str, Traced]
    reads: dict[str, list[Earlier | Array]]  # each patch's further arguments

    def wants(self, site: Site) -> bool:
        return site.name in self.patches

    def given(self, values: Mapping[str, Array]) -> "Patcher":
        """With the values of other blocks as data, so that layers which read alike share one program."""

        def filled(read: Earlier | Array) -> Earlier | Array:
            return values.get(read.name, read) if isinstance(read, Earlier) else read

        return self.replace(reads={name: list(map(filled, own)) for name, own in self.reads.items()})

    def __call__(self, site: Site, value: Array, at: Scope, *, carried_on: Any = None, **_: Any) -> Array:
        """A recurrence says how a change at one token is `carried_on` to the later ones."""

        def found(read: Earlier | Array) -> Array:
            if not isinstance(read, Earlier):
                return read
            return at.span.valid if read.name == MASK.name else at.record[read.name].value

        patched = self.patches[site.name](value, *map(found, self.reads[site.name]))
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
