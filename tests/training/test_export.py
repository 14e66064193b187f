"""Exports of made-up skills, checked in NumPy: every stored layout, at no cost in compilation."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxref import JaxrefError
from jaxref.checkpoint import writing
from jaxref.loading.layout import lay_out
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.skill import Fingerprint, Skill, with_skill
from jaxref_training.methods import neuron_count, neuron_shapes
from tests.checkpoint.test_scaled_tensors import fp8_twins, mxfp4_twins
from tests.checkpoint.tiny import write_folder
from tests.training.cases import DATA, LLAMA, MODELS, made_up_skill, weights_of, written

CHECKPOINTS = sorted(
    path
    for pattern in ("*/config.json", "*/model.gguf", "*/*-00002-of-*.gguf")
    for path in MODELS.glob(pattern)
    if path.suffix == ".gguf" or any(path.parent.glob("*.safetensors"))
)


def behaviour(spec, weights, masks):
    """Each feed-forward layer's output for one input, in place of its weights, and all the other weights."""
    x, found = np.random.default_rng(1).normal(size=spec.width), dict(weights)
    for layer in range(spec.layers):
        for part in neuron_shapes(spec, layer):
            gate, up = (
                found.pop((layer, part + role)) @ x + found.pop((layer, f"{part}{role}_bias"), 0)
                for role in ("gate", "up")
            )
            hidden = np.tanh(gate) * (up + 1) * masks.get(f"{layer}.{part}mask", 1)
            found[layer, f"{part}down"] = (found[layer, f"{part}down"] @ hidden[..., None])[..., 0]
    return found


@pytest.mark.parametrize("widths", ["uniform", "per-layer"])
@pytest.mark.parametrize("path", CHECKPOINTS, ids=lambda path: f"{path.parent.name}{path.suffix}")
def test_a_float32_export_and_the_overlay_compute_what_the_masked_model_does(path, widths, tmp_path):
    assert_computes_the_masked_model(open_checkpoint(path), tmp_path, widths)


@pytest.mark.parametrize("case", ["deepseek_v3", "llama4", "gpt_oss"])
def test_a_quantised_safetensors_base_is_written_as_floats(case, tmp_path):
    packed, _ = mxfp4_twins(tmp_path) if case == "gpt_oss" else fp8_twins(tmp_path, case, [8, 8])
    export = assert_computes_the_masked_model(open_checkpoint(packed), tmp_path)
    assert "quantization_config" not in export.origin.settings


def as_mlx_converts(checkpoint):
    """Its tensors under mlx-lm's names: experts stacked, kv_b_proj split by head, and Qwen's gains made whole."""
    weights, tensors, is_hybrid = weights_of(checkpoint), {}, checkpoint.spec.family.startswith("qwen3_5")
    names = {f"expert_{part}": f"mlp.switch_mlp.{part}_proj" for part in ("gate", "up", "down")}
    names |= {"key_up": "self_attn.embed_q", "value_up": "self_attn.unembed_out"}
    for layer, role, at in lay_out(checkpoint.spec, checkpoint.source):
        if role in names:
            tensors[f"model.layers.{layer}.{names[role]}.weight"] = weights[layer, role]
        else:
            values = checkpoint.source.values(at.names[0]) + (at.declared.offset or 0)
            tensors[at.names[0]] = values.swapaxes(1, 2) if role == "convolution" else values
    return {
        "language_model." * is_hybrid + name.replace(".language_model.", "."): each for name, each in tensors.items()
    }


@pytest.mark.parametrize("case", ["mixtral", "deepseek_v3", "qwen3_5_moe"])
def test_an_mlx_base_is_written_as_transformers_lays_it_out(case, tmp_path):
    usual = open_checkpoint(DATA / "families" / case)
    mlx = open_checkpoint(write_folder(tmp_path / "mlx", usual.origin.settings, as_mlx_converts(usual)))
    found, expected = (
        written(base, made_up_skill(base, trains=False), tmp_path / name, width_multiple=1)
        for name, base in (("found", mlx), ("expected", usual))
    )
    assert found.spec == expected.spec
    np.testing.assert_equal(weights_of(found), weights_of(expected))
    names = [
        {name for name in each.source.tensors if not re.search("experts|visual", name)} for each in (found, expected)
    ]
    assert names[0] == names[1]


