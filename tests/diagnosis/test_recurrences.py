"""`check_function`, on the algorithms of real kernels for recurrences."""

import jax
import numpy as np
import pytest
from ml_dtypes import bfloat16

import jaxref
from jaxref.diagnosis.functions.check import FunctionCheck
from jaxref.ops import pure
from jaxref.ops.pure import algorithms
from tests.diagnosis.chunked_kernels import Chunked, to_bits


def drawn(dtype, time=70, decay=0.1, by_channel=False, dim=16):
    """The delta rule's operands, and an out_grad."""
    normal = np.random.default_rng(time).normal
    queries, keys, values, out_grad = normal(size=(4, 1, time, 2, dim))
    queries, keys = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (queries, keys))
    log_decay = -decay * np.logaddexp(0, normal(size=keys.shape[: 3 + by_channel]))
    operands = {"queries": queries, "keys": keys, "values": values, "log_decay": log_decay}
    operands["beta"] = 1 / (1 + np.exp(normal(size=(1, time, 2))))
    types = dict.fromkeys(operands, dtype) | {"log_decay": np.float32}
    return {name: x.astype(types[name]) for name, x in operands.items()}, out_grad.astype(dtype)


def assert_only_faults_are_found(check, sound):
    assert check.report(sound).verdict == "rounding"
    for name, x in sound.items():
        report = check.report(sound | {name: (1.05 * x.astype(float)).astype(x.dtype)})
        assert report.faulty_results == [name] and abs(report.results[name].factor - 1.05) < 0.01


@pytest.mark.parametrize(
    ("precision", "dtype", "by_channel"),
    [("bf16", bfloat16, False), pytest.param("tf32", np.float32, True, marks=pytest.mark.thorough)],
)
def test_the_delta_rule_may_work_in_chunks_and_take_its_decays_gradient_from_sums(precision, dtype, by_channel):
    operands, out_grad = drawn(dtype, by_channel=by_channel)
    sound = Chunked(precision)(operands, out_grad)
    assert sound["log_decay_grad"][:, 0].all()  # which the formula makes zero
    check = FunctionCheck(jax.jit(pure.gated_delta_rule), operands, list(sound), precision, out_grad, False)
    assert_only_faults_are_found(check, sound)
    assert check.report(Chunked(precision, 16)(operands, out_grad)).verdict == "rounding"
    assert check.report(sound).judged_as.startswith(f"{precision} in chunks")

    exact, row = sound["log_decay_grad"], (np.arange(70) == 0).reshape(-1, *[1] * (1 + by_channel))
    for fault in (row, exact, -exact):
        results = (sound | {"log_decay_grad": exact + size * fault} for size in np.geomspace(1e-5, 1, 16))
        found = [check.report({name: x.astype(sound[name].dtype) for name, x in r.items()}).verdict for r in results]
        assert found == sorted(found, reverse=True) and (found[0], found[-1]) == ("rounding", "fault")


def test_mamba2s_scan_may_run_on_tensor_cores_only_where_that_is_declared():
    operands, out_grad = drawn(np.float32)
    del operands["beta"]
    step = -operands.pop("log_decay")
    scaled = operands | {"values": step[..., None] * operands["values"], "log_decay": -step}
    sound = {"output": Chunked("tf32")(scaled, out_grad)["output"]}
    operands |= {"step_size": step, "decay_rate": -np.ones(2, np.float32)}
    assert_only_faults_are_found(FunctionCheck(pure.mamba2_scan, operands, ["output"], "tf32", None, False), sound)
    assert jaxref.check_function(pure.mamba2_scan, operands, sound, precision="f32").verdict == "fault"


def test_an_exponential_may_lean_one_way():
    def kept(log_decay):
        return jax.lax.scan(lambda x, g: (x * jax.numpy.exp(g),) * 2, jax.numpy.ones(64), log_decay)[1]

    log_decay = -np.random.default_rng(0).uniform(0, 0.002, (400, 64)).astype(np.float32)
    check = FunctionCheck(kept, {"log_decay": log_decay}, ["output"], "f32", None, False)
    for bits, verdict in ((24, "rounding"), (20, "fault")):
        cut = to_bits(np.exp(log_decay.astype(float)), bits, np.trunc).astype(np.float32)
        assert check.report({"output": np.cumprod(cut, axis=0)}).verdict == verdict


@pytest.mark.parametrize("kind", ["delta", pytest.param("by channel", marks=pytest.mark.thorough), "scan"])
def test_every_algorithm_gives_the_same_values_and_gradients(kind, monkeypatch):
    operands, _ = drawn(float, by_channel=kind == "by channel", dim=3)
    operands["log_decay"][0, 9] = -1e9
    operands["memory"], function = np.random.default_rng(0).normal(size=(1, 2, 3, 3)), pure.gated_delta_rule
    if kind == "scan":
        operands |= {"step_size": operands.pop("beta"), "decay_rate": operands.pop("log_decay")[0, 0]}
        function = pure.mamba2_scan

    def results():
        values, pull_back = jax.vjp(lambda operands: function(**operands), jax.tree.map(np.float64, operands))
        return jax.tree.leaves((values, pull_back(values)))

    with jax.enable_x64(True):
        expected = results()
        monkeypatch.setattr(algorithms, "MOST_PLAIN_ELEMENTS", 0)
        for algorithm in algorithms.Algorithm:
            with algorithms.ALGORITHM(algorithm):
                for found, each in zip(results(), expected, strict=True):
                    np.testing.assert_allclose(found, each, rtol=1e-10, atol=1e-10)
