"""The first layers of a checkpoint, as one of their own."""

import json

import numpy as np
import pytest

import jaxref
from jaxref.architectures.registry import FAMILIES
from jaxref.checkpoint import writing
from tests.architectures.variants import family_config, random_tensors
from tests.checkpoint.mock_hub import REPOSITORY
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.checkpoint.tiny import DATA, LLAMA_GGUF, SPLIT, write_folder
from tests.evaluation.tiny import refusal, result
from tests.quantised import writers

GGUFS = [LLAMA_GGUF, DATA / "llama_q4_k_m_split" / SPLIT[1], DATA.parent / "arithmetic" / "hybrid_moe_q8_0.gguf"]


def assert_slices(model, out, layers=1):
    result("slice", model, "--layers", layers, "--out", out)
    (whole, source), (cut, kept) = jaxref.open(model), jaxref.open(out)
    assert [cut.weights_of(at) for at in range(cut.layers)] == [whole.weights_of(at) for at in range(layers)]
    for name, info in kept.tensors.items():
        assert info == source.tensors[name] and kept.read(name).tobytes() == source.read(name).tobytes()


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"gemma3n", "gemma4", "gemma4_unified"}))
def test_every_family_is_sliced_with_its_bytes_unchanged(family, tmp_path):
    assert_slices(DATA.parent / "families" / family, tmp_path / "slice")


@pytest.mark.parametrize("path", GGUFS, ids=lambda path: path.parent.name)
def test_a_gguf_stays_a_gguf(path, tmp_path):
    assert_slices(path, tmp_path / "slice")
    assert [file.name for file in (tmp_path / "slice").iterdir()] == ["model.gguf"]


def test_a_quantised_checkpoint_stays_quantised(tmp_path):
    method = {"quant_method": "awq", "bits": 4, "group_size": 16}
    assert_slices(writers.twins(tmp_path, "llama", method, writers.awq, layers=2)[0], tmp_path / "slice")
    assert json.loads((tmp_path / "slice" / "config.json").read_text())["quantization_config"] == method


def test_a_slice_that_its_family_cannot_describe_is_refused(tmp_path):
    config = family_config("gemma4", {"hidden_size_per_layer_input": 0})
    model = write_folder(tmp_path / "model", config, random_tensors(config))
    assert "has 2 layers" in refusal("slice", model, "--layers", 1, "--out", tmp_path / "slice")
    assert "has 4 layers" in refusal("slice", model, "--layers", 5, "--out", tmp_path / "slice")
    assert_slices(model, tmp_path / "slice", 2)
    with_inputs = write_folder(tmp_path / "inputs", family_config("gemma4"), random_tensors(family_config("gemma4")))
    assert "a part for every layer" in refusal("slice", with_inputs, "--layers", 2, "--out", tmp_path / "other")


def test_only_the_shards_of_the_first_layers_are_asked_for(hub, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(writing, "SHARD_BYTES", 1)
    jaxref.save(DATA / "llama", tmp_path / "model")
    hub.commit({path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()})
    shard_of = json.loads((tmp_path / "model" / "model.safetensors.index.json").read_text())["weight_map"]
    result("slice", REPOSITORY, "--layers", 1, "--out", tmp_path / "slice")
    asked = {file for _, file, _ in hub.requests} & set(shard_of.values())
    assert asked == {shard for name, shard in shard_of.items() if ".layers.1." not in name}
    name = "model.layers.0.mlp.up_proj.weight"
    assert np.array_equal(jaxref.open(tmp_path / "slice")[1].read(name), jaxref.open(DATA / "llama")[1].read(name))
