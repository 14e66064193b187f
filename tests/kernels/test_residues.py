"""Products from int8 residues, against exact arithmetic and against the native form."""

import math
import re
from fractions import Fraction

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref.kernels.precision import einsum
from jaxref.kernels.product import product
from jaxref.kernels.residues import arithmetic, choice, primitive
from jaxref.weights.matrix import Matrix
from tests.cases import assert_close, cases_of, expected_of, for_each

pytestmark = pytest.mark.usefixtures("x64")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def by_residues(x, weights):
    with jaxref.products("residues"):
        return jax.jit(product)(x, Matrix(weights, "F64", weights.shape[1]))


def exact(x, weights):
    rows = [[list(map(Fraction, row)) for row in each.astype(np.float64).tolist()] for each in (x, weights)]
    return np.array([[float(sum(map(Fraction.__mul__, a, b))) for b in rows[1]] for a in rows[0]])


def error_by_norms(x, weights):
    norms = [np.hypot.reduce(each.astype(np.float64), axis=1) for each in (x, weights)]
    return np.abs((by_residues(x, weights) - exact(x, weights)) / norms[0][:, None] / norms[1]).max()


@pytest.mark.parametrize(("dtype", "moduli"), [(ml_dtypes.bfloat16, 12), (np.float32, 13), (np.float64, 14)])
def test_the_types_choose_the_moduli_and_the_error_is_a_float64s(dtype, moduli):
    assert len(arithmetic.Plan.of((primitive.FLOAT64_BITS, primitive.bits_for(dtype))).moduli) == moduli
    x, weights = normal(5, 96) * 10.0 ** np.array([[-250], [-9], [0], [9], [250]]), normal(7, 96).astype(dtype)
    x[2, 3] = 1e4
    # Rows that are parallel reach the bound on which the moduli were chosen.
    x[3], x[1] = weights[0], -weights[1]
    assert error_by_norms(x, weights) < 2e-15


def test_the_worst_case_is_an_outlier_that_meets_a_weight_far_below_its_row():
    weights = normal(60, 96)
    weights[:, 0] *= 2.0 ** -np.arange(60)
    x, weights = np.eye(1, 96), weights.astype(ml_dtypes.bfloat16)
    assert error_by_norms(x, weights[:24]) == 0
    assert error_by_norms(x, weights) <= 2.0**-primitive.NARROW_BITS


def test_a_product_that_float64_holds_is_exact():
    x, weights = (np.round(100 * normal(rows, 96)) / 8 for rows in (5, 7))
    x[0] = weights[0] = 0
    np.testing.assert_array_equal(by_residues(x, weights), x @ weights.T)


def test_nan_and_infinity_go_where_they_natively_do():
    x, weights = normal(5, 96), normal(7, 96)
    x[0, 1], x[1, 2], x[2, 3:5], weights[0, 2], weights[1, 9], weights[2, 2] = (
        np.nan,
        np.inf,
        np.inf,
        0,
        np.nan,
        -np.inf,
    )
    with np.errstate(invalid="ignore"):
        found, expected = np.asarray(by_residues(x, weights)), (x[:, None] * weights).sum(axis=-1)
    assert np.isnan(found[2]).all() and not np.isfinite(expected[2]).any()  # the signs of two infinities are not kept
    np.testing.assert_allclose(np.delete(found, 2, 0), np.delete(expected, 2, 0), rtol=1e-12)


def test_a_long_row_does_not_overflow_int32():
    """Equal elements have equal residues, whose products all add up."""
    x, weights = (np.broadcast_to(normal(rows, 1), (rows, 300_001)) for rows in (3, 2))
    np.testing.assert_allclose(by_residues(x, weights), 300_001 * x[:, :1] * weights[:, 0], rtol=1e-12)


