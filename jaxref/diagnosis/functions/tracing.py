"""Turns the user's function and arrays into one program that gives the results to be judged."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from jaxref.boundary.arrays import as_numpy
from jaxref.diagnosis.functions.walking import is_float
from jaxref.errors import InputError, JaxrefError, UnsupportedError
from jaxref.ops.pure.algorithms import ALGORITHM, Algorithm

OUTPUT, GRAD = "output", "_grad"


@dataclass(frozen=True)
class Program:
    jaxpr: ClosedJaxpr
    inputs: dict[str, np.ndarray]  # in float64, in the order of the jaxpr's arguments
    results: list[str]  # and of its results

    @property
    def primitives(self) -> Counter[str]:
        return Counter(each.primitive.name for each, _ in _equations(self.jaxpr.jaxpr))

    @property
    def elements(self) -> int:
        """A measure of one run's cost."""
        equations = _equations(self.jaxpr.jaxpr)
        return 1 + sum(times * getattr(var.aval, "size", 0) for each, times in equations for var in each.outvars)


def _equations(jaxpr: Jaxpr, times: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    for equation in jaxpr.eqns:
        yield equation, times
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner, times * equation.params.get("length", 1))


def trace(
    function: Callable[..., Any], operands: Mapping[str, Any], wanted: Iterable[str], out_grad: Any
) -> list[Program]:
    """The formula as it is written, and then in each other sound algorithm of the operations that it uses."""
    floats, fixed = _sorted_operands(operands)
    wanted = list(wanted)

    def forward(arrays: Mapping[str, Array]) -> dict[str, Array]:
        return _by_name(function(**arrays, **fixed))

    try:
        outputs = jax.eval_shape(forward, floats)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        hint = "with jax.numpy or jaxref.ops.pure, and without Python branches on its operands' values"
        raise InputError(f"the function must be one that jax.jit can trace: write it {hint}") from error
    except JaxrefError:
        raise
    except Exception as error:  # torch turns a JAX array down with errors of many types
        raise InputError(_misfit(function, operands) or _not_in_jax(error)) from error
    varied = [name for name in floats if name + GRAD in wanted and name + GRAD not in outputs]
    if unknown := [name for name in wanted if name not in outputs and name not in [each + GRAD for each in varied]]:
        known = ", ".join([*outputs, *(name + GRAD for name in floats)])
        raise InputError(f"results has {unknown[0]!r}, which the function does not give; it gives {known}")
    if varied and out_grad is None:
        raise InputError(f"{varied[0] + GRAD} needs out_grad, the gradient that the kernel's backward pass was given")
    cotangents = _cotangents(out_grad, outputs) if varied else {}

    def whole(*arrays: Array) -> list[Array]:
        given = dict(zip(floats, arrays, strict=False))
        if not varied:
            return [results[name] for results in [forward(given)] for name in wanted]

        def differentiated(some: dict[str, Array]) -> tuple[list[Array], dict[str, Array]]:
            results = forward(given | some)
            return [results[name] for name in cotangents], results

        primals, pull_back, results = jax.vjp(differentiated, {name: given[name] for name in varied}, has_aux=True)
        (grads,) = pull_back([x.astype(y.dtype) for x, y in zip(arrays[len(floats) :], primals, strict=True)])
        results |= {name + GRAD: grad for name, grad in grads.items()}
        return [results[name] for name in wanted]

    inputs = floats | {f"the out_grad of {name}": x for name, x in cotangents.items()}
    programs = list[Program]()
    for algorithm in Algorithm:
        with ALGORITHM(algorithm):
            program = Program(jax.make_jaxpr(whole)(*inputs.values()), inputs, wanted)
        if all(program.primitives != each.primitives for each in programs):
            programs.append(program)
    return programs


def real_array(name: str, given: Any) -> np.ndarray:
    array = as_numpy(name, given)
    if not (is_float(array.dtype) or array.dtype.kind in "biu"):
        raise InputError(f"{name} must be an array of real numbers, not of {array.dtype}")
    return array


def _not_in_jax(error: Exception) -> str:
    reason = str(error).partition("\n")[0]
    return (
        "the function must be written with jax.numpy or jaxref.ops.pure, not torch, though its operands may be "
        f"torch's. It was called with JAX arrays, and raised {type(error).__name__}: {reason}"
    )


def _misfit(function: Callable[..., Any], operands: Mapping[str, Any]) -> str | None:
    """Why the operands do not fit. Ask only once a call has failed, since a wrapper may state another's signature."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # some compiled functions state none
        return None
    try:
        signature.bind(**operands)
    except TypeError as error:
        given, taken = (", ".join(map(str, names)) for names in (operands, signature.parameters))
        return f"operands has {given}, but the function takes {taken or 'nothing'}: {error}"
    return None


def _sorted_operands(operands: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays of floats, and what is passed as it is: options, indices and masks."""
    floats, fixed = {}, dict[str, Any]()
    for name, operand in operands.items():
        is_list = isinstance(operand, list) and any(isinstance(leaf, float) for leaf in jax.tree.leaves(operand))
        if not (hasattr(operand, "dtype") and hasattr(operand, "shape")) and not is_list:
            fixed[name] = operand
        elif is_float((array := real_array(name, operand)).dtype):
            floats[name] = array.astype(np.float64)
        else:
            fixed[name] = jnp.array(array)
    return floats, fixed


def _by_name(returned: Any) -> dict[str, Array]:
    if isinstance(returned, tuple | list):
        returned = {f"{OUTPUT}_{number}" if number else OUTPUT: each for number, each in enumerate(returned)}
    results = dict(returned) if isinstance(returned, Mapping) else {OUTPUT: returned}
    for name, result in results.items():
        if not isinstance(result, Array | np.ndarray):
            raise InputError(f"the function must return arrays, but its {name} is a {type(result).__name__}")
        if jnp.issubdtype(result.dtype, jnp.complexfloating):
            raise UnsupportedError(f"the function's {name} is complex: return its two parts")
    return results


def _cotangents(out_grad: Any, outputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if not isinstance(out_grad, Mapping):
        if len(outputs) > 1 and OUTPUT not in outputs:
            raise InputError(f"out_grad must be a dict, since the function gives {', '.join(outputs)}")
        out_grad = {OUTPUT if OUTPUT in outputs else next(iter(outputs)): out_grad}
    cotangents = {}
    for name, given in out_grad.items():
        if name not in outputs or not is_float(outputs[name].dtype):
            raise InputError(f"out_grad has {name!r}, which is not one of the floats that the function gives")
        cotangents[name] = real_array("out_grad", given).astype(np.float64)
        if (shape := cotangents[name].shape) != outputs[name].shape:
            raise InputError(f"out_grad has the shape {shape}, but the function's {name} has {outputs[name].shape}")
    return cotangents
