import jax
import ml_dtypes
import numpy as np
import pytest

from jaxref import ops
from jaxref.errors import InputError
from tests.ops.convolution_cases import by_loops, random_case

SEEDS = range(15)


def assert_close(actual, expected):
    assert type(actual) is np.ndarray
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12, strict=True)


def test_the_cases_cover_remainders_padding_and_dilation_in_every_dimension():
    for dimensions in 1, 2, 3:
        cases = [case for case in map(random_case, SEEDS) if len(case.remainder) == dimensions]
        assert any(case.remainder.any() and case.options["groups"] > 1 for case in cases)
        assert any(max(case.options["padding"]) > 0 for case in cases)
        assert any(max(case.options["dilation"]) > 1 for case in cases)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_operation_equals_direct_loops_with_x64_off(seed):
    case = random_case(seed)
    output, input_grad, weight_grad = by_loops(case)
    with jax.enable_x64(False):
        assert_close(ops.conv_forward(case.input, case.weight, case.bias, **case.options), output)
        assert_close(ops.conv_backward_data(case.out_grad, case.weight, case.input.shape, **case.options), input_grad)
        assert_close(
            ops.conv_backward_weight(case.input, case.out_grad, case.weight.shape, **case.options), weight_grad
        )
        assert_close(ops.conv_backward_bias(case.out_grad), case.out_grad.reshape(-1, len(case.bias)).sum(0))


@pytest.mark.parametrize("seed", SEEDS)
def test_backward_passes_are_adjoint_to_the_forward_pass(seed):
    case = random_case(seed)
    output = ops.convolve(ops.Forward(case.input, case.weight), **case.options)
    input_grad = ops.convolve(ops.BackwardData(case.out_grad, case.weight, case.input.shape), **case.options)
    weight_grad = ops.convolve(ops.BackwardWeight(case.input, case.out_grad, case.weight.shape), **case.options)
    expected = pytest.approx(np.vdot(output, case.out_grad), rel=0, abs=1e-11)
    assert np.vdot(input_grad, case.input) == expected
    assert np.vdot(weight_grad, case.weight) == expected


def test_each_value_names_its_operation():
    values = ops.Forward([], []), ops.BackwardData([], [], ()), ops.BackwardWeight([], [], ())
    assert [value.operation for value in values] == ["forward", "backward_data", "backward_weight"]


def test_one_integer_serves_every_dimension():
    rng = np.random.default_rng(0)
    input, weight = rng.normal(size=(1, 6, 7, 2)), rng.normal(size=(3, 2, 2, 2))
    spelled_out = ops.conv_forward(input, weight, stride=[2, 2], padding=(1, 1), dilation=np.array([3, 3]))
    assert_close(ops.conv_forward(input, weight, stride=2, padding=np.int32(1), dilation=3), spelled_out)


def test_padding_may_exceed_the_kernel():
    assert ops.conv_forward([[[2]]], [[[3]]], padding=2).ravel().tolist() == [0, 0, 6, 0, 0]
    assert ops.conv_backward_data(np.arange(5).reshape(1, 5, 1), [[[3]]], (1, 1, 1), padding=2).item() == 6


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int8])
def test_narrow_operands_are_widened_before_any_arithmetic(dtype):
    rng = np.random.default_rng(0)
    input, weight = (30 * rng.normal(size=(2, 1, 9, 4))).astype(dtype)
    expected = np.vdot(input.astype(np.float64), weight.astype(np.float64))
    assert ops.conv_forward(input, weight).item() == pytest.approx(expected, rel=1e-14)


def test_an_empty_batch_has_zero_gradients():
    input, out_grad = np.ones((0, 4, 2)), np.ones((0, 3, 6))
    assert ops.conv_forward(input, np.ones((6, 2, 1)), groups=2).shape == out_grad.shape
    assert ops.conv_backward_data(out_grad, np.ones((6, 2, 1)), input.shape, groups=2).shape == input.shape
    assert_close(ops.conv_backward_weight(input, out_grad, (6, 2, 1), groups=2), np.zeros((6, 2, 1)))
    assert_close(ops.conv_backward_bias(out_grad), np.zeros(6))


