"""Folders and skills that 0.2.0 stored for a config that has since been refused, or given a note."""

import json
import shutil
from dataclasses import replace

import pytest

import jaxref
from jaxref.architectures.registry import spec_from_config
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.skill import Fingerprint, Skill
from jaxref.migrations import bake_manifest
from tests.evaluation import tiny

# A model, a change to its config, the key to ignore today, and the digest that 0.2.0 gave it.
CASES = [
    (
        "families/gemma3",
        {"final_logit_softcapping": 30.0},
        "text_config.final_logit_softcapping",
        "a6f9cc66a4c391e21d5180e223461edf796e577dcdc0c78495e3411c5d725bbc",
    ),
    (
        "families/deepseek_v2",
        {"norm_topk_prob": True},
        "norm_topk_prob",
        "1017efed377553ac9d91cfaebd231ba415725800363818b62006936c6a5f3c7c",
    ),
    (
        "conformance/qwen3_moe",
        {"dual_chunk_attention_config": {"chunk_size": 64, "local_size": 8}},
        "dual_chunk_attention_config",
        "459c888fa6b0c726bd42035b4c342257418bdeed309fd6b91f1dffa19b868d0b",
    ),
]


def changed(case, change, folder):
    shutil.copytree(tiny.DATA / case, folder)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(change)
    (folder / "config.json").write_text(json.dumps(config))
    return config


@pytest.mark.parametrize(("case", "change", "key", "digest"), CASES)
def test_a_folder_opens_with_the_remedy(case, change, key, digest, tmp_path):
    changed(case, change, model := tmp_path / "model")
    (tmp_path / "ids.txt").write_text("3 4 5 6")
    command = "eval", model, tmp_path / "ids.txt", "--format", "ids", "--out", tmp_path / "out"
    command += ("--ignore-key", key) if key else ()
    first, file = tiny.result(*command), tmp_path / "out" / "run.json"
    run = json.loads(file.read_text()) | {"format_version": 1, "ignored_keys": []}
    file.write_text(json.dumps(run | {"model": digest}))
    assert tiny.result(*command) == first | {"resumed_windows": 1}
    file.write_text(json.dumps(run | {"model": digest[::-1]}))
    assert "not the same model" in tiny.refusal(*command)


@pytest.mark.parametrize(("case", "change", "key"), [each[:3] for each in CASES if each[2]])
def test_a_skill_opens_with_the_remedy(case, change, key, tmp_path):
    config = changed(case, change, model := tmp_path / "model")
    base = Fingerprint.of(open_checkpoint(model, ignore_keys=[key]))
    Skill(replace(base, settings=config), {}).write(tmp_path / "skill")
    assert jaxref.open(model, ignore_keys=[key], skill=tmp_path / "skill")[0].layers
    epsilon = key.replace(key.rpartition(".")[2], "rms_norm_eps")
    with pytest.raises(jaxref.CheckpointError, match="other settings"):
        jaxref.open(model, ignore_keys=[key], overrides={epsilon: 0.5}, skill=tmp_path / "skill")


def test_a_bake_takes_further_changes_only_as_a_remedy():
    config = json.loads((tiny.DATA / "families" / "deepseek_v2" / "config.json").read_text())
    now = {"bos": None, "overrides": {}, "ignored_keys": ["norm_topk_prob"]}
    for refused, expected in ((True, now["ignored_keys"]), (False, [])):
        manifest = {"base": {"settings": config | {"norm_topk_prob": refused}}}
        stated = bake_manifest(manifest, now, lambda settings, reading: spec_from_config(settings, reading=reading))
        assert stated["ignored_keys"] == expected
