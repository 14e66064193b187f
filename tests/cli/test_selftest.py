"""`jaxref selftest`, and the one product that XLA would compute less exactly on a GPU."""

import json
import re

import jax
import numpy as np
import pytest

from jaxref.kernels.attention import tiled
from jaxref.layers.activations import ACTIVATIONS
from jaxref.layers.declaration import Layer, with_each
from jaxref.selftest import configs
from jaxref.selftest.comparing import spec_of
from tests.evaluation.tiny import result, run


def kinds_of(base):
    own = {kind for kind in base.__subclasses__() if kind.__module__.startswith("jaxref.")}
    return own.union(*map(kinds_of, own))


def test_the_models_have_every_kind_of_layer():
    found = set()
    for config in configs.CONFIGS.values():
        with_each(spec_of(config), lambda part: found.add(type(part)) or part)
    assert kinds_of(Layer) <= found


@pytest.mark.thorough
def test_this_device_passes():
    found = result("selftest")
    assert found["passed"] and found["errors"].keys() == configs.CONFIGS.keys()


def test_a_kernel_that_errs_by_a_billionth_fails(monkeypatch):
    attend = tiled.attend
    monkeypatch.setattr(tiled, "attend", lambda *operands: attend(*operands) * (1 + 1e-9))
    # No other test has compiled this size, and none will meet the faulty program.
    monkeypatch.setattr(configs, "CONFIGS", {"wrong": configs.CONFIGS["attention"] | {"intermediate_size": 17}})
    ended = run("selftest", "--json")
    assert ended.status == 1 and json.loads(ended.out)["failed"] == ["wrong"]


@pytest.mark.parametrize("name", ["gelu_tanh", "gelu_fast"])
def test_tanh_gelu_reads_a_product_only_through_a_barrier(x64, name):
    """Otherwise XLA makes it an epilogue of cuBLASLt's, which is 1e-8 off. That holds inside a user's `jit` too."""
    program = jax.jit(lambda x, y: ACTIVATIONS[name](x @ y))
    text = jax.export.export(program, platforms=["cuda"])(np.ones((2, 3)), np.ones((3, 4))).mlir_module()
    (product,) = re.findall(r"(%\d+) = stablehlo.dot_general", text)
    assert re.findall(rf"= (\S+) [^\n]*{product}\b", text) == ["stablehlo.optimization_barrier"]