def assert_names(refusal, *shapes):
    assert all(str(shape) in str(refusal.value) for shape in shapes), refusal.value


@pytest.mark.parametrize(
    ("input_shape", "weight_shape", "options"),
    [
        ((1, 5, 4), (2, 3, 3), {}),
        ((1, 5, 4), (2, 3, 4), {"groups": 2}),
        ((1, 5, 4), (3, 3, 2), {"groups": 2}),
        ((1, 5, 4), (2, 3, 3, 4), {}),
        ((5, 4), (2, 4), {}),
        ((1, 2, 2, 2, 2, 4), (2, 1, 1, 1, 1, 4), {}),
        ((1, 5, 4), (2, 6, 4), {}),
        ((1, 5, 4), (2, 3, 4), {"dilation": 3, "stride": 4}),
        ((1, 5, 4), (2, 0, 4), {}),
    ],
)
def test_input_and_weight_that_do_not_fit_are_refused_with_both_shapes(input_shape, weight_shape, options):
    input, weight, out_grad = np.ones(input_shape), np.ones(weight_shape), np.ones((1, 3, 2))
    for inputs in (
        ops.Forward(input, weight),
        ops.BackwardData(out_grad, weight, input_shape),
        ops.BackwardWeight(input, out_grad, weight_shape),
    ):
        with pytest.raises(InputError) as refusal:
            ops.convolve(inputs, **options)
        assert_names(refusal, input_shape, weight_shape)


@pytest.mark.parametrize("shape", [(1, 4, 2), (2, 3, 2), (1, 3, 1), (3, 2)])
def test_a_wrong_out_grad_is_refused_with_both_shapes(shape):
    input, weight = np.ones((1, 5, 4)), np.ones((2, 3, 4))
    for inputs in (
        ops.BackwardData(np.ones(shape), weight, input.shape),
        ops.BackwardWeight(input, np.ones(shape), weight.shape),
    ):
        with pytest.raises(InputError) as refusal:
            ops.convolve(inputs)
        assert_names(refusal, shape, (1, 3, 2))


@pytest.mark.parametrize("shape", [(1,), (3,), (1, 2), ()])
def test_a_bias_is_never_broadcast(shape):
    with pytest.raises(InputError) as refusal:
        ops.conv_forward(np.ones((1, 5, 4)), np.ones((2, 3, 4)), np.ones(shape))
    assert_names(refusal, shape, (2, 3, 4))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("stride", value) for value in (0, 1.0, True, (1, 1), None)],
        *[("padding", value) for value in (-1, "same", [(1, 1, 1)], [(1, -1)])],
        *[("groups", value) for value in (0, (1,))],
        ("dilation", 0),
        ("strides", 1),
        ("dtype", np.float32),
    ],
)
def test_bad_options_are_refused_by_name(name, value):
    with pytest.raises(InputError, match=name):
        ops.conv_forward(np.ones((1, 5, 4)), np.ones((2, 3, 4)), **{name: value})


def test_bad_operands_are_refused_by_name():
    ones = np.ones((1, 1, 1))
    for name, call in {
        "input .*complex": lambda: ops.conv_forward(ones * 1j, ones),
        "weight": lambda: ops.conv_forward(ones, [[1], [1, 2]]),
        "bias": lambda: ops.conv_forward(ones, ones, "1"),
        "input_shape": lambda: ops.conv_backward_data(ones, ones, ones),
        "weight_shape": lambda: ops.conv_backward_weight(ones, ones, (1, -1, 1)),
        r"out_grad has shape \(2, 3\)": lambda: ops.conv_backward_bias(np.ones((2, 3))),
        "inputs .*tuple": lambda: ops.convolve((ones, ones)),
    }.items():
        with pytest.raises(InputError, match=name):
            call()