def assert_computes_the_masked_model(base, tmp_path, widths="uniform"):
    skill, trained = made_up_skill(base), weights_of(base)
    for layer, role in trained:
        label = f"{layer}.{role}"
        if f"{label}.up" in skill.tensors:
            trained[layer, role] += skill.tensors[f"{label}.up"].astype(float) @ skill.tensors[f"{label}.down"]
        trained[layer, role] = skill.tensors.get(label, trained[layer, role])
    expected = behaviour(base.spec, trained, skill.tensors)

    skill.write(tmp_path / "skill")
    export = written(base, skill, tmp_path / "model", export_type="float32", width_multiple=1, widths=widths)
    assert neuron_count(export.spec) <= neuron_count(base.spec) / 2
    for checkpoint in (export, with_skill(base, tmp_path / "skill")):
        found = behaviour(checkpoint.spec, weights_of(checkpoint), {})
        assert found.keys() == expected.keys()
        for key, values in expected.items():
            np.testing.assert_allclose(found[key], values, rtol=0, atol=2e-6 * np.abs(values).max(), err_msg=str(key))
    return export


def test_a_width_that_gguf_gives_twice_changes_in_both_places(tmp_path):
    base = open_checkpoint(MODELS / "qwen3_moe" / "model.gguf")
    base = replace(
        base, origin=replace(base.origin, settings=base.origin.settings | {"qwen3moe.feed_forward_length": 16})
    )
    metadata = written(base, made_up_skill(base), tmp_path / "model", width_multiple=1).origin.settings
    assert metadata["qwen3moe.feed_forward_length"] == metadata["qwen3moe.expert_feed_forward_length"] == 8


def test_trained_matrices_become_float16_and_the_config_says_float32(tmp_path):
    base = open_checkpoint(LLAMA)
    export = written(base, made_up_skill(base), tmp_path / "model")
    kinds = {name.removeprefix("model.layers."): info.kind for name, info in export.source.tensors.items()}
    assert (kinds["0.self_attn.q_proj.weight"], kinds["1.mlp.gate_proj.weight"]) == ("F16", "F16")
    assert (kinds["1.mlp.up_proj.weight"], kinds["1.post_attention_layernorm.weight"]) == ("BF16", "F32")
    assert export.origin.settings == base.origin.settings | {"dtype": "float32", "intermediate_size": 64}


def test_a_quantised_base_keeps_its_bytes_but_where_columns_go(tmp_path):
    base = open_checkpoint(next(MODELS.glob("llama_q4_k_m_split/*-00001-of-*.gguf")))
    skill = made_up_skill(base, trains=False)
    export, alive = written(base, skill, tmp_path / "model"), skill.tensors["0.mask"]
    assert export.spec.blocks[0].feed_forward.hidden % 32 == 0
    for name, info in base.source.tensors.items():
        assert export.source.info(name).kind == ("Q8_0" if "ffn_down" in name else info.kind)
        if not name.endswith(("ffn_gate.weight", "ffn_up.weight", "ffn_down.weight")):
            assert export.source.read(name).tobytes() == base.source.read(name).tobytes()
    rows = export.source.read("blk.0.ffn_up.weight")
    assert np.array_equal(rows[: alive.sum()], base.source.read("blk.0.ffn_up.weight")[alive])
    down = base.source.values("blk.0.ffn_down.weight")[:, alive]
    found = export.source.values("blk.0.ffn_down.weight")
    np.testing.assert_allclose(found[:, : alive.sum()], down, rtol=0, atol=np.abs(down).max() / 200)
    assert not rows[alive.sum() :].any() and not found[:, alive.sum() :].any()


def test_values_too_large_for_float16_are_refused(tmp_path):
    base = open_checkpoint(LLAMA)
    skill = Skill(Fingerprint.of(base), {"1.up": np.full((80, 64), 1e5, np.float32)})
    with pytest.raises(JaxrefError, match=r"up_proj.*--export-type float32"):
        written(base, skill, tmp_path / "model")


def test_a_large_export_is_sharded(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 60_000)
    base = open_checkpoint(LLAMA)
    export = written(base, Skill(Fingerprint.of(base), {}), tmp_path / "model")
    assert (
        len(set(json.loads((tmp_path / "model/model.safetensors.index.json").read_text())["weight_map"].values())) == 3
    )
    assert Fingerprint.of(export) == Fingerprint.of(base)


def test_draft_layers_go_when_their_width_no_longer_fits(tmp_path):
    plain = open_checkpoint(MODELS / "deepseek_v3")
    draft = f"model.layers.{plain.spec.layers}.eh_proj.weight"
    tensors = {name: plain.source.read(name) for name in plain.source.tensors} | {draft: np.ones((2, 2), np.float32)}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(plain.origin.settings | {"num_nextn_predict_layers": 1}))
    base = open_checkpoint(tmp_path)
    assert draft in written(base, Skill(Fingerprint.of(base), {}), tmp_path / "same").source.tensors
    narrow = written(base, made_up_skill(base), tmp_path / "narrow", width_multiple=1)
    assert draft not in narrow.source.tensors and narrow.spec.draft_layers == 0
