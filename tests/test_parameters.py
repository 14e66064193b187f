"""A model's parameters are the weights that it computes with, and their gradients are never rounded."""

import jax
import numpy as np
import pytest

import jaxref
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.peft_writing import write_adapter
from tests.loading.test_adapter import adapter_for, lora_skill
from tests.training.cases import LLAMA, MODELS

pytestmark = pytest.mark.usefixtures("x64")
TOKENS = np.arange(3, 10)


def assert_same(found, expected, tolerance=1e-14):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=tolerance, err_msg=name)


def test_parameters_hold_the_adapter_once(tmp_path):
    merged, model = adapter_for(LLAMA, tmp_path), jaxref.load(LLAMA, adapter=tmp_path)
    assert_same(model.parameters(as_stored=True), merged)
    expected = jaxref.log_probs(model, TOKENS)
    for same in (model.with_parameters(merged), model.with_parameters(model.parameters()), model.widen()):
        np.testing.assert_allclose(jaxref.log_probs(same, TOKENS), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("case", ["phi3", "deepseek_v3", "llama_q8_0"])
def test_a_skill_and_its_adapter_give_the_same_parameters(tmp_path, case):
    skill = lora_skill(base := open_checkpoint(MODELS / case))
    skill.write(tmp_path / "skill")
    write_adapter(tmp_path / "adapter", base, skill.tensors, case)
    expected = jaxref.load(MODELS / case, skill=tmp_path / "skill").parameters(as_stored=True)
    model = jaxref.load(MODELS / case, adapter=tmp_path / "adapter")
    assert_same(model.parameters(as_stored=True), expected, 1e-6)
    # Of a stack, this replaces one expert, and the others must keep what the adapter adds.
    some = {name: values for name, values in expected.items() if ".experts." not in name or ".experts.1." in name}
    assert_same(model.with_parameters(some).parameters(as_stored=True), expected, 1e-6)


def loss(model):
    return jaxref.loss(model, TOKENS)


@pytest.mark.parametrize(
    "function",
    [
        loss,
        jax.jit(loss),
        lambda model: loss(model.widen()),
        lambda model: model.parameters("norm")["norm"].sum(),
        lambda model: jaxref.unembed(model, np.ones(model.spec.width)).sum(),
        lambda model: jaxref.forward(model, jaxref.init_state(model.spec), TOKENS[None]).logits.sum(),
    ],
)
@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
def test_a_gradient_that_would_be_rounded_is_refused(function, stored):
    model = jax.tree.map(lambda leaf: leaf.astype(stored), jaxref.load(LLAMA))
    with pytest.raises(jaxref.InputError, match=rf"stored as {stored}.*model\.widen\(\)"):
        jax.eval_shape(jax.grad(function), model)


def test_gradients_have_the_type_that_was_asked_for(tmp_path):
    adapter_for(LLAMA, tmp_path)
    model = jaxref.load(LLAMA, adapter=tmp_path)

    def types(function, *arguments):
        return {leaf.dtype.name for leaf in jax.tree.leaves(jax.eval_shape(jax.grad(function), *arguments))}

    def of_parameters(parameters, model):
        return jax.jit(loss)(model.with_parameters(parameters))

    assert types(loss, model.widen()) == {"float64"}
    assert types(of_parameters, model.parameters("1.*"), model) == {"float64"}
    assert types(of_parameters, model.parameters("1.*", np.float32), model) == {"float32"}


def test_donating_the_parameters_leaves_the_model_whole():
    model = jaxref.load(LLAMA).widen()
    expected = {name: np.array(each) for name, each in model.parameters().items()}
    jax.jit(lambda arrays: jax.tree.map(lambda each: -each, arrays), donate_argnums=0)(model.parameters())
    assert_same(model.parameters(), expected)
