"""Walks the programs: no float narrower than float64 is computed, and every product names the highest precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jaxref
from jaxref.kernels import tiles as tuning
from tests.cases import cases_of, checkpoint, for_each

pytestmark = pytest.mark.usefixtures("x64")

# What a stored weight may pass through on its way to being widened.
MOVES = {
    "bitcast_convert_type",
    "broadcast_in_dim",
    "dynamic_slice",
    "gather",
    "optimization_barrier",
    "reshape",
    "slice",
    "squeeze",
    "transpose",
}


def equations(jaxpr):
    for equation in jaxpr.eqns:
        inner = list(jaxprs_in_params(equation.params))
        yield from (each for program in inner for each in equations(program)) if inner else [equation]


def faults(function, *arguments):
    def narrow(variables):
        dtypes = (getattr(variable.aval, "dtype", np.dtype(int)) for variable in variables)
        return any(jnp.issubdtype(dtype, jnp.inexact) and dtype != np.float64 for dtype in dtypes)

    found = set()
    for equation in equations(jax.make_jaxpr(function)(*arguments).jaxpr):
        name = equation.primitive.name
        widens = name == "convert_element_type" and not narrow(equation.outvars)
        if narrow([*equation.invars, *equation.outvars]) and not (widens or name in MOVES):
            found.add(f"narrow {name}")
        if name in ("dot_general", "conv_general_dilated") and set(equation.params["precision"] or [None]) != {
            jax.lax.Precision.HIGHEST
        }:
            found.add(f"imprecise {name}")
    return found


def test_the_walk_finds_what_it_looks_for():
    def flawed(x):
        return jax.lax.map(lambda row: jnp.exp(row.astype("float32")).astype(x.dtype) @ x, x)

    assert faults(flawed, np.ones((2, 2))) == {"narrow convert_element_type", "narrow exp", "imprecise dot_general"}


def assert_float64_throughout(model):
    tokens, state = np.ones((1, 5), int), jaxref.init_state(model.spec, 1, 8)
    assert not faults(jaxref.forward, model, state, tokens)
    assert not faults(jaxref.forward, model, state, tokens[:, :1])
    trained = jax.eval_shape(model.parameters)
    assert not faults(jax.grad(lambda trained, ids: jaxref.loss(model.with_parameters(trained), ids)), trained, tokens)


@for_each([case for case in cases_of("conformance") if case["format"] == "hf" or "quantised" in case["features"]])
def test_forward_and_gradient_are_float64_throughout(case):
    assert_float64_throughout(jaxref.load(case["checkpoint"]))


@pytest.mark.thorough
def test_so_are_the_forms_that_an_accelerator_chooses(monkeypatch, request):
    monkeypatch.setattr(tuning, "CPU", tuning.ACCELERATOR)
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    assert_float64_throughout(jaxref.load(checkpoint("gpt_oss")))
