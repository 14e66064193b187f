import functools

import jax
import numpy as np
import pytest

from jaxref import ops
from jaxref.errors import InputError
from jaxref.ops import pure
from tests.ops.convolution_cases import by_loops, random_case

CASE = random_case(4)
INPUTS = [
    ops.Forward(CASE.input, CASE.weight, CASE.bias),
    ops.BackwardData(CASE.out_grad, CASE.weight, CASE.input.shape),
    ops.BackwardWeight(CASE.input, CASE.out_grad, CASE.weight.shape),
]
convolve = functools.partial(pure.convolve, **CASE.options)


def test_convolutions_run_under_jit():
    with jax.enable_x64(True):
        for inputs, expected in zip(INPUTS, by_loops(CASE), strict=True):
            np.testing.assert_allclose(jax.jit(convolve)(inputs), expected, rtol=0, atol=1e-12)


def test_the_product_runs_under_jit_and_vmap():
    def both(a, b):
        product, backward = pure.mul(a, b)
        return backward(product)

    a, b = np.random.default_rng(0).normal(size=(2, 3, 4))
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(jax.vmap(both))(a, b), (a * b * b, a * b * a), rtol=1e-15)


def test_float64_with_x64_off_is_refused_even_after_jit_has_narrowed_it():
    calls = [(convolve, inputs) for inputs in INPUTS]
    calls += [(pure.conv_backward_bias, CASE.out_grad), (lambda a: pure.mul(a, a)[0], CASE.input)]
    with jax.enable_x64(False):
        for function, argument in calls:
            for run in function, jax.jit(function):
                with pytest.raises(InputError, match="x64"):
                    run(argument)


def test_a_backward_function_that_outlives_x64_is_refused():
    with jax.enable_x64(True):
        _, backward = pure.mul(2.0, 3.0)
    with jax.enable_x64(False), pytest.raises(InputError, match="x64"):
        backward(1.0)


def test_float32_is_computed_when_asked_for():
    with jax.enable_x64(False):
        output = convolve(INPUTS[0], dtype=np.float32)
    assert output.dtype == np.float32
    np.testing.assert_allclose(output, by_loops(CASE)[0], rtol=0, atol=1e-5)


@pytest.mark.parametrize("inputs", INPUTS, ids=lambda inputs: inputs.operation)
def test_every_convolution_names_the_highest_precision(inputs):
    with jax.enable_x64(True):
        program = jax.jit(convolve).lower(inputs).as_text()
    (convolution,) = [line for line in program.splitlines() if "stablehlo.convolution" in line]
    assert convolution.count("HIGHEST") == 2
