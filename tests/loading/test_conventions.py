"""`inspect --layout`."""

import json

import pytest

from jaxref.architectures.registry import FAMILIES
from tests.architectures.variants import family_config
from tests.cases import DATA
from tests.checkpoint.tiny import LLAMA_GGUF
from tests.evaluation.tiny import result, run


def fused_in(part):
    runs = {each["tensor"]: (each["repeats"], each["runs"]) for each in part["fused"]}
    return {name.split(".")[-2]: (times, [tuple(run.values()) for run in own]) for name, (times, own) in runs.items()}


def test_a_config_alone_gives_qwen3_nexts_fused_rows(tmp_path):
    heads = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 5,
    }
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    (tmp_path / "config.json").write_text(json.dumps(family_config("qwen3_next", heads | layers)))
    ends, linear, full = result("inspect", tmp_path, "--layout")["layout"]
    assert fused_in(linear) == {
        "in_proj_qkvz": (2, [("query", 8), ("key", 8), ("value", 15), ("memory_gate", 15)]),
        "in_proj_ba": (2, [("beta", 3), ("step_size", 3)]),
        "conv1d": (1, [("query", 16), ("key", 16), ("value", 30)]),
    }
    assert fused_in(full) == {"q_proj": (4, [("query", 32), ("output_gate", 32)])}
    assert ends["gains_minus_one"] == ["model.norm.weight"]
    assert "model.layers.0.linear_attn.norm.weight" not in linear["gains_minus_one"]


def test_the_formats_of_one_model_pair_other_channels():
    assert "pair i is i and i + 8" in run("inspect", LLAMA_GGUF.parent, "--layout").out
    assert "pair i is 2i and 2i + 1" in run("inspect", LLAMA_GGUF, "--layout").out


@pytest.mark.parametrize("family", FAMILIES)
def test_every_row_of_a_fused_tensor_has_a_symbol(family):
    found = result("inspect", DATA / "families" / family, "--layout")
    shapes = {each["name"]: each["shape"] for each in found["tensors"]}
    for fused in (each for part in found["layout"] for each in part["fused"]):
        counts = {run["symbol"]: run["count"] for run in fused["runs"]}
        assert "unused" not in counts and len(counts) > 1
        assert fused["repeats"] * sum(counts.values()) == shapes[fused["tensor"]][fused["axis"]]
