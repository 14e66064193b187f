"""`init` and `save`."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest

import jaxref
from jaxref.architectures.registry import FAMILIES
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.peft_writing import write_adapter
from tests.architectures.variants import family_config
from tests.cases import DATA, checkpoint, random_tokens
from tests.checkpoint.tiny import LLAMA_GGUF, config_of, tensors_of, write_folder
from tests.evaluation.tiny import byte_tokenizer, with_tokenizer
from tests.loading.test_adapter import lora_skill
from tests.quantised import writers

pytestmark = pytest.mark.usefixtures("x64")
KEY = jax.random.key(0)


def saved(model, folder, **options):
    jaxref.save(model, folder, **options)
    return jaxref.load(folder)


def assert_same(one, other):
    assert one.spec == other.spec
    jax.tree.map(np.testing.assert_array_equal, one.parameters(), other.parameters())


def test_a_fresh_model_trains():
    with jax.enable_x64(False):
        model, tokens, optimiser = (
            jaxref.init(family_config("qwen3_5_moe"), KEY),
            random_tokens(2, 16),
            optax.adam(1e-2),
        )

        @jax.jit
        def step(model, state):
            loss, gradients = jax.value_and_grad(lambda model: jaxref.loss(model, tokens, dtype=np.float32))(model)
            updates, state = optimiser.update(gradients, state)
            return optax.apply_updates(model, updates), state, loss

        state, losses = optimiser.init(model), []
        for _ in range(25):
            model, state, loss = step(model, state)
            losses.append(float(loss))
    assert abs(losses[0] - np.log(model.spec.vocab)) < 1 and losses[-1] < losses[0] / 4


def test_a_key_decides_the_weights_and_a_name_brings_its_tokenizer(tmp_path):
    folder = with_tokenizer(tmp_path)
    model = jaxref.init(folder / "config.json", KEY)
    assert_same(model, jaxref.init(config_of("llama"), jax.random.PRNGKey(0)))
    assert not np.array_equal(model.head_matrix.data, jaxref.init(folder, jax.random.key(1)).head_matrix.data)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"float32"}
    assert model.tokenizer.encode("a").tolist() == [97]
    with pytest.raises(jaxref.InputError, match="needs a key"):
        jaxref.init(folder, 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_model_has_the_tensors_that_it_was_loaded_from(family, tmp_path):
    jaxref.save(DATA / "families" / family, tmp_path)
    (spec, source), (own_spec, own) = jaxref.open(DATA / "families" / family), jaxref.open(tmp_path)
    assert spec == own_spec and len(own.tensors) == len(source.tensors)
    for name in source.tensors:
        np.testing.assert_array_equal(own.values(name), source.values(name))


@pytest.mark.parametrize("family", ["qwen4_exp", "deepseek_v4"])
def test_a_fresh_model_is_saved_with_its_constants(family, tmp_path):
    model = jaxref.init(family_config(family), KEY)
    assert_same(saved(model, tmp_path), model)


def test_an_edit_is_not_rounded_by_the_file_or_by_its_configs_dtype(tmp_path):
    model = jaxref.load(checkpoint("llama"))
    edited = model.with_parameters({name: each / 3 for name, each in model.parameters("0.query").items()})
    assert_same(again := saved(edited, tmp_path / "exact"), edited)
    assert {again.config.get("dtype"), again.config.get("torch_dtype")} - {None} == {"float32"}
    assert {leaf.dtype.name for leaf in jax.tree.leaves(saved(edited, tmp_path / "small", dtype="float16"))} == {
        "float16"
    }


def test_an_adapter_is_merged_and_its_tokenizer_prevails(tmp_path):
    base = open_checkpoint(with_tokenizer(tmp_path / "base"))
    write_adapter(tmp_path / "adapter", base, lora_skill(base).tensors, "base")
    byte_tokenizer(bos=True).save(str(tmp_path / "adapter" / "tokenizer.json"))
    model = jaxref.load(tmp_path / "base", adapter=tmp_path / "adapter")
    shutil.rmtree(tmp_path / "base")
    assert_same(again := saved(model, tmp_path / "merged"), model)
    assert again.tokenizer.bos == model.tokenizer.bos is not None


def test_quantised_safetensors_become_floats(tmp_path):
    awq = writers.twins(tmp_path, "llama", {"quant_method": "awq", "bits": 4, "group_size": 16}, writers.awq)[0]
    for name, folder in (("awq", awq), ("mxfp4", checkpoint("gpt_oss"))):
        assert_same(again := saved(folder, tmp_path / f"from {name}"), jaxref.load(folder))
        assert "quantization_config" not in again.config


@pytest.mark.parametrize("path", [LLAMA_GGUF, DATA / "arithmetic" / "hybrid_moe_q8_0.gguf"], ids=["plain", "packed"])
def test_a_gguf_stays_one_and_as_small(path, tmp_path):
    assert_same(saved(path, tmp_path), jaxref.load(path))
    assert (tmp_path / "model.gguf").stat().st_size <= path.stat().st_size


def test_a_vision_tower_is_kept(tmp_path):
    config = {"model_type": "gemma3", "text_config": config_of("gemma3"), "vision_config": {}}
    tower = {"vision_tower.weight": np.arange(4, dtype=np.float32)}
    model = jaxref.load(write_folder(tmp_path / "model", config, tensors_of("gemma3") | tower))
    jaxref.save(model, tmp_path / "copy")
    assert jaxref.open(tmp_path / "copy")[1].read("vision_tower.weight").tolist() == [0, 1, 2, 3]
    shutil.rmtree(tmp_path / "model")
    with pytest.warns(UserWarning, match="only the text model"):
        jaxref.save(model, tmp_path / "text")


def test_a_failure_leaves_no_file_and_an_input_is_never_replaced(tmp_path):
    folder = with_tokenizer(tmp_path / "model")
    model = jaxref.load(folder)
    with pytest.raises(jaxref.InputError, match="not an empty folder"):
        jaxref.save(model, folder)
    with pytest.raises(jaxref.InputError, match="has a config"):
        jaxref.save(jaxref.Model.from_source(*jaxref.open(folder)), tmp_path / "out")
    other = jaxref.load(folder, overrides={"rms_norm_eps": 0.5})
    with pytest.raises(jaxref.InputError, match="not the one that its config describes"):
        jaxref.save(model.replace(spec=other.spec), tmp_path / "out")
    huge = model.with_parameters({name: each * 1e9 for name, each in model.parameters("1.up").items()})
    with pytest.raises(jaxref.InputError, match="too large for float16"):
        jaxref.save(huge, tmp_path / "out", dtype="float16")
    assert list(tmp_path.iterdir()) == [folder]
    assert json.loads((folder / "config.json").read_text()) == config_of("llama")
