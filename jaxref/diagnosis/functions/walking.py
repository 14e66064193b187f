"""Evaluates a jaxpr with a rule of one's own for each primitive, through calls, loops and branches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxref.diagnosis.functions.primitives import CALLS


@dataclass(frozen=True)
class Value:
    """An array, with what is known of it before the program runs."""

    array: Array
    narrow: bool = False  # the engine's type holds it exactly
    table: bool = False  # it is made only of constants and float32 operands, as rope's angles are
    drift: Array | None = None  # how far a second evaluation of the product that it comes from would differ
    flipped: bool = False  # it is an array reversed, as the weight is in a convolution's backward pass


Rule = Callable[[JaxprEqn, list[Value]], list[Value]]


@dataclass(frozen=True)
class Walker:
    """Every float is widened to float64, whatever type the program gave it."""

    rule: Rule
    constant: Callable[[Any], Value]
    within: Mapping[str, Rule] = field(default_factory=dict)  # the rules inside jitted functions of these names

    def run(self, program: ClosedJaxpr | Jaxpr, arguments: Sequence[Value], constants: Any = None) -> list[Value]:
        """`constants` stand in for the program's own."""
        jaxpr, own = (program.jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else (program, [])
        constants = own if constants is None else constants
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(self.constant, constants), *arguments], strict=True))

        def read(atom: Any) -> Value:
            aval = atom.aval
            return self.constant(jnp.asarray(atom.val, aval.dtype)) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self._apply(equation, list(map(read, equation.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: JaxprEqn, given: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in CALLS:
            rule = self.within.get(params.get("name", ""), self.rule)
            return replace(self, rule=rule).run(params[CALLS[name]], given)
        if name == "custom_linear_solve":
            counts = params["const_lengths"]
            first = counts.matvec + counts.vecmat
            return self.run(params["jaxprs"].solve, given[first : first + counts.solve] + given[sum(counts) :])
        control: Any = {"scan": self._scan, "cond": self._cond, "while": self._while}.get(name)
        return self.rule(equation, given) if control is None else list(map(Value, control(given, **params)))

    def _arrays(self, program: ClosedJaxpr, fixed: Sequence[Value], changing: Sequence[Array] = ()) -> list[Array]:
        return _arrays_of(self.run(program, [*fixed, *map(Value, changing)]))

    def _scan(self, given: list[Value], *, jaxpr: ClosedJaxpr, **params: Any) -> list:
        if "ft_in" in params:  # how later versions of JAX group the operands
            num_consts, num_carry, _ = map(len, params["ft_in"].unpack())
        else:
            num_consts, num_carry = params["num_consts"], params["num_carry"]
        fixed, start, stacks = given[:num_consts], given[num_consts:][:num_carry], given[num_consts + num_carry :]

        def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
            sliced = [replace(stack, array=row, drift=None) for stack, row in zip(stacks, rows, strict=True)]
            results = self._arrays(jaxpr, [*fixed, *map(Value, carry), *sliced])
            return results[:num_carry], results[num_carry:]

        last, stacked = lax.scan(step, _arrays_of(start), _arrays_of(stacks), params["length"], params["reverse"])
        return [*last, *stacked]

    def _cond(self, given: list[Value], *, branches: Sequence[ClosedJaxpr], **_: Any) -> list[Array]:
        return lax.switch(given[0].array, [lambda each=each: self._arrays(each, given[1:]) for each in branches])

    def _while(self, given: list[Value], *, cond_nconsts: int, body_nconsts: int, **params: Any) -> list[Array]:
        fixed = cond_nconsts + body_nconsts
        return lax.while_loop(
            lambda carry: self._arrays(params["cond_jaxpr"], given[:cond_nconsts], carry)[0],
            lambda carry: self._arrays(params["body_jaxpr"], given[cond_nconsts:fixed], carry),
            _arrays_of(given[fixed:]),
        )


def _arrays_of(values: Sequence[Value]) -> list[Array]:
    return [value.array for value in values]


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def evaluate(equation: JaxprEqn, *arrays: Array) -> Any:
    """The primitive itself, in float64."""
    types = {
        name: jnp.dtype(jnp.float64)
        for name in ("dtype", "new_dtype", "out_dtype", "preferred_element_type")
        if equation.params.get(name) is not None and is_float(equation.params[name])
    }
    precision = {"precision": (lax.Precision.HIGHEST,) * 2} if "precision" in equation.params else {}
    return equation.primitive.bind(*arrays, **equation.params | types | precision)