def test_neither_pieces_of_rows_nor_a_product_for_each_modulus_changes_a_bit(monkeypatch):
    a, b, bits = normal(2, 37, 20), normal(2, 5, 20), (51, 42)
    expected = primitive.product(a, b, bits)
    monkeypatch.setattr(primitive, "LARGE", 0)
    monkeypatch.setattr(primitive, "HOST_SUMS", 800)
    np.testing.assert_array_equal(
        jax.jit(lambda *both: primitive._computed(*both, bits=bits, on_gpu=True))(a, b), expected
    )


TRANSFORMS = {
    "grad": lambda f: jax.grad(lambda *both: jnp.sin(f(*both)).sum(), (0, 1)),
    "jvp": lambda f: lambda *both: jax.jvp(f, both, tuple(map(jnp.cos, both))),
    "vmap": lambda f: (
        lambda a, b: [
            jax.vmap(f, axes)(
                *(x if axis is None else jnp.stack([x, x * x], axis) for x, axis in zip((a, b), axes, strict=True))
            )
            for axes in ((1, None), (None, 0), (0, 2))
        ]
    ),
    "hessian": lambda f: jax.hessian(lambda a, b: jnp.sin(f(a, b)).sum(), 1),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_it_transforms_as_the_native_product_does(transform):
    a, b = normal(3, 4), normal(2, 4)
    found, expected = (jax.jit(transform(f))(a, b) for f in (primitive.product, lambda a, b: a @ b.T))
    jax.tree.map(lambda *both: assert_close(*both, 1e-13), found, expected)


def test_any_contraction_can_be_made_of_it(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *operands, tpu, default: tpu(*operands))
    subscripts, a, b = "bthd,bhkd->bhtk", normal(2, 3, 4, 5), normal(2, 4, 6, 5)
    with jaxref.products("residues"):
        traced = jax.jit(lambda a, b: einsum(subscripts, a, b)).trace(a, b)
    assert "residue_product" in str(traced.jaxpr)
    assert_close(traced.lower().compile()(a, b), np.einsum(subscripts, a, b), 1e-14)


@pytest.mark.optimised
def test_projections_of_one_input_share_its_residues():
    def both(x, *weights):
        return [product(x, Matrix(each, "F64", 64)) for each in weights]

    with jaxref.products("residues"):
        program = jax.jit(both).lower(normal(16, 64), normal(32, 64), normal(48, 64)).compile().as_text()
    assert len(re.findall(r"= s8\[14,16,64\]\S* fusion\(", program)) == 1


def test_the_choice_is_in_the_key_of_a_callers_jit():
    function, operands = jax.jit(product), (normal(3, 8), Matrix(normal(2, 8), "F64", 8))
    for form in ("auto", "residues", "native"):
        with jaxref.products(form):
            assert ("residue_product" in str(function.trace(*operands).jaxpr)) == (form == "residues")
    with pytest.raises(jaxref.InputError, match="auto, native or residues, not 'fast'"):
        jaxref.products("fast")


@pytest.mark.parametrize(
    ("capability", "expected"),
    [("9.0", [True, False, False]), ("8.9", [True, True, False]), ("7.0", [False] * 3), ("gfx942", [False] * 3)],
)
def test_auto_goes_by_the_device_and_the_shape(capability, expected, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda backend: [type("Device", (), {"compute_capability": capability})])
    shapes = (4096, 12288, 4096), (2048, 1536, 576), (1, 12288, 4096)
    assert [choice.takes_residues(*shape, 12) for shape in shapes] == expected


def test_the_moduli_are_coprime():
    assert math.lcm(*arithmetic.MODULI) == math.prod(arithmetic.MODULI)


@for_each([case for case in cases_of("conformance") if case["case"] in ("llama_q8_0", "qwen3_moe")])
def test_a_model_has_its_logits(case):
    expected = expected_of(case)
    with jaxref.products("residues"):
        logits = jaxref.Reference.load(case["checkpoint"]).step_every(expected["tokens"])
    assert_close(logits[expected.get("positions", slice(None))], expected["logits"], case["tolerance"])
