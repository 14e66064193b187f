"""Overrides, adapters, wrappers, and a config that lies alone."""

import json

import numpy as np
import pytest

import jaxref
from jaxref.architectures.registry import FAMILIES, spec_from_config
from jaxref.loading.opening import open_checkpoint
from tests.architectures.variants import YARN, family_config, folder_of
from tests.checkpoint.test_hub import files_of, hub, own_session  # noqa: F401
from tests.checkpoint.tiny import (
    ABSENT,
    DATA,
    LLAMA_GGUF,
    altered_folder,
    assert_same_model,
    changed,
    config_of,
    copy_of,
    tensors_of,
    write_folder,
)
from tests.evaluation.tiny import result

MISTRAL, TIED = DATA / "mistral", "tie_word_embeddings"


def wrapped(folder, outer=None, inner=None, tensors=None):
    config = changed({"model_type": "mistral3", "text_config": config_of("mistral", inner)}, outer)
    return write_folder(folder, config, changed(tensors_of("mistral"), tensors))


def test_all_unknown_keys_are_named_at_once_as_they_can_be_ignored(tmp_path):
    outer = {f"warp{number}": 1 for number in range(9)} | {"dotted.warp": 1}
    wrapped(tmp_path, outer, {"warp": 1, "rope_scaling": YARN | {"warp": 1}})
    unknown = (*outer, "text_config.warp", "text_config.rope_scaling.warp")
    with pytest.raises(jaxref.UnsupportedError, match=r"--ignore-key.*--set.*ignore_keys=.*overrides=") as refusal:
        jaxref.open(tmp_path)
    assert all(repr(key) in str(refusal.value) for key in unknown)
    checkpoint = open_checkpoint(tmp_path, ignore_keys=iter(unknown))
    assert checkpoint.spec.blocks == spec_from_config(config_of("mistral", {"rope_scaling": YARN})).blocks
    assert checkpoint.origin.ignored_keys == unknown and "warp" not in json.dumps(checkpoint.origin.settings)
    assert [note.split()[0] for note in checkpoint.spec.notes] == list(unknown)


@pytest.mark.parametrize("section", ["rope_scaling", "rope_parameters"])
def test_an_override_is_as_if_the_file_had_it(tmp_path, section):
    overrides = {"text_config.sliding_window": np.int64(3), f"text_config.{section}.factor": 2.0}
    checkpoint = open_checkpoint(wrapped(tmp_path, inner={"rope_scaling": YARN}), overrides=overrides)
    text = config_of("mistral", {"sliding_window": 3, "rope_scaling": YARN | {"factor": 2.0}})
    assert (checkpoint.origin.settings["text_config"], checkpoint.spec.blocks) == (text, spec_from_config(text).blocks)
    assert checkpoint.origin.overrides == overrides and "set to 2.0, in place of 4.0" in checkpoint.spec.notes[1]


def test_a_gguf_key_is_set_by_its_whole_name():
    spec, _ = jaxref.open(LLAMA_GGUF, overrides={"llama.rope.freq_base": 70})
    assert spec.blocks[0].mixer.rope.base == 70


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        (MISTRAL, {"ignore_keys": ["rope_thetas"]}, "no key 'rope_thetas'.*mean 'rope_theta'"),
        (MISTRAL, {"overrides": {"rope_thetas": 2}}, "'rope_thetas'"),
        (MISTRAL, {"overrides": {"rope_thetas": None}}, "do nothing.*mean 'rope_theta'"),
        (MISTRAL, {"overrides": {"temperature": 2}}, "do nothing"),
        (MISTRAL, {"overrides": {"rope_theta.x": 2}}, "no key 'x'"),
        (MISTRAL, {"overrides": {"rope_theta": float("nan")}}, "JSON"),
        (MISTRAL, {"overrides": {"rope_theta": object()}}, "JSON"),
        (MISTRAL, {"overrides": {"rope_theta": 2}, "ignore_keys": "rope_theta"}, "both"),
        (MISTRAL, {"overrides": {"a." * 5000: 2}}, "a key is"),
        (MISTRAL, {"overrides": ["rope_theta=2"]}, "should map"),
        (DATA / "llama", {"overrides": {"rope_scaling": YARN}}, "rope_parameters in place of"),
        (LLAMA_GGUF, {"overrides": {"rope.freq_base": 2}}, "'rope.freq_base'"),
        (LLAMA_GGUF, {"overrides": {"general.alignment": 64}}, "do nothing"),
        (LLAMA_GGUF, {"ignore_keys": ["block_count"]}, "mean 'llama.block_count'"),
    ],
)
def test_a_change_that_applies_to_nothing_is_refused(model, changes, message):
    with pytest.raises(jaxref.JaxrefError, match=message):
        jaxref.open(model, **changes)


