"""The programs that a TPU would run can be lowered for one. Nothing here runs them."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxref
from jaxref.hooks import grids
from jaxref.kernels.precision import matmul, solve_unit_lower
from jaxref.kernels.residues import probe
from jaxref.kernels.span import Span
from jaxref.loading.opening import open_checkpoint
from jaxref.running import programs
from jaxref.running.advancing import advanced, empty_state
from jaxref.running.devices import choose_dtype, computing_in
from jaxref.running.executor import Executor
from jaxref.running.mesh import AXIS
from jaxref.running.options import Options
from jaxref.weights.scaled_rows import from_words
from tests.evaluation.tiny import CONFORMANCE


@pytest.fixture
def as_on_a_tpu(monkeypatch):
    """The layers choose their tiles by the backend, and a trace made for one must not be reused for the other."""
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with computing_in(choose_dtype(None)):
        yield
    jax.clear_caches()


def lowered(function, *arguments):
    leaves, structure = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves))))
    exported = jax.export.export(flat, platforms=["tpu"])(*leaves)
    assert exported.platforms == ("tpu",)
    return exported.mlir_module()


def assert_lowers_from_residues(model, arithmetic=jaxref.Arithmetic()):  # noqa: B008
    """A prompt, a token and a gradient, in float64."""

    def everything(model, state, trained, tokens):
        out = jaxref.forward(model, state, tokens, arithmetic=arithmetic)
        gradient = jax.grad(lambda trained: jaxref.loss(model.with_parameters(trained), tokens))(trained)
        return out.logits, jaxref.forward(model, out.state, tokens[:, :1]).logits, gradient

    with jax.enable_x64(True):
        state = jaxref.init_state(model.spec, 2, 32)
        program = lowered(everything, model, state, model.parameters(), np.ones((2, 16), np.int32))
    assert re.search(r"dot_general.*xi8>", program)
    assert not re.findall(r"(?:dot_general|convolution|triangular_solve|bitcast_convert).*[<x]f64>", program)


def assert_lowers_in_float32(function, *arguments):
    program = lowered(function, *arguments)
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


def test_generation_lowers_without_float64(as_on_a_tpu):
    def sample(model, tokens, lengths, key):
        asked = {"lengths": lengths, "dtype": np.float32, "hooks": {"0.out": lambda x: 2 * x}}
        return jaxref.generate(model, tokens, 4, 0.7, 1, 0.9, key, **asked)

    tokens = np.ones((2, 5), np.int32)
    assert_lowers_in_float32(sample, jaxref.load(CONFORMANCE / "qwen3_5"), tokens, tokens[:, 0], jax.random.key(0))


def test_a_block_with_sharded_weights_lowers_without_float64(as_on_a_tpu):
    store, mesh = open_checkpoint(CONFORMANCE / "qwen3_moe"), Mesh(np.array(jax.devices()[:1]), (AXIS,))
    weights = Executor(store, mesh, shard=True).placed.blocks[0]
    rows = programs.Flow(np.zeros((2, 128, store.spec.width), np.float32), {}), span_of(128), [None]
    assert_lowers_in_float32(
        functools.partial(programs.blocks, store.spec.blocks[:1], mesh), [programs.PartOperands(weights)], rows
    )


@pytest.mark.parametrize(
    ("case", "modes"), [("qwen3_5", ()), pytest.param("llama_q8_0", ("ggml", "f16"), marks=pytest.mark.thorough)]
)
def test_float64_lowers_with_no_float64_product_or_bit_cast(case, modes, as_on_a_tpu):
    assert_lowers_from_residues(jaxref.load(CONFORMANCE / case), jaxref.Arithmetic(*modes))


@pytest.mark.usefixtures("as_on_a_tpu")
def test_the_forms_that_only_a_tpu_takes_are_right(monkeypatch):
    matrix, right = np.random.default_rng(0).standard_normal((2, 3, 5, 5))
    powers = 2.0 ** np.arange(-90, 90, 7)
    numbers = np.r_[0, np.inf, np.nan, powers, -np.nextafter(powers, 0), np.nextafter(powers, np.inf), right.ravel()]

    def results():
        products = solve_unit_lower(matrix, right), matmul(matrix, right), matmul(right[0, 0], matrix[0])
        return products, grids.bfloat16(numbers), grids.power_of_two_below(numbers)

    with jax.enable_x64(True):
        expected = results()
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *operands, tpu, default: tpu(*operands))
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-12, atol=1e-300), results(), expected)
        np.testing.assert_array_equal(from_words(jax.numpy.asarray(numbers[:, None].view(np.uint32))), numbers)


def test_a_tpu_whose_float64_is_off_is_refused(as_on_a_tpu, monkeypatch):
    probe.require_agreement.cache_clear()
    monkeypatch.setattr(jax.numpy, "exp", lambda x: jax.lax.exp(x.astype(np.float32)).astype(x.dtype))
    with pytest.raises(jaxref.UnsupportedError, match=r"off by more than 1e-12 in: exp\."):
        jaxref.Reference.load(CONFORMANCE / "llama").step([1, 2])
