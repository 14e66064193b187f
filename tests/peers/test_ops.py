"""The kernel references agree with torch's autograd in float64."""

import numpy as np
import pytest
import torch

from jaxref import ops
from tests.ops.convolution_cases import random_case


def leaves(*arrays):
    return [torch.tensor(np.array(array), dtype=torch.float64, requires_grad=True) for array in arrays]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=0, atol=1e-12, strict=True)


@pytest.mark.parametrize("seed", range(100, 145))
def test_convolutions_equal_torch(seed):
    case = random_case(seed)
    input, weight, bias = leaves(case.input, case.weight, case.bias)
    convolution = getattr(torch.nn.functional, f"conv{input.ndim - 2}d")
    output = convolution(input.movedim(-1, 1), weight.movedim(-1, 1), bias, **case.options).movedim(1, -1)
    output.backward(torch.tensor(case.out_grad))

    assert_close(ops.conv_forward(case.input, case.weight, case.bias, **case.options), output)
    assert_close(ops.conv_backward_data(case.out_grad, case.weight, case.input.shape, **case.options), input.grad)
    assert_close(ops.conv_backward_weight(case.input, case.out_grad, case.weight.shape, **case.options), weight.grad)
    assert_close(ops.conv_backward_bias(case.out_grad), bias.grad)


@pytest.mark.parametrize("seed", range(12))
def test_broadcast_products_of_transposed_views_equal_torch(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(2, 5, 4)
    operands = [rng.normal(size=np.where(rng.random(4) < 0.4, 1, shape)[: rng.integers(5)]).T for _ in range(2)]
    a, b = leaves(*operands)
    product, backward = ops.mul(*operands)
    out_grad = rng.normal(size=product.shape)
    (a * b).backward(torch.tensor(out_grad))
    for ours, theirs in zip((product, *backward(out_grad)), (a * b, a.grad, b.grad), strict=True):
        assert_close(ours, theirs)


def test_the_gradients_of_a_square_add_up_to_torchs():
    array, out_grad = np.random.default_rng(0).normal(size=(2, 3, 4))
    (tensor,) = leaves(array)
    (tensor * tensor).backward(torch.tensor(out_grad))
    assert_close(sum(ops.mul(array, array)[1](out_grad)), tensor.grad)
