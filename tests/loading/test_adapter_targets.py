"""An adapter's config says which of its factors apply, and all that it asks for must be there."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxref
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.peft_writing import write_adapter
from tests.loading.test_adapter import adapter_for, lora_skill
from tests.training.cases import LLAMA, MODELS

FOUR = [f"model.layers.{layer}.self_attn.{part}_proj" for layer in (0, 1) for part in "qv"]
BOTH = {"target_modules": ["q_proj", "v_proj"]}
ENDS = ["model.embed_tokens", "lm_head"]


def adapted(base, adapter):
    model = jaxref.load(base, adapter=adapter)
    weights = ((layer, role, model.weights_of(layer)[role]) for layer, role, _ in model.layout)
    return {f"{layer}.{role}": each.low_rank for layer, role, each in weights if getattr(each, "low_rank", None)}


def edit(folder, tensors=lambda stored: stored, **config):
    weights, settings = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    save_file(tensors(load_file(weights)), weights)
    settings.write_text(json.dumps(json.loads(settings.read_text()) | config))


def without(part):
    return lambda stored: {name: values for name, values in stored.items() if part not in name}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"target_modules": ["q_proj", "proj"]}, "0.query 1.query"),
        ({"target_modules": r"^(?!.*\.0\.).*(q|v)_proj"}, "1.query 1.value"),
        (BOTH | {"layers_to_transform": 0}, "0.query 0.value"),
        (BOTH | {"layers_to_transform": [1], "layers_pattern": ["h", "layers"]}, "1.query 1.value"),
        ({"target_modules": [FOUR[0], "v_proj"], "layers_to_transform": [1]}, "0.query 1.value"),
        (BOTH | {"exclude_modules": ["1.self_attn.v_proj"]}, "0.query 0.value 1.query"),
        (BOTH | {"exclude_modules": ".*q_proj"}, "0.value 1.value"),
        (BOTH | {"ensure_weight_tying": True}, "0.query 0.value 1.query 1.value"),
    ],
)
def test_only_the_factors_that_the_config_targets_apply(tmp_path, config, expected):
    adapter_for(LLAMA, tmp_path, FOUR, **config)
    assert sorted(adapted(LLAMA, tmp_path)) == expected.split()
    notes = " ".join(jaxref.open(LLAMA, adapter=tmp_path)[0].notes)
    assert ("not applied" in notes) == (len(expected.split()) < len(FOUR))


@pytest.mark.parametrize(
    ("modules", "config", "message"),
    [
        (FOUR[:2], BOTH, r"no factors for 'model.layers.1.self_attn.q_proj.weight' and 1 more"),
        (FOUR[::2], BOTH, "no factors for .*v_proj"),
        (FOUR, {"target_modules": "all-linear"}, "no factors for .*down_proj"),
        (FOUR, {"target_modules": ["q_proj", "v_proj", "lm_head"]}, "no factors for 'lm_head"),
        (FOUR, BOTH | {"target_parameters": ["k_proj.weight"]}, "no factors for .*k_proj"),
        (FOUR, {"target_modules": ["nothing"]}, "leave out"),
        (FOUR, {"target_modules": {"q_proj": 1}}, "target_modules .* should be a list"),
        (FOUR, {"target_modules": "("}, "target_modules .* has the pattern"),
        (ENDS, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, "its head and its embedding differ"),
    ],
)
def test_tensors_that_are_at_odds_with_the_config_are_refused(tmp_path, modules, config, message):
    adapter_for(LLAMA, tmp_path, modules, **config)
    with pytest.raises(jaxref.CheckpointError, match=message):
        jaxref.open(LLAMA, adapter=tmp_path, overrides={"tie_word_embeddings": True} if modules is ENDS else None)


def test_a_gguf_base_shows_what_an_adapter_lacks_too(tmp_path):
    base = open_checkpoint(MODELS / "llama_q8_0")
    write_adapter(tmp_path / "adapter", base, lora_skill(base).tensors, "base")
    edit(tmp_path / "adapter", without("v_proj"))
    with pytest.raises(jaxref.CheckpointError, match=r"no factors for .*v_proj"):
        adapted(MODELS / "llama_q8_0", tmp_path / "adapter")


def test_the_alpha_of_a_parameter_goes_by_the_parameters_name(tmp_path):
    adapter_for(LLAMA, tmp_path, FOUR[::2], target_modules=["q_proj"])
    plain = np.asarray(adapted(LLAMA, tmp_path)["0.query"].up)
    edit(tmp_path, target_modules=[], target_parameters=["q_proj.weight"], alpha_pattern={"q_proj.weight": 6})
    np.testing.assert_allclose(adapted(LLAMA, tmp_path)["0.query"].up, 2 * plain, rtol=1e-6)


@pytest.fixture
def of_experts(tmp_path):
    base = open_checkpoint(MODELS / "qwen3_moe")
    write_adapter(tmp_path / "adapter", base, lora_skill(base).tensors, "base")
    return MODELS / "qwen3_moe", tmp_path / "adapter"


def test_the_experts_parameters_may_differ_by_layer(of_experts):
    whole, folder = adapted(*of_experts), of_experts[1]
    *others, last = sorted(name for name in whole if name.endswith("expert_down"))
    layer = last.split(".")[0]
    stacks = json.loads((folder / "adapter_config.json").read_text())["target_parameters"]
    kept = [name for name in stacks if not name.endswith(f"{layer}.mlp.experts.gate_up_proj")]
    edit(folder, without(f"{layer}.mlp.experts.base_layer"), target_parameters=kept)
    found = adapted(*of_experts)
    assert others and whole.keys() - found.keys() == {f"{layer}.expert_gate", f"{layer}.expert_up"}
    np.testing.assert_array_equal(found[last].up, whole[last].up)


@pytest.mark.parametrize("part", ["experts.base_layer", "experts.lora", "1.mlp.experts"])
def test_experts_that_lack_their_factors_are_refused(of_experts, part):
    edit(of_experts[1], without(part))
    with pytest.raises(jaxref.CheckpointError, match=r"no factors for .*experts"):
        adapted(*of_experts)
