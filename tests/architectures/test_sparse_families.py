"""The settings and tensors of the families that share, choose or compress their keys."""

import json

import numpy as np
import pytest

import jaxref
from jaxref.architectures.registry import spec_from_config
from jaxref.loading.checkpoint import Checkpoint
from jaxref.running.inventory import inventory
from jaxref.spec import identity
from tests.architectures.variants import family_config, random_tensors
from tests.checkpoint.tiny import ABSENT, write_folder

ROUTES = "layers.0.ffn.gate.tid2eid"


def opened(folder, family, tensors=None):
    config = family_config(family)
    return jaxref.open(write_folder(folder, config, random_tensors(config) | (tensors or {})))


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("gemma4", {"vocab_size_per_layer_input": 255}, "vocab_size_per_layer_input"),
        ("gemma4", {"per_layer_config": {"0": {"skip": ["mlp"]}}}, "per_layer_config.0.skip"),
        ("gemma4", {"per_layer_config": {"4": {"head_dim": 8}}}, "per_layer_config.4"),
        ("gemma4", {"per_layer_config": {"03": {"head_dim": 16}}}, "the keys of layer 3"),
        ("deepseek_v32", {"q_lora_rank": None}, "q_lora_rank"),
        ("deepseek_v32", {"index_head_dim": 6}, "index_head_dim"),
        ("deepseek_v32", {"rope_interleave": False}, "rope_interleave"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full"] * 2}, "indexer_types"),
        ("glm_moe_dsa", {"indexer_types": ABSENT, "index_topk_pattern": "FSX"}, "index_topk_pattern"),
        ("deepseek_v4", {"compress_ratios": [4, 8]}, "compress_ratios"),
        ("deepseek_v4", {"compress_ratios": [4]}, "compress_ratios"),
        ("deepseek_v4", {"o_groups": 3}, "o_groups"),
        ("deepseek_v4", {"n_shared_experts": 2}, "n_shared_experts"),
        ("deepseek_v4", {"hc_sinkhorn_iters": 10**6}, "hc_sinkhorn_iters"),
        ("mimo_v2_flash", {"num_key_value_heads": 4}, "num_key_value_heads"),
    ],
)
def test_a_setting_that_is_not_handled_is_refused_by_name(family, changes, named):
    with pytest.raises(jaxref.JaxrefError, match=named):
        spec_from_config(family_config(family, changes))


@pytest.mark.parametrize(
    "keys",
    [
        {"index_topk_pattern": "FSFS"},
        {"index_topk_pattern": ["full", "shared"] * 2},
        {"index_topk_freq": 2, "index_skip_topk_offset": 1},
    ],
)
def test_the_layers_with_an_indexer_have_several_spellings(keys):
    expected = spec_from_config(family_config("glm_moe_dsa"))
    assert spec_from_config(family_config("glm_moe_dsa", keys | {"indexer_types": ABSENT})) == expected


def test_a_key_of_mimos_that_transformers_does_not_read_gets_a_note_if_it_disagrees():
    assert not spec_from_config(family_config("mimo_v2_flash")).notes
    (note,) = spec_from_config(family_config("mimo_v2_flash", {"layernorm_epsilon": 0.5})).notes
    assert "layernorm_epsilon" in note


@pytest.mark.parametrize(
    ("family", "idle", "surplus"),
    [
        ("gemma4", "model.layers.3.self_attn.v_proj.weight", "model.layers.1.self_attn.v_proj.weight"),
        ("glm_moe_dsa", "model.layers.1.self_attn.indexer.wk.weight", "model.layers.2.self_attn.indexer.wk.bias"),
    ],
)
def test_only_a_layer_that_takes_anothers_values_may_keep_idle_tensors(tmp_path, family, idle, surplus):
    assert idle in opened(tmp_path, family, {idle: np.ones(2)})[1].tensors
    with pytest.raises(jaxref.CheckpointError, match="surplus"):
        opened(tmp_path, family, {surplus: np.ones(2)})


@pytest.mark.parametrize(("entry", "problem"), [(4, "from 0 to 3"), (-1, "from 0 to 3"), (0.5, "type F64")])
def test_hashed_routes_must_name_experts(tmp_path, entry, problem):
    with pytest.raises(jaxref.JaxrefError, match=problem):
        opened(tmp_path, "deepseek_v4", {ROUTES: np.full((256, 2), entry)})


def test_hashed_routes_identify_the_model_whatever_their_type(tmp_path):
    tables = np.zeros((256, 2), np.int64), np.zeros((256, 2), np.int32), np.ones((256, 2), np.int32)
    models = [opened(tmp_path / str(at), "deepseek_v4", {ROUTES: table}) for at, table in enumerate(tables)]
    wide, narrow, other = (identity(spec) for spec, _ in models)
    assert wide == narrow != other
    assert "RouteTable" in json.dumps(inventory(Checkpoint.of(*models[0]), 16))
