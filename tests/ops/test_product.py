import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxref import ops
from jaxref.errors import InputError


def gradients_by_loops(a, b, out_grad):
    a_grad, b_grad = np.zeros(a.shape), np.zeros(b.shape)
    a_places, b_places = (np.broadcast_to(np.arange(x.size).reshape(x.shape), out_grad.shape) for x in (a, b))
    for a_place, b_place, grad in zip(a_places.flat, b_places.flat, out_grad.flat, strict=True):
        a_grad.flat[a_place] += grad * b.flat[b_place]
        b_grad.flat[b_place] += grad * a.flat[a_place]
    return a_grad, b_grad


def assert_equals_loops(a, b):
    with jax.enable_x64(False):
        product, backward = ops.mul(a, b)
        out_grad = np.random.default_rng(1).normal(size=product.shape)
        gradients = backward(out_grad)
    np.testing.assert_array_equal(product, np.asarray(a * b), strict=True)
    for actual, expected in zip(gradients, gradients_by_loops(a, b, out_grad), strict=True):
        assert type(actual) is np.ndarray
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-13, strict=True)


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 4), (3, 4)),
        ((3, 1), (1, 4)),
        ((2, 3, 4), (4,)),
        ((3, 1), (2, 1, 4)),
        ((), (3,)),
        ((), ()),
        ((0, 3), (1, 3)),
    ],
    ids=str,
)
def test_gradients_are_summed_back_over_broadcast_axes(shapes):
    rng = np.random.default_rng(0)
    assert_equals_loops(*(rng.normal(size=shape) for shape in shapes))


def test_operands_may_be_any_view_of_one_array():
    x = np.random.default_rng(0).normal(size=(6, 8))
    square = x[:3, :4]
    assert_equals_loops(x[::2, 1::2], x[:4, :3].T)
    assert_equals_loops(square[::-1], np.broadcast_to(x[0, :4], (3, 4)))
    assert_equals_loops(square, square)


def test_changing_an_array_afterwards_does_not_change_the_gradients():
    # JAX aliases only well-aligned buffers, so try every alignment.
    for offset in range(8):
        buffer = np.arange(2056.0)
        a, b = buffer[offset:][:1024], buffer[offset + 1024 :][:1024]
        expected = b.copy(), a.copy()
        product, backward = ops.mul(a, b)
        buffer[:] = product[:] = -1
        for _ in range(2):
            gradients = backward(np.ones(1024))
            np.testing.assert_array_equal(gradients, expected)
            gradients[0][:] = -1


def test_narrow_operands_are_multiplied_in_float64():
    third = np.float32(1 / 3)
    assert ops.mul(third, third)[0] == float(third) ** 2
    assert ops.mul(np.int8(100), np.int8(100))[0] == 10_000


def test_shapes_that_do_not_fit_are_refused_with_both():
    with pytest.raises(InputError, match=r"\(2, 3\).*\(4,\)"):
        ops.mul(np.ones((2, 3)), np.ones(4))
    _, backward = ops.mul(np.ones((2, 3)), np.ones(3))
    with pytest.raises(InputError, match=r"\(3,\).*\(2, 3\)"):
        backward(np.ones(3))


def test_a_narrow_jax_array_keeps_its_subnormals():
    tiny = np.float32([1e-40])
    assert ops.mul(jnp.asarray(tiny), np.ones(1))[0] == tiny.astype(np.float64)
