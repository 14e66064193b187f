"""Every tensor is accounted for, and goes where it belongs."""

import re

import numpy as np
import pytest

import jaxref
from jaxref.architectures.registry import FAMILIES
from jaxref.loading.checkpoint import Checkpoint
from tests.architectures.variants import WITH_GGUF, folder_of, gguf_of
from tests.checkpoint.tiny import (
    ABSENT,
    DATA,
    altered_folder,
    altered_gguf,
    as_float64,
    assert_same_model,
    changed,
    config_of,
    tensors_of,
    weights_of,
    write_folder,
)

VARIANTS = [(family, folder_of) for family in FAMILIES] + [(family, gguf_of) for family in WITH_GGUF]
TABLES = re.compile(
    r".*act_fn\.(beta|eps)|rope_f.*|.*\.(layer_multipliers|tid2eid|ngram_heads_\w+)"
)  # these are in the spec
ONE = np.ones(1, np.float32)


@pytest.fixture(scope="module", params=VARIANTS, ids=lambda variant: f"{variant[0]}-{variant[1].__name__[:-3]}")
def opened(request, tmp_path_factory):
    family, build = request.param
    return jaxref.open(build(family, tmp_path_factory.mktemp(family)))


def test_write_inverts_read(opened):
    spec, source = opened
    written = {}
    for _, _, placement in Checkpoint.of(spec, source).layout:
        placement.write(as_float64(placement.read(source)), written)
    assert set(written) == {name for name in source.tensors if not TABLES.fullmatch(name)}
    for name, values in written.items():
        np.testing.assert_array_equal(values, source.values(name), name, strict=True)


def test_a_slice_is_part_of_the_whole(opened):
    spec, source = opened
    for _, role, placement in Checkpoint.of(spec, source).layout:
        if role.startswith("expert_") or role in ("embedding", "head", "ngram_table"):
            chosen = sorted({0, 1, placement.shape[0] // 2, placement.shape[0] - 1})
            whole, part = (as_float64(placement.read(source, rows)) for rows in (None, chosen))
            np.testing.assert_array_equal(part, whole[chosen], role)


def test_a_missing_reshaped_or_surplus_tensor_is_named(opened):
    spec, source = opened
    tensors = {name: source.read(name) for name in source.tensors}
    for name in np.random.default_rng(0).choice(list(tensors), 4, replace=False).tolist():
        for changes in ({name: ABSENT}, {name: tensors[name][..., 1:]}, {f"{name}.extra": ONE}):
            with pytest.raises(jaxref.CheckpointError, match=re.escape(repr(next(iter(changes))))):
                Checkpoint.of(spec, jaxref.MemorySource(changed(tensors, changes)))


def test_an_unexpected_bias_or_integer_weight_is_named(tmp_path):
    for name, tensor in (
        ("model.layers.1.mlp.up_proj.bias", np.ones(80, np.float32)),
        ("model.norm.weight", np.ones(64, np.int32)),
    ):
        with pytest.raises(jaxref.JaxrefError, match=name):
            jaxref.open(altered_folder(tmp_path, "llama", tensors={name: tensor}))


def test_towers_draft_heads_and_saved_frequencies_are_passed_over(tmp_path):
    names = ("model.visual.blocks.0.attn.qkv.weight", "mtp.fc.weight", "model.layers.0.self_attn.rotary_emb.inv_freq")
    assert_same_model(altered_folder(tmp_path, "qwen3_5", tensors=dict.fromkeys(names, ONE)), DATA / "qwen3_5")


@pytest.mark.parametrize("key", ["num_nextn_predict_layers", "num_mtp_layers"])
def test_draft_layers_are_passed_over(tmp_path, key):
    drafts = {f"model.layers.{layer}.{name}.weight": ONE for layer in (2, 3) for name in ("eh_proj", "input_layernorm")}
    folder = altered_folder(tmp_path, "deepseek_v3", {"num_nextn_predict_layers": ABSENT} | {key: 2}, drafts)
    np.testing.assert_equal(weights_of(folder), weights_of(DATA / "deepseek_v3"))


def test_a_real_layer_is_not_taken_for_a_draft(tmp_path):
    with pytest.raises(jaxref.CheckpointError, match=r"surplus.*model\.layers\.1\."):
        jaxref.open(altered_folder(tmp_path, "deepseek_v3", {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}))
    with pytest.raises(jaxref.CheckpointError, match=r"surplus.*blk\.1\."):
        jaxref.open(altered_gguf(tmp_path / "model.gguf", keys={"llama.nextn_predict_layers": 1}))


def test_shared_experts_of_no_width_are_none(tmp_path):
    empty = {name: np.zeros((0, 64), np.float32) for name in tensors_of("deepseek_v3") if "shared_experts" in name}
    spec, _ = jaxref.open(altered_folder(tmp_path, "deepseek_v3", {"n_shared_experts": 0}, empty))
    assert empty and spec.blocks[1].feed_forward.shared is None


def test_a_tied_pair_may_be_saved_under_either_name_or_both(tmp_path):
    embedding = tensors_of("llama")["model.embed_tokens.weight"]
    for changes in ({}, {"model.embed_tokens.weight": ABSENT}):
        folder = altered_folder(tmp_path, "llama", tensors={"lm_head.weight": embedding} | changes)
        assert_same_model(folder, DATA / "llama")
    with pytest.raises(jaxref.CheckpointError, match=r"'lm_head\.weight' differs"):
        jaxref.load(altered_folder(tmp_path, "llama", tensors={"lm_head.weight": -embedding}))


@pytest.mark.parametrize("root", ["model.language_model.", "language_model.model.", ""])
def test_the_text_model_is_found_under_any_usual_root(tmp_path, root):
    tensors = {root + name.removeprefix("model."): tensor for name, tensor in tensors_of("gemma3").items()}
    config = {"model_type": "gemma3", "text_config": config_of("gemma3"), "vision_config": {"hidden_size": 1}}
    assert_same_model(write_folder(tmp_path, config, tensors), DATA / "gemma3")


def test_a_shared_experts_gate_is_a_row_or_a_vector(tmp_path):
    original = gguf_of("qwen2_moe", tmp_path)
    _, source = jaxref.open(original)
    rows = {name: source.values(name)[None] for name in source.tensors if "gate_inp_shexp" in name}
    assert rows and all(row.ndim == 2 for row in rows.values())
    assert_same_model(altered_gguf(tmp_path / "rows.gguf", original, tensors=rows), original)


def test_the_first_mixtral_ggufs_have_a_tensor_an_expert(tmp_path):
    original, tensors = gguf_of("mixtral", tmp_path), {}
    _, source = jaxref.open(original)
    for name in (name for name in source.tensors if "_exps" in name):
        tensors |= {name.replace("_exps", f".{expert}"): matrix for expert, matrix in enumerate(source.values(name))}
        tensors[name] = ABSENT
    assert_same_model(altered_gguf(tmp_path / "apart.gguf", original, tensors=tensors), original)
