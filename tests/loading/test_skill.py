import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from jaxref import CheckpointError, JaxrefError
from jaxref.loading import skill as skills
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.skill import Fingerprint, Skill, with_skill

DATA = Path(__file__).parents[1] / "data"
LLAMA, SAMPLE = DATA / "conformance" / "llama", DATA / "formats" / "skill-1"


def copy_of_llama(folder, **changes):
    shutil.copy(LLAMA / "model.safetensors", folder)
    (folder / "config.json").write_text(json.dumps(json.loads((LLAMA / "config.json").read_text()) | changes))
    return folder


def test_a_skill_of_format_1_masks_replaces_and_adapts():
    base, stored = open_checkpoint(LLAMA), load_file(SAMPLE / "skill.safetensors")
    expected = {name: base.source.values(name) for name in base.source.tensors}
    for role in ("gate", "up"):
        expected[f"model.layers.0.mlp.{role}_proj.weight"][~stored["0.mask"]] = 0
    expected["model.layers.1.input_layernorm.weight"] = stored["1.mixer_norm"]
    key = expected["model.layers.1.self_attn.k_proj.weight"]
    key[:] = (key + stored["1.key.up"].astype(np.float64) @ stored["1.key.down"]).astype(np.float32)

    skilled = with_skill(base, SAMPLE)
    assert skilled.spec == base.spec and not stored["0.mask"].all()
    for name, values in expected.items():
        assert np.array_equal(skilled.source.values(name), values), name
        assert np.array_equal(skilled.source.values(name, 3, 9), values[3:9]), name


def test_a_masked_quantised_tensor_stays_packed(tmp_path):
    base = open_checkpoint(DATA / "conformance" / "llama_q8_0" / "model.gguf")
    alive = np.arange(base.spec.blocks[0].feed_forward.hidden) % 3 > 0
    Skill(Fingerprint.of(base), {"0.mask": alive}).write(tmp_path / "skill")
    source, name = with_skill(base, tmp_path / "skill").source, "blk.0.ffn_gate.weight"
    assert source.tensors == base.source.tensors
    assert np.array_equal(source.values(name), base.source.values(name) * alive[:, None])


def test_a_base_that_differs_in_one_bit_is_refused(tmp_path):
    weights = copy_of_llama(tmp_path) / "model.safetensors"
    data = bytearray(weights.read_bytes())
    data[-2] ^= 1
    weights.write_bytes(data)
    with pytest.raises(CheckpointError, match="another base: its tensors have the hash"):
        with_skill(open_checkpoint(tmp_path), SAMPLE)


def test_settings_count_only_if_they_change_the_model(tmp_path):
    with_skill(open_checkpoint(copy_of_llama(tmp_path, transformers_version="9")), SAMPLE / "skill.safetensors")
    with pytest.raises(CheckpointError, match=r"another base: .* other settings"):
        with_skill(open_checkpoint(copy_of_llama(tmp_path, rms_norm_eps=0.1)), SAMPLE)


def test_the_hash_does_not_depend_on_how_tensors_are_read(monkeypatch):
    monkeypatch.setattr(skills, "HASHED_AT_ONCE", 1000)
    assert Fingerprint.of(open_checkpoint(LLAMA)).sha256 == Skill.read(SAMPLE).base.sha256


@pytest.mark.parametrize(
    ("tensors", "header", "message"),
    [
        ({"0.mask": np.ones(79, bool)}, {}, r"'0.mask' should be bool \(80,\)"),
        ({"7.mask": np.ones(80, bool)}, {}, "'7.mask' belongs to no weight"),
        ({"0.key.up": np.ones((32, 1), np.float32)}, {}, "'0.key.up' belongs to no weight"),
        ({"0.ffn_norm": np.full(64, np.nan, np.float32)}, {}, "not finite"),
        ({}, {"format_version": "2"}, "format version '2'"),
        ({}, {"base": "[]"}, "which base"),
        ({}, {"format": "pt"}, "not a skill"),
    ],
)
def test_a_damaged_skill_is_refused(tensors, header, message, tmp_path):
    with safe_open(SAMPLE / "skill.safetensors", "np") as sample:
        save_file(load_file(SAMPLE / "skill.safetensors") | tensors, tmp_path / "bad", sample.metadata() | header)
    with pytest.raises(JaxrefError, match=message):
        with_skill(open_checkpoint(LLAMA), tmp_path / "bad")


@pytest.mark.parametrize("name", ["", "absent", "config.json"])
def test_what_is_no_skill_is_refused_by_name(name):
    with pytest.raises(CheckpointError, match=f"llama/?{name}"):
        with_skill(open_checkpoint(LLAMA), LLAMA / name)
