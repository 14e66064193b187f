"""`check_function` on torch's kernels, sound and with planted faults."""

import pytest
import torch

from jaxref.diagnosis.functions.check import FunctionCheck
from tests import manual
from tests.peers.torch_kernels import KERNELS, Case


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_sound_kernels_pass_and_faults_of_three_times_their_error_are_named(name, fused):
    case = Case.drawn(name, "bf16", seed=0)
    exact, sound = case.plain(dtype=torch.float64), [case.fused()] + [case.plain()] * (not fused)
    kernel_check = FunctionCheck(case.kernel.function, case.operands, list(exact), "bf16", case.out_grad, fused)
    for results in sound:
        assert kernel_check.report(results).verdict == "rounding"
    rounding = {key: max((each[key] - x).norm() for each in sound) for key, x in exact.items()}
    for fault in case.kernel.faults:
        wrong = case.plain(fault, torch.float64)
        sizes = {key: (wrong[key] - x).norm() / rounding[key] for key, x in exact.items()}
        found = set(kernel_check.report({key: x.bfloat16() for key, x in wrong.items()}).faulty_results)
        assert {key for key in sizes if sizes[key] >= 3} <= found <= {key for key in sizes if sizes[key] > 1e-6}, fault


def test_the_manuals_example():
    example = next(block for block in manual.blocks("docs/guides/check-a-kernel.md") if "def test_" in block.code)
    exec(example.compiled(), names := {})
    names["test_attention"](161)
    sound = names["my_attention"]
    names["my_attention"] = lambda **operands: 1.02 * sound(**operands)
    with pytest.raises(AssertionError, match=r"scaled\s+by\s+1\.0[12]"):
        names["test_attention"](161)
