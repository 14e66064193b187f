"""A name, a Model and a Reference are one thing to every function, and a model keeps its config and its tokenizer."""

import ctypes
import json
import shutil
import threading
from unittest import mock

import jax
import numpy as np
import pytest

import jaxref
from jaxref.running import allocator
from tests.evaluation import tiny

pytestmark = pytest.mark.usefixtures("x64")
LLAMA, TOKENS = tiny.CONFORMANCE / "llama", np.arange(3, 11)


def logits_of(model):
    return jaxref.forward(model, jaxref.init_state(model, capacity=8), TOKENS[None]).logits[0]


@pytest.mark.parametrize(
    "call",
    [
        logits_of,
        lambda model: jaxref.loss(model, TOKENS),
        lambda model: jaxref.unembed(model, np.ones(jaxref.sites(model)["0.out"].shape[-1])),
        lambda model: jaxref.grads(model, TOKENS, "model.norm.weight")["model.norm.weight"],
        lambda model: jaxref.Reference.load(model).step(TOKENS),
    ],
)
def test_each_holder_gives_the_same(call):
    model = jaxref.load(LLAMA)
    for other in (LLAMA, jaxref.Reference.load(LLAMA), jaxref.Reference.load(model)):
        np.testing.assert_array_equal(call(other), call(model))


def test_a_references_settings_are_used():
    plain = jaxref.Reference.load(LLAMA)
    reference = plain.with_kv_storage("f16").with_hooks({"0.out": lambda x: 2 * x}).with_cache_budget(0)
    expected = reference.fork().step_every(TOKENS)
    np.testing.assert_allclose(logits_of(reference), expected, rtol=0, atol=1e-10)
    losses = -tiny.log_softmax(expected)[np.arange(7), TOKENS[1:]]
    assert jaxref.loss(reference, TOKENS) == pytest.approx(losses.mean(), rel=1e-10)
    with pytest.raises(jaxref.CapacityError):
        jaxref.loss(plain.with_context(4), TOKENS)


def test_what_cannot_be_used_is_refused_by_name():
    reference = jaxref.Reference.load(LLAMA)
    with pytest.raises(jaxref.UnsupportedError, match="roundings or budget"):
        jaxref.grads(reference.with_kv_storage("f16").with_cache_budget(0), TOKENS)
    with pytest.raises(jaxref.InputError, match="takes no overrides"):
        jaxref.load(reference, overrides={"rms_norm_eps": 1.0})
    with pytest.raises(jaxref.InputError, match="no budget"):
        jaxref.Reference.load(jaxref.load(LLAMA)).with_cache_budget(0)


def test_weights_that_are_first_read_under_jit_outlive_it():
    reference = jaxref.Reference.load(LLAMA)
    traced = jax.jit(lambda tokens: jaxref.loss(reference, tokens))(TOKENS)
    assert traced == pytest.approx(float(jaxref.loss(reference, TOKENS)), rel=1e-12)


def test_jit_shares_a_program_only_between_equal_tokenizers(tmp_path):
    folders = [tiny.with_tokenizer(tmp_path / name, bos=name == "c") for name in "abc"]
    config = json.loads((folders[1] / "config.json").read_text())
    (folders[1] / "config.json").write_text(json.dumps(config | {"transformers_version": "9"}))
    models, traces = list(map(jaxref.load, folders)), []
    shutil.rmtree(folders[0])
    same = jax.jit(lambda model: traces.append(1) or jax.tree.map(lambda leaf: leaf, model.with_parameters({})))
    assert [same(model).tokenizer.bos for model in models] == [None, None, tiny.BOS]
    assert len(traces) == 2 and same(models[2]).config == config
    assert jaxref.evaluate(same(models[0]), [{"text": "ab"}])["tokens"] == 1


def test_jit_never_gives_a_model_the_end_tokens_of_another():
    same, models = jax.jit(lambda model: model), [jaxref.load(LLAMA, overrides={"eos_token_id": end}) for end in (2, 9)]
    assert [same(model).origin.end_tokens for model in models] == [{2}, {9}]


def test_malloc_is_tuned_only_once_that_is_allowed(monkeypatch):
    monkeypatch.setattr(allocator, "_ALLOWED", threading.Event())
    monkeypatch.setattr(ctypes, "CDLL", library := mock.Mock())
    allocator.return_freed_memory()
    assert not library().mallopt.called
    allocator._ALLOWED.set()
    allocator.return_freed_memory()
    assert library().mallopt.called
