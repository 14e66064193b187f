"""The programs that a TPU would run can be lowered for one. Nothing here runs them."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxref
from jaxref.kernels.span import Span
from jaxref.loading.opening import open_checkpoint
from jaxref.running import programs
from jaxref.running.advancing import advanced, empty_state
from jaxref.running.devices import choose_dtype, computing_in
from jaxref.running.executor import Executor
from jaxref.running.mesh import AXIS
from jaxref.running.options import Options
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
    return Span.of(np.zeros((2, time), np.int32), time)


@pytest.mark.parametrize("case", ["llama", "qwen3_5", "qwen3_moe", "llama_q8_0"])
def test_scoring_and_decoding_lower_without_float64(case, as_on_a_tpu):
    stacked, options = Executor(open_checkpoint(CONFORMANCE / case)), Options(128, np.dtype(np.float32))

    def score(model, span):
        executor = Executor(model)
        return executor.likelihood(executor.run(span, None, options), span.tokens)

    def decode(model, span, state):
        executor = Executor(model)
        finished = executor.run(span, state, options)
        return executor.logits(finished.stream, span, options), advanced(finished)

    assert_lowers_in_float32(score, jaxref.load(CONFORMANCE / case), span_of(128))
    state = empty_state(stacked, 2, 128, options.dtype)
    assert_lowers_in_float32(decode, stacked.placed, span_of(1), state)


def test_a_block_with_sharded_weights_lowers_without_float64(as_on_a_tpu):
    store, mesh = open_checkpoint(CONFORMANCE / "qwen3_moe"), Mesh(np.array(jax.devices()[:1]), (AXIS,))
    weights = Executor(store, mesh, shard=True).placed.blocks[0]
    rows = programs.Flow(np.zeros((2, 128, store.spec.width), np.float32), {}), span_of(128), [None]
    assert_lowers_in_float32(
        functools.partial(programs.blocks, store.spec.blocks[:1], mesh), [programs.PartOperands(weights)], rows
    )
