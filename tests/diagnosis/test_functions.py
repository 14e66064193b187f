"""`check_function`, on kernels that NumPy computes and rounds."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from ml_dtypes import bfloat16, float8_e4m3fn
from scipy.special import softmax

import jaxref
from jaxref.diagnosis.functions.check import FunctionCheck
from tests.cases import flowing


def draw(*shape, seed=0, dtype=bfloat16):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def wide(array):
    return array.astype(np.float64)


def product(a, b):
    return a @ b


@pytest.fixture(scope="module")
def heads():
    """A product with the layout of attention's output, and its exact results."""
    a, b, out_grad = draw(1, 200, 4, 24), draw(24, 32), draw(1, 200, 4, 32)
    exact = {"output": wide(a) @ wide(b), "a_grad": wide(out_grad) @ wide(b).T}
    return FunctionCheck(product, {"a": a, "b": b}, list(exact), "bf16", out_grad, fused=False), exact


def judged(heads, change):
    kernel_check, exact = heads
    results = {name: array.copy() for name, array in exact.items()}
    results["output"] = change(results["output"])
    return kernel_check.report({name: array.astype(bfloat16) for name, array in results.items()})


def test_a_sound_kernel_lies_at_the_floor_and_the_stated_sensitivity_is_true(heads):
    report = judged(heads, lambda output: output)
    finding = report.results["output"]
    assert report.verdict == "rounding" and 0.9 < finding.error_over_floor < 1.1
    assert json.loads(json.dumps(report.as_dict()))["faulty_results"] == []
    jolts = draw(1, 200, 4, 32, seed=1, dtype=float)
    for share, verdict in ((0.6, "rounding"), (1.2, "fault")):
        assert judged(heads, lambda x, k=share: x + k * finding.smallest_fault * x.std() * jolts).verdict == verdict
        assert judged(heads, lambda x, k=share: x * (1 + k * finding.smallest_scale)).verdict == verdict


@pytest.mark.parametrize(
    ("index", "words"),
    [
        (np.s_[0, 128:160, 3], "rows 128 to 159, head 3"),
        (np.s_[0, 192:], "rows 192 to 199"),
        (np.s_[0, :, :, 31], "channel 31"),
        (np.s_[0, 7, 1, 5], "row 7, head 1, channel 5"),
    ],
)
def test_a_local_fault_is_placed_along_each_axis(heads, index, words):
    def spoilt(output):
        output[index] += 0.5
        return output

    report = judged(heads, spoilt)
    assert report.faulty_results == ["output"] and report.results["output"].where == words and words in flowing(report)


def test_a_scale_and_a_bias_show_before_any_element_does(heads):
    scaled = judged(heads, lambda output: output * 1.002).results["output"]
    assert abs(scaled.factor - 1.002) < 1e-4 and scaled.bias is None and "element" not in scaled.failed_tests
    shifted = judged(heads, lambda output: output + 0.007).results["output"]
    assert abs(shifted.bias - 0.007) < 5e-4 and shifted.factor is None and "element" not in shifted.failed_tests


def test_a_failure_gives_the_figure_of_its_test(heads):
    def spoilt(output):
        output[0, 7, 1, 5] += 0.25
        return output

    report = judged(heads, spoilt)
    finding = report.results["output"]
    assert finding.error_over_floor < 1.1 and finding.worst_test == "element"
    figures = re.search(r"worst element is at ([\d.]+) times .* limit is ([\d.]+)\.", flowing(report)).groups()
    assert np.allclose(np.float64(figures), [finding.share_of_limit * finding.limit, finding.limit], rtol=0.05)


def test_an_element_of_a_matrix_vector_product_may_cancel():
    a, b = draw(1, 4096, dtype=np.float16), draw(4096, 64, dtype=np.float16)
    for row in np.argsort(np.abs(a[0]))[[-1, 1000]]:
        b[row, 0] -= (wide(a) @ wide(b))[0, 0] / wide(a)[0, row]
    check = FunctionCheck(product, {"a": a, "b": b}, ["output"], "f16", None, False)
    for accumulator, verdict in ((np.float32, "rounding"), (np.float16, "fault")):
        output = np.cumsum(wide(a).T * wide(b), axis=0, dtype=accumulator)[-1:].astype(np.float16)
        assert check.report({"output": output}).verdict == verdict


