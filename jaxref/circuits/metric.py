"""A user's metric of the logits. Most read only the last position, and then the head need compute no other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.extend.core import Jaxpr, Literal
from jaxtyping import Bool, Float, Int

from jaxref.errors import InputError
from jaxref.hooks.patches import Traced
from jaxref.running.rows import CallerRows

# Primitives whose result is made of elements of their first operand, whatever those are.
SELECTING = "slice", "dynamic_slice", "gather", "squeeze", "reshape", "transpose", "broadcast_in_dim"
Logits = Float[Array, "batch some vocab"]


@dataclass(frozen=True)
class Metric:
    function: Callable[[Array], Array]
    traced: Traced | None  # if JAX can trace it
    columns: Int[Array, "batch some"]  # of the executor's rows, whose logits it needs
    places: Int[Array, "batch time"]  # among those, of each of the caller's columns. Padding has -1

    @classmethod
    def of(cls, given: Any, rows: CallerRows, vocab: int, dtype: np.dtype, *, every_column: bool) -> "Metric":
        if not callable(given):
            raise InputError(f"the metric must be a function of the logits, not a {type(given).__name__}")

        def function(logits: Array) -> Array:
            if not isinstance(result := given(logits), Array | np.ndarray | np.number | float | int):
                raise InputError(f"the metric must return a number or an array, not {type(result).__name__}")
            return jnp.asarray(result)

        shape = (*rows.span.tokens.shape, vocab)
        try:
            traced = Traced.of(function, jax.ShapeDtypeStruct(shape, dtype))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            traced = None
        every = np.broadcast_to(np.arange(rows.time, dtype=np.int32), shape[:2])
        columns, places = every, rows.unpacked(every)
        if traced and not every_column:
            read = positions_read(traced, shape, dtype)
            columns, places = places[:, read], np.searchsorted(read, every).astype(np.int32)
        return cls(function, traced, jnp.asarray(columns), jnp.where(rows.unpacked(rows.span.valid), places, -1))

    def of_each(self, logits: Float[Array, "runs batch some vocab"]) -> Array:
        if self.traced:
            return _of_each(self.traced, logits, self.places)
        return jnp.stack([self.function(_as_callers(each, self.places)) for each in logits])

    def require_slope(self) -> None:
        result: Any = self.traced and self.traced.operations.jaxpr.outvars[0].aval
        if result is None or result.shape or not jnp.issubdtype(result.dtype, jnp.floating):
            raise InputError("for its gradient, the metric must be a JAX function that returns one float")

    def with_slope(self, logits: Logits) -> tuple[Array, Logits]:
        return _with_slope(self.traced, logits, self.places)


def _as_callers(logits: Logits, places: Array) -> Float[Array, "batch time vocab"]:
    """Where the metric does not read, they are those of some other position."""
    return jnp.where(places[..., None] < 0, 0, jnp.take_along_axis(logits, places[..., None], 1, mode="clip"))


@jax.jit
def _of_each(metric: Traced, logits: Array, places: Array) -> Array:
    return lax.map(lambda own: metric(_as_callers(own, places)), logits)


@jax.jit
def _with_slope(metric: Traced, logits: Logits, places: Array) -> tuple[Array, Logits]:
    return jax.value_and_grad(lambda own: metric(_as_callers(own, places)))(logits)


def positions_read(metric: Traced, shape: tuple[int, ...], dtype: np.dtype) -> Int[np.ndarray, " some"]:
    """Every position that can matter, and at least one.

    The metric's indexing is run on an array of positions. Whatever reaches any other operation counts as read.
    """
    read: Bool[np.ndarray, " time"] = np.zeros(shape[1], bool)

    def use(values: list[Any]) -> None:
        for each in values:
            if isinstance(each, _Selected) and not read.all():
                read[:] |= np.isin(np.arange(len(read)), each.positions, kind="sort")

    with jax.ensure_compile_time_eval():
        positions = jnp.broadcast_to(jnp.arange(shape[1], dtype=dtype)[:, None], shape)
        use(_followed(metric.operations.jaxpr, [*metric.constants, _Selected(positions)], use))
    return np.flatnonzero(read) if read.any() else np.zeros(1, int)


@dataclass(frozen=True)
class _Selected:
    """Some logits, each replaced by its position."""

    positions: Array


def _followed(jaxpr: Jaxpr, arguments: list[Any], use: Callable[[list[Any]], None]) -> list[Any]:
    """Each result is a constant, `_Selected`, or None if it is neither."""
    known = [None if isinstance(each, Tracer) else each for each in arguments]
    values: dict[Any, Any] = dict(zip([*jaxpr.constvars, *jaxpr.invars], known, strict=True))

    def value(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values.get(atom)

    for step in jaxpr.eqns:
        operands, primitive, results = list(map(value, step.invars)), step.primitive, list[Any]()
        constant = [each is not None and not isinstance(each, _Selected) for each in operands]
        if primitive.name == "jit":
            results = _followed(step.params["jaxpr"].jaxpr, [*step.params["jaxpr"].consts, *operands], use)
        elif primitive.name in SELECTING and isinstance(operands[0], _Selected) and all(constant[1:]):
            results = [_Selected(primitive.bind(operands[0].positions, *operands[1:], **step.params))]
        elif all(constant) and not (primitive.multiple_results or step.effects):
            results = [primitive.bind(*operands, **step.params)]
        else:
            use(operands)
        values.update(zip(step.outvars, results, strict=False))
    return list(map(value, jaxpr.outvars))
