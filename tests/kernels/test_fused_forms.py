"""The fused backward attention and the fused experts, against the plain forms. Except on a GPU they are interpreted."""

import functools
from importlib import import_module
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas

import jaxref
from jaxref.architectures.registry import spec_from_config
from jaxref.kernels import delta_rule, dispatch, fused_experts, fused_scan, recurrence, tiles as tuning, warps
from jaxref.kernels.attention import Operands, Visibility, attend, fused, fused_backward
from jaxref.kernels.attention.formula import as_written
from jaxref.kernels.cache import KVCache
from jaxref.kernels.fusing import device_has_kernels, has_triton
from jaxref.kernels.product import product
from jaxref.kernels.span import Span
from jaxref.layers.declaration import Scope
from jaxref.running.positions import positioned
from jaxref.weights.matrix import Matrix
from tests.cases import assert_close
from tests.kernels.test_residues import normal
from tests.packed_rows import ids_of
from tests.tiny import config_of, random_tensors

pytestmark = pytest.mark.usefixtures("x64")


def as_the_instruction_does(upper, lower, right, *total):
    sums = [jnp.einsum("wik,wjk->wij", half.reshape(-1, 8, 4), right.reshape(-1, 8, 4)) for half in (upper, lower)]
    return [own + sums[index // 2].reshape(-1, 2)[:, index % 2] for index, own in enumerate(total)]


@pytest.fixture
def kernels(monkeypatch):
    """Gains the name of each kernel that is traced."""
    names, call, on_gpu = set(), pallas.pallas_call, device_has_kernels()

    def noted(*arguments, **settings):
        names.add(settings["name"])
        return call(*arguments, **settings | {"interpret": not on_gpu})

    monkeypatch.setattr(pallas, "pallas_call", noted)
    if not on_gpu:
        monkeypatch.setattr(tuning, "CPU", tuning.ACCELERATOR)
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arguments, cuda, default: cuda(*arguments))
        monkeypatch.setattr(warps, "multiply_add", as_the_instruction_does)
        for module in (fused, fused_experts):
            monkeypatch.setattr(module, "device_has_kernels", lambda: True)
    return names


def attention(form, cap, window, queries, keys, values, cached, sinks):
    span = jax.device_put(Span.of([np.zeros(70, np.int32), np.zeros(66, np.int32)], 70, np.array([0, 45])))
    given = Operands(queries, KVCache(keys, values), KVCache(*cached), Visibility.of(span, window), cap, sinks)
    return jnp.where(span.valid[..., None, None], form(given, Scope({}, span)), 0)


@pytest.mark.parametrize("sees_ahead", [False, True])
def test_a_packed_row_in_the_fused_attention(sees_ahead, kernels):
    span = positioned(Span.of([np.zeros(150)], 150), ids_of([3, 70, 1, 76])[None])
    visibility = Visibility.of(span).replace(ahead=span.context - span.positions - 1 if sees_ahead else None)

    def results(form, operands):
        def packed(queries, keys, values):
            return form(Operands(queries, KVCache(keys, values), None, visibility), Scope({}, span))

        return packed(*operands), gradient(packed)(operands)

    operands = normal(1, 150, 2, 16) / 4, *normal(2, 1, 1, 150, 16)
    found, expected = (jax.jit(results, static_argnums=0)(form, operands) for form in (attend, as_written))
    jax.tree.map(lambda *both: assert_close(*both, 1e-12), found, expected)
    assert kernels == {"attention", "query_gradient", "key_gradients"}


def test_a_packed_row_in_the_fused_scan(kernels, monkeypatch):
    monkeypatch.setattr(fused_scan, "device_has_kernels", lambda: True)
    lengths, memory = [3, 40, 1, 26], jnp.zeros((1, 2, 16, 16))
    span, gates = positioned(Span.of([np.zeros(70)], 70), ids_of(lengths)[None]), jax.nn.sigmoid(normal(2, 1, 70, 2))
    inputs = delta_rule.DeltaInputs(*normal(3, 1, 70, 2, 16) / 4, -gates[0], gates[1])

    def packed(*inputs):
        return recurrence.recall(delta_rule.DeltaInputs(*inputs), memory + 1, Scope({}, span))[0]

    def alone(*inputs):
        parts = zip(*(jnp.split(each, np.cumsum(lengths)[:-1], axis=1) for each in inputs), strict=True)
        return jnp.concatenate([recurrence.by_token(delta_rule.DeltaInputs(*own), memory)[0] for own in parts], axis=1)

    found, expected = (jax.jit(lambda x, form=form: (form(*x), gradient(form)(x)))(inputs) for form in (packed, alone))
    jax.tree.map(assert_close, found, expected)
    assert kernels == {"delta_rule"}


def gradient(function):
    return jax.grad(lambda operands: jnp.sin(function(*operands)).sum())


DERIVATIVES = {
    "gradient": gradient,
    "jvp": lambda function: lambda operands: jax.jvp(function, operands, operands),
    "mapped gradient": lambda function: (
        lambda operands: jax.vmap(gradient(function))(jax.tree.map(lambda x: jnp.stack([x, x / 2]), operands))
    ),
    "second": lambda function: lambda operands: jax.jvp(gradient(function), (operands,), (operands,)),
}


@pytest.mark.parametrize(
    ("derivative", "dim", "cap", "window"),
    [
        ("gradient", 16, 3.0, 40),
        ("jvp", 16, None, 1000),
        pytest.param("gradient", 64, None, 1000, marks=pytest.mark.thorough),
        *(pytest.param(name, 16, None, 1000, marks=pytest.mark.thorough) for name in ("mapped gradient", "second")),
    ],
)
def test_attention_has_the_plain_forms_derivatives(derivative, dim, cap, window, kernels):
    rows, cached = normal(2, 2, 2, 70, dim), tuple(normal(2, 2, 2, 120, dim))
    operands = normal(2, 70, 4, dim) / dim**0.5, *rows, cached, normal(4) if cap else None
    found, expected = (
        jax.jit(DERIVATIVES[derivative](functools.partial(attention, form, cap, window)))(operands)
        for form in (attend, as_written)
    )
    jax.tree.map(lambda *both: assert_close(*both, 1e-12), found, expected)
    assert kernels == {"attention", *["query_gradient", "key_gradients"] * ("gradient" in derivative)}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float64, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("tokens", [9, pytest.param(150, marks=pytest.mark.thorough)])
def test_experts(tokens, dtype, kernels):
    def expert(rows, own):
        return jnp.tanh(own["matrix"].through(product, rows) + own["bias"])

    stacks = {
        "matrix": Matrix(jnp.asarray(normal(4, 256, 64) / 8, dtype), "BF16", 64),
        "bias": jnp.asarray(normal(4, 256)),
    }
    routes = np.random.default_rng(0).choice(np.array([-1, 0, 0, 1, 3], np.int32), (1, tokens, 2))
    found, expected = (
        jax.jit(
            lambda x, form=form: (
                form(expert, x, stacks, routes),
                gradient(lambda x: form(expert, x, stacks, routes))([x]),
            )
        )(normal(1, tokens, 64))
        for form in (dispatch.dispatch, dispatch.plain)
    )
    jax.tree.map(lambda *both: assert_close(*both, 1e-12), found, expected)
    assert kernels == {"experts"}


@pytest.mark.thorough
@pytest.mark.parametrize("hooks", [None, {"*.expert_hidden": lambda hidden: hidden}], ids=["whole", "by product"])
def test_a_mixture_has_the_same_loss_and_gradient(hooks, kernels, monkeypatch):
    spec = spec_from_config(config_of("qwen3_moe", hidden_size=128, moe_intermediate_size=128))
    model, tokens = jaxref.Model.from_source(spec, jaxref.MemorySource(random_tensors(spec))), np.arange(9)

    def results():
        jax.clear_caches()
        loss = jax.jit(lambda trained: jaxref.loss(model.with_parameters(trained), tokens, hooks=hooks))
        return loss(model.parameters()), jax.grad(loss)(model.parameters())

    found = results()
    monkeypatch.setattr(fused_experts, "handles", lambda *_: False)
    jax.tree.map(assert_close, found, results())
    assert kernels == {"experts"}


@pytest.mark.skipif(not has_triton(), reason="this version of JAX cannot compile the kernels, so no GPU gets them")
def test_the_kernels_are_float64_throughout(capfd, monkeypatch):
    """Interpreting hides Triton's choice of types, and the experts' instruction, so this reads what a GPU would get."""

    def every_kernel(queries, keys, visibility, stack):
        given = queries, keys, keys, visibility, 30.0, None
        gradients = fused_backward.gradients(*given, fused.attend(*given, with_totals=True), queries)
        return gradients, fused_experts.product(keys[0, :, :16], stack, np.zeros(1, np.int32))

    monkeypatch.setattr(pallas, "pallas_call", functools.partial(pallas.pallas_call, debug=True))
    registration = import_module("jax._src.pallas.triton.pallas_call_registration")
    if devices := getattr(registration, "gpu_info_lib", None):  # a JAX that asks which GPU there is
        monkeypatch.setattr(devices, "get_gpu_info", lambda: SimpleNamespace(compute_capability=90, arch_name="9.0"))
    visibility, stack = Visibility(jnp.arange(64, dtype=jnp.int32)[None]), normal(1, 128, 16)
    traced = jax.jit(every_kernel).trace(normal(1, 64, 1, 16), normal(1, 1, 64, 16), visibility, stack)
    traced.lower(lowering_platforms=("cuda",))
    code = capfd.readouterr().out
    assert code.count("tt.func") == 4 and "tt.dot" in code and warps.INSTRUCTION in code and "xf32" not in code
