"""Lets a public function be called on a caller's mesh, while the code inside it is written as for one device.

JAX puts a mesh into the types of arrays in two ways, and would ask every gather, loop and kernel to account for it. An
*explicit* axis, the default of `jax.make_mesh`, says how an array is split. Under `jax.shard_map`, a *varying* axis
says that its values differ among devices. Both are taken off the types on the way in, and put back on the way out.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
from jax import Array, lax
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType, ManualAxisType, NamedSharding, PartitionSpec

from jaxref.errors import InputError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Axes = tuple[str, ...]  # of a mesh
Look = Callable[[str], Array]  # gives a hook an earlier site's value, by its full name


class Caller(NamedTuple):
    """The mesh of a call that is under way."""

    mesh: AbstractMesh
    varying: frozenset[str]  # the axes along which any argument varies
    rows: Axes  # the explicit axes along which the batch is split
    arguments: tuple  # with their types as they were given
    memo: dict[str, Any]  # for what is worked out from those

    @property
    def explicit(self) -> Axes:
        """Inside a `shard_map`, JAX cannot take explicit axes off the types. But there nothing is split along them."""
        return () if self.mesh.manual_axes else self.mesh.explicit_axes

    @property
    def auto_mesh(self) -> AbstractMesh:
        return self.mesh.update_axis_types(dict.fromkeys(self.explicit, AxisType.Auto))

    def taken_in(self, array: Any) -> Any:
        if not (isinstance(array, Tracer) or (isinstance(array, Array) and _mesh_of(array).explicit_axes)):
            return array
        if self.varying:
            # Its transpose sums over the devices, as the gradient of a weight that they share must.
            array = lax.pcast(array, tuple(self.varying - _varying(array)), to="varying")
            array = _retyped.bind(array, before=self.varying, after=frozenset())
        if self.explicit:
            with jax.sharding.use_abstract_mesh(self.auto_mesh):
                array = jax.reshard(array, PartitionSpec())  # which moves nothing, as no axis there is explicit
        return array

    def given_out(self, array: Any, batch_axis: int = 0) -> Any:
        if not isinstance(array, Array):
            return array
        if self.explicit:
            split = [*[None] * batch_axis, self.rows] if self.rows and array.ndim else []
            array = jax.reshard(array, PartitionSpec(*split))
        return _retyped.bind(array, before=frozenset(), after=self.varying) if self.varying else array


_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)
current_caller = _caller.get


@contextlib.contextmanager
def _working_on(mesh: AbstractMesh, caller: Caller | None) -> Iterator[None]:
    token = _caller.set(caller)
    try:
        with jax.sharding.use_abstract_mesh(mesh):
            yield
    finally:
        _caller.reset(token)


def on_callers_mesh(
    batch: str, out_axes: Any = 0
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """For a function with no collectives, whose results are then split as the rows of its argument `batch` are.

    `out_axes` says where the results have the batch's axis, as for `jax.vmap`. A scalar has none.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            caller = None if current_caller() else _caller_of(signature, batch, args, kwargs)
            if caller is None:
                return function(*args, **kwargs)
            with _working_on(caller.mesh, None):
                by_place, by_name = _map(caller.taken_in, (args, kwargs))
                with _working_on(caller.auto_mesh, caller):
                    results = function(*by_place, **by_name)
                return jax.tree.map(caller.given_out, results, jax.tree.broadcast(out_axes, results))

        return call

    return decorate


def as_the_callers(hook: Callable[[Array, Look], Array]) -> Callable[[Array, Look], Array]:
    """A hook runs among the caller's own types, since it may close over the caller's arrays."""

    def call(value: Array, look: Look) -> Array:
        if (caller := current_caller()) is None:
            return hook(value, look)

        def look_inside(name: str) -> Array:
            with _working_on(caller.auto_mesh, caller):
                found = look(name)
            return caller.given_out(found)

        with _working_on(caller.mesh, None):
            result = hook(caller.given_out(value), look_inside)
            if more := tuple(sorted(_varying(result) - caller.varying)):
                raise InputError(
                    f"a hook's result varies along the mesh's axes {more}, and the call's arguments do not. "
                    f"Pass jax.lax.pcast(tokens, {more}, to='varying') for the tokens"
                )
            return caller.taken_in(result)

    return call


def is_split(array: Any) -> bool:
    """Along any explicit axis."""
    return isinstance(array, Array) and any(jax.typeof(array).sharding.spec)


def split_along(array: Any, axis: int = 0) -> Axes:
    """The explicit axes of the mesh along which one axis of an array is split."""
    names = jax.typeof(array).sharding.spec[axis] if isinstance(array, Array) else None
    return (names,) if isinstance(names, str) else names or ()


def _caller_of(signature: inspect.Signature, batch: str, args: tuple, kwargs: dict) -> Caller | None:
    mesh, arrays = jax.sharding.get_abstract_mesh(), _arrays((args, kwargs))
    if mesh.empty:
        mesh = next((each for each in map(_mesh_of, arrays) if each.explicit_axes), mesh)
    if not (mesh.explicit_axes or mesh.manual_axes):
        return None
    if mesh.manual_axes and any(map(is_split, arrays)):
        raise InputError(
            f"under a shard_map of only some axes, no argument may be split along the others, {mesh.explicit_axes}: "
            "map them all, or call jaxref outside the shard_map"
        )
    varying = frozenset().union(*map(_varying, arrays))
    rows = signature.bind(*args, **kwargs).arguments[batch]
    split = split_along(rows) if getattr(rows, "ndim", 0) > 1 else ()
    return Caller(mesh, varying, split, (*args, *kwargs.values()), {})


def _arrays(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array)]


def _map(function: Callable[[Any], Any], arguments: tuple[tuple, dict]) -> tuple[tuple, dict]:
    """An argument without arrays stays as it is, since a dict of hooks would come back in another order."""

    def of_one(argument: Any) -> Any:
        return jax.tree.map(function, argument) if _arrays(argument) else argument

    return tuple(map(of_one, arguments[0])), {name: of_one(each) for name, each in arguments[1].items()}


def _mesh_of(array: Array) -> AbstractMesh:
    return jax.typeof(array).sharding.mesh


def _varying(array: Array) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


def _type_after(array: Any, before: frozenset[str], after: frozenset[str]) -> Any:
    on_mesh = NamedSharding(jax.sharding.get_abstract_mesh(), array.sharding.spec)
    return array.update(sharding=on_mesh, manual_axis_type=ManualAxisType(varying=after))


# Changes the varying axes in an array's type, and nothing else. `pcast` can only add some, and its transpose is a sum.
_retyped = Primitive("retyped")
_retyped.def_impl(lambda array, **_: array)
_retyped.def_abstract_eval(_type_after)
mlir.register_lowering(_retyped, lambda _, array, **__: [array])
ad.deflinear2(_retyped, lambda slope, _, before, after: [_retyped.bind(slope, before=after, after=before)])
batching.defvectorized(_retyped)