def test_an_override_that_another_spelling_would_hide_is_refused():
    with pytest.raises(jaxref.InputError, match=r"set rope_parameters\.rope_theta"):
        jaxref.open(DATA / "llama", overrides={"rope_theta": 70.0})


def test_an_override_that_repeats_a_default_is_noted():
    assert "changes nothing" in jaxref.open(MISTRAL, overrides={"attention_bias": False})[0].notes[0]


@pytest.mark.parametrize("named", ["", "config.json", "model.safetensors", "adapter_config.json"])
def test_an_adapter_beside_its_base_is_never_overlooked(tmp_path, named):
    folder = copy_of("mistral", tmp_path)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "use_dora": true}')
    with pytest.raises(jaxref.UnsupportedError, match=r"adapter_config\.json"):
        jaxref.open(folder / named)


@pytest.mark.parametrize("base", [files_of("llama"), {}])
def test_an_unknown_adapter_on_the_hub_is_refused_before_weights_are_fetched(hub, base):  # noqa: F811
    hub.commit(base | {"adapter_config.json": b"{}", "adapter_model.safetensors": b""})
    with pytest.raises(jaxref.UnsupportedError, match=r"adapter_config\.json"):
        jaxref.open("owner/repo")
    assert not any(name.endswith(".safetensors") for name in hub.downloads())


@pytest.mark.parametrize(("outer", "stored"), [(True, True), (ABSENT, False)])
def test_a_wrapper_at_odds_with_its_text_model_has_the_head_that_is_stored(tmp_path, outer, stored):
    head = {"lm_head.weight": -tensors_of("mistral")["model.embed_tokens.weight"] if stored else ABSENT}
    checkpoint = open_checkpoint(wrapped(tmp_path / "wrapped", {TIED: outer}, {TIED: False}, head))
    assert "at odds" in checkpoint.spec.notes[0] and spec_from_config(checkpoint.origin.settings) == checkpoint.spec
    assert_same_model(tmp_path / "wrapped", altered_folder(tmp_path / "plain", "mistral", {TIED: not stored}, head))


def test_a_vision_tower_may_lie_within_the_language_model(tmp_path):
    tower = {"model.language_model.visual.blocks.0.norm1.weight": np.ones(2, np.float32)}
    assert_same_model(altered_folder(tmp_path, "qwen3_5", tensors=tower), DATA / "qwen3_5")


@pytest.mark.parametrize("family", FAMILIES)
def test_inspect_describes_a_config_alone_as_it_does_the_model(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps(family_config(family)))
    alone, whole = result("inspect", tmp_path / "config.json"), result("inspect", folder_of(family, tmp_path))
    assert (alone["weights_found"], whole["weights_found"]) == (False, True) and "no weights" in alone["notes"][-1]
    assert alone["memory"]["state"] == whole["memory"]["state"]
    # A table of whole numbers, such as the experts of each token, is among the weights, and a config cannot give it.
    in_tables = whole["types"].get("I64", {"parameters": 0})["parameters"]
    in_tables += 2 * whole["layers"] * (family == "apertus")  # and nor can it xIELU's constants
    assert alone["parameters"] == whole["parameters"] - in_tables or family == "qwen4_exp"  # its tables size a matrix
    assert alone["spec"]["blocks"] == whole["spec"]["blocks"] or in_tables
    with pytest.raises(jaxref.CheckpointError, match="no weights"):
        jaxref.open(tmp_path)


def test_inspect_takes_and_records_changes(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of("mistral", {"warp": 1})))
    found = result("inspect", tmp_path, "--set", "num_hidden_layers=5", "--ignore-key", "warp")
    assert (found["layers"], found["overrides"], found["ignored_keys"]) == (5, {"num_hidden_layers": 5}, ["warp"])