def test_values_that_are_not_finite_are_a_fault(heads):
    finding = judged(heads, lambda output: np.where(np.arange(200)[:, None, None] == 9, np.nan, output))
    assert (finding.results["output"].non_finite, finding.results["output"].where) == (128, "row 9")


def test_fused_tells_one_rounding_from_several():
    x = draw(64, 64)
    stepwise = {"output": ((x * x + x) * x + x) * x}
    arguments = lambda x: ((x * x + x) * x + x) * x, {"x": x}, stepwise
    assert jaxref.testing.assert_function_matches(*arguments, precision="bf16").verdict == "rounding"
    with pytest.raises(AssertionError, match="fault in output: rounding in fused bf16 cannot"):
        jaxref.testing.assert_function_matches(*arguments, precision="bf16", fused=True)


def test_errors_are_put_inside_loops_branches_and_custom_derivatives():
    @jax.custom_vjp
    def cube(x):
        return x * x * x

    cube.defvjp(lambda x: (cube(x), x), lambda x, grad: (3 * x * x * grad,))

    def function(x):
        def step(total, row):
            return lax.cond(
                row[0] > -9, lambda: total + jax.jit(cube)(jax.nn.relu(row) - jax.nn.relu(-row)), lambda: total
            ), None

        total = lax.scan(step, jnp.zeros_like(x[0]), x)[0]
        return {"total": total, "doubled": lax.while_loop(lambda y: y[0] < 3, lambda y: 2 * y, jnp.ones(2, x.dtype))}

    x, out_grad = draw(64, 256), draw(256)
    total, pull_back = jax.vjp(lambda x: function(x)["total"], jnp.asarray(x))
    results = {"total": total, "doubled": np.full(2, 4.0), "x_grad": pull_back(jnp.asarray(out_grad))[0]}
    report = jaxref.check_function(function, {"x": x}, results, precision="bf16", out_grad={"total": out_grad})
    assert report.verdict == "rounding" and report.results["total"].relative_error > 2**-8


def test_tf32_is_allowed_where_it_is_declared_whether_it_rounds_or_truncates():
    a, b = draw(48, 64, dtype=np.float32), draw(64, 48, dtype=np.float32)
    tf32, f32 = (FunctionCheck(product, {"a": a, "b": b}, ["output"], each, None, False) for each in ("tf32", "f32"))
    for half, judged_as in ((0x1000, "tf32"), (0, "tf32 on tensor cores that truncate")):
        left, right = (((x.view(np.int32) + half) & ~0x1FFF).view(np.float32) for x in (a, b))
        report = tf32.report({"output": left @ right})
        assert (report.verdict, report.judged_as) == ("rounding", judged_as)
        assert f32.report({"output": left @ right}).verdict == "fault"
    assert f32.report({"output": a @ b}).verdict == "rounding"


def in_three_tf32_products(a, b, block):
    """As tensor cores make a float32 product: each sum of 8 terms is cut towards zero, and each block's is rounded."""

    def parts(x):
        high = ((x.view(np.int32) + 0x1000) & ~0x1FFF).view(np.float32)
        return wide(high), wide(x - high)

    (a, a_low), (b, b_low), total = parts(a), parts(b), np.float32(0)
    for start in range(0, len(b), block):
        running = 0
        for k in range(start, start + block, 8):
            for left, right in ((a_low, b), (a, b_low), (a, b)):
                running = ((running + left[:, k : k + 8] @ right[k : k + 8]).view(np.int64) & -(1 << 29)).view(float)
        total = total + running.astype(np.float32)
    return total


def test_three_tf32_products_pass_where_they_are_declared():
    a, b = draw(96, 256, dtype=np.float32), draw(256, 64, dtype=np.float32)
    f32, tf32x3 = (
        FunctionCheck(product, {"a": a, "b": b}, ["output"], each, None, False) for each in ("f32", "tf32x3")
    )
    for block in (32, 256):
        results = {"output": in_three_tf32_products(a, b, block)}
        assert tf32x3.report(results).judged_as == "tf32x3 on tensor cores that truncate"
        assert (tf32x3.report(results).verdict, f32.report(results).verdict) == ("rounding", "fault")


