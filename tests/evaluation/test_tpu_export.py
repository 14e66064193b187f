"""The programs that a TPU would run can be lowered for one. Nothing here runs them."""

import re

import jax
import numpy as np
import pytest

import jaxref
from jaxref.running import mesh
from jaxref.running.advancing import advanced
from jaxref.running.devices import Devices, choose_dtype, computing_in
from jaxref.running.executor import Options, Resident
from jaxref.state import Span
from jaxref.subject import Subject
from tests.evaluation.tiny import CONFORMANCE


@pytest.fixture
def as_on_a_tpu(monkeypatch):
    """The layers choose their tiles by the backend, and a trace made for one must not be reused for the other."""
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with computing_in(choose_dtype(None)):
        yield
    jax.clear_caches()


def assert_lowers_in_float32(function, *arguments):
    leaves, structure = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves))))
    exported = jax.export.export(flat, platforms=["tpu"])(*leaves)
    program = exported.mlir_module()
    assert exported.platforms == ("tpu",)
    assert not re.search(r"[<x]f64>", program)
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert products and all("[HIGHEST, HIGHEST]" in product for product in products)


def span_of(time):
    return Span(np.zeros((2, time), np.int32), np.zeros(2, np.int32), np.full(2, time, np.int32))


@pytest.mark.parametrize("case", ["llama", "qwen3_5", "qwen3_moe", "llama_q8_0"])
def test_scoring_and_decoding_lower_without_float64(case, as_on_a_tpu):
    model, options = jaxref.load(CONFORMANCE / case), Options(128, np.dtype(np.float32))

    def score(model, span):
        driver = Resident(model)
        return driver.likelihoods(driver.run([(span, None)], options), [span.tokens], options)

    def decode(model, span, state):
        driver = Resident(model)
        (finished,) = driver.run([(span, state)], options)
        return driver.logits(*finished.last(), options), advanced(finished)

    assert_lowers_in_float32(score, model, span_of(128))
    state = jax.eval_shape(lambda: jaxref.init_state(model.spec, 2, 128, dtype=np.float32))
    assert_lowers_in_float32(decode, model, span_of(1), state)


def test_a_block_with_sharded_weights_lowers_without_float64(as_on_a_tpu):
    weights = Subject(CONFORMANCE / "qwen3_moe", devices=Devices(1)).weights
    driver = mesh.OnMesh(weights.spec, weights.layout, weights.source, jax.devices()[:1], shard_weights=True)
    spec, controls = driver.block_and_controls(0, Options(128, np.dtype(np.float32)))
    rows = None, np.zeros((2, 128, weights.spec.width), np.float32), span_of(128)
    block = mesh._program(mesh._block, spec, driver.mesh, True)
    assert_lowers_in_float32(block, driver.blocks[0], rows, controls)