def attention(a, b):
    return jax.nn.softmax(a @ b / 32) @ b.T


def test_float32_attention_may_run_on_tensor_cores_a_tile_at_a_time():
    a, b = draw(32, 64, dtype=np.float32), draw(64, 2048, dtype=np.float32)
    weights = softmax(in_three_tf32_products(a, b, 32) / 32, axis=-1)
    output, kernel_check = (
        in_three_tf32_products(weights, b.T, 32),
        FunctionCheck(attention, {"a": a, "b": b}, ["output"], "f32", None, False),
    )
    assert kernel_check.report({"output": output}).verdict == "rounding"
    assert kernel_check.report({"output": 0.999997 * output}).verdict == "fault"


@pytest.mark.parametrize(
    ("function", "precision", "caught"),
    [(product, "f32", 1e-6), (attention, "f32", 5e-6), (product, "tf32x3", 5e-5), (product, "tf32", 2e-3)],
)
def test_a_larger_fault_never_passes_where_a_smaller_fails(function, precision, caught):
    a, b = draw(32, 2048, dtype=np.float32), draw(2048, 32, dtype=np.float32)
    kernel_check, sound = (
        FunctionCheck(function, {"a": a, "b": b}, ["output"], precision, None, False),
        np.array(function(a, b), float),
    )
    jolts, sizes = sound.std() * draw(*sound.shape, dtype=float), caught * np.geomspace(1e-3, 30, 25)
    for fault in (sound, jolts, jolts + sound / 4, jolts / 2 + sound, sound * (np.arange(32) < 16)[:, None]):
        for sign in (1, -1):
            found = [kernel_check.report({"output": np.float32(sound + sign * size * fault)}).verdict for size in sizes]
            assert found == sorted(found, reverse=True) and (found[0], found[-1]) == ("rounding", "fault")
    for sign in (1, -1):
        assert kernel_check.report({"output": np.float32(sound * (1 + sign * caught))}).verdict == "fault"


@pytest.mark.parametrize("precision", ["f32", "bf16", "tf32", "fp8"])
def test_a_result_that_should_be_zero_is_judged(precision):
    a, b, zeros = np.zeros((8, 16), np.float32), draw(16, 8), np.zeros((8, 8), np.float32)
    kernel_check = FunctionCheck(product, {"a": a, "b": b}, ["output", "b_grad"], precision, draw(8, 8), False)
    sound = {"output": zeros, "b_grad": np.zeros((16, 8), np.float32)}
    assert kernel_check.report(sound).verdict == "rounding" and "zero" in str(kernel_check.report(sound))
    for wrong in (zeros + 1e-6, zeros - np.eye(8), zeros + np.nan, zeros - np.inf):
        report = kernel_check.report(sound | {"output": wrong})
        assert report.faulty_results == ["output"] and "fault in output" in str(report)
        json.dumps(report.as_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda x: jnp.full_like(x, 3.0), 3.0),
        (lambda x: jnp.log(0 * x), -np.inf),
        (lambda x: x > 99, False),
        (lambda x: x[:, :0] @ x[:0], 0.0),
        (lambda x: jax.nn.softmax(x).sum(axis=-1, keepdims=True) - jnp.ones_like(x), 0.0),
        (lambda x: (jnp.exp(x) - jnp.exp(x)) + 1e-25 * x, 0.0),
    ],
)
def test_a_constant_result_is_judged(function, value):
    kernel_check = FunctionCheck(function, {"x": draw(8, 8)}, ["output"], "bf16", None, False)
    assert kernel_check.report({"output": np.full((8, 8), value)}).verdict == "rounding"
    report = kernel_check.report({"output": np.ones((8, 8))})
    assert report.verdict == "fault" and "fault in output" in str(report)


def test_a_result_with_no_elements_does_not_hide_the_others():
    operands, out_grad = {"a": np.zeros((0, 8), np.float32), "b": draw(8, 4)}, np.zeros((0, 4))
    kernel_check = FunctionCheck(product, operands, ["output", "b_grad"], "bf16", out_grad, False)
    for value, verdict in ((0.0, "rounding"), (1.0, "fault")):
        assert kernel_check.report({"output": out_grad, "b_grad": np.full((8, 4), value)}).verdict == verdict


def test_where_anything_would_pass_the_verdict_is_inconclusive():
    x = draw(2, 4)
    for function, output in ((lambda x: x[:0], x[:0]), (lambda x: (x * x + 9999) - 9999, 0 * x)):
        arguments = function, {"x": x}, {"output": output}
        assert jaxref.check_function(*arguments, precision="bf16").verdict == "inconclusive"
        with pytest.raises(AssertionError, match="unjudged"):
            jaxref.testing.assert_function_matches(*arguments, precision="bf16")


def test_a_trace_of_a_flipped_weight_in_a_float32_convolution_is_not_taken_for_truncation():
    input, weight = draw(2, 12, 12, 32, dtype=np.float32), draw(32, 3, 3, 32, dtype=np.float32)
    exact, flipped = (jaxref.ops.conv_forward(input, each) for each in (weight, weight[:, ::-1, ::-1]))
    results = {"output": (exact + 2.0**-21 * (flipped - exact)).astype(np.float32)}
    operands = {"input": input, "weight": weight}
    assert jaxref.check_function(jaxref.ops.pure.conv_forward, operands, results, precision="f32").verdict == "fault"


def test_the_scales_of_fp8_operands_do_not_widen_the_floor():
    a, b = draw(32, 256, dtype=float8_e4m3fn), draw(256, 32, dtype=float8_e4m3fn)
    kernel_check = FunctionCheck(lambda a, b: (a * 0.3) @ b, {"a": a, "b": b}, ["output"], "fp8", None, False)
    exact = 0.3 * wide(a) @ wide(b)
    assert kernel_check.report({"output": exact.astype(bfloat16)}).verdict == "rounding"
    assert kernel_check.report({"output": (1.002 * exact).astype(np.float32)}).verdict == "fault"


def test_ropes_angles_are_taken_in_float32():
    x, positions = draw(1, 16, 2, 32), np.arange(3000, 3016)
    kernel_check = FunctionCheck(
        jaxref.ops.pure.rope, {"input": x, "positions": positions}, ["output"], "bf16", None, False
    )
    for shift, verdict in ((0, "rounding"), (1, "fault")):
        assert (
            kernel_check.report({"output": jaxref.ops.rope(x, positions + shift).astype(bfloat16)}).verdict == verdict
        )


@pytest.mark.parametrize(
    ("function", "results", "options", "error", "message"),
    [
        (lambda x: jnp.linalg.cholesky(x), {"output": np.eye(3)}, {}, jaxref.UnsupportedError, "'cholesky'"),
        (lambda x: x, {"y_grad": np.eye(3)}, {}, jaxref.InputError, "'y_grad'.*output, x_grad"),
        (lambda x: x, {"x_grad": np.eye(3)}, {}, jaxref.InputError, "needs out_grad"),
        (lambda x: x, {"x_grad": np.eye(3)}, {"out_grad": np.eye(2)}, jaxref.InputError, r"\(2, 2\).*\(3, 3\)"),
        (lambda x: x, {"output": np.eye(2)}, {}, jaxref.InputError, r"\(2, 2\).*\(3, 3\)"),
        (lambda x: np.exp(x), {"output": np.eye(3)}, {}, jaxref.InputError, "jax.jit can trace"),
        (lambda x: x.softmax(-1), {"output": np.eye(3)}, {}, jaxref.InputError, "not torch.*softmax"),
        (lambda x: x.sum(dim=-1), {"output": np.eye(3)}, {}, jaxref.InputError, "not torch.*dim"),
        (jaxref.ops.pure.rms_norm, {"output": np.eye(3)}, {}, jaxref.InputError, "has x, but .* takes input, "),
        (lambda x, y: x, {"output": np.eye(3)}, {}, jaxref.InputError, "missing a required argument: 'y'"),
        (lambda x: x, {}, {}, jaxref.InputError, "results must be"),
        (lambda x: x / x, {"output": np.eye(3)}, {}, jaxref.InputError, "own output holds NaN"),
        (lambda x: x, {"output": np.eye(3)}, {"precision": "int4"}, jaxref.InputError, "tf32"),
    ],
)
def test_what_cannot_be_judged_is_named(function, results, options, error, message):
    with pytest.raises(error, match=message):
        jaxref.check_function(function, {"x": np.eye(3)}, results, **{"precision": "f32"} | options)
