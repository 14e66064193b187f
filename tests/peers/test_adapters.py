"""PEFT loads a bake's adapter, and jaxref loads PEFT's."""

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

import jaxref
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.peft_writing import write_adapter
from jaxref_training import bake
from tests.loading.test_adapter import adapter_for, lora_skill
from tests.loading.test_adapter_targets import FOUR
from tests.matrix.checkpoints import write_checkpoint
from tests.peers.test_bake import TOKENS
from tests.training.cases import LLAMA, LORA, MODELS, write_tokens


def assert_same_logits(theirs, ours):
    """transformers computes its norms and rope in float32."""
    logits = theirs.eval()(torch.tensor(TOKENS[None])).logits[0].detach().numpy()
    np.testing.assert_allclose(ours.step_every(TOKENS), logits, rtol=0, atol=2e-5 * np.abs(logits).max())


def in_float64(base):
    """Not by `.double()`, which would keep Gemma's embedding scale as bfloat16 rounded it."""
    return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float64, experts_implementation="eager")


def with_peft(base, adapter):
    return peft.PeftModel.from_pretrained(in_float64(base), adapter)


def test_peft_with_a_bakes_adapter_gives_our_logits(tmp_path):
    assert bake(LLAMA, write_tokens(tmp_path / "tokens.npy"), tmp_path / "out", **LORA)["improved"]
    for added in ("skill", "adapter"):
        ours = jaxref.Reference.load(LLAMA, **{added: tmp_path / "out" / added})
        assert_same_logits(with_peft(LLAMA, tmp_path / "out" / "adapter"), ours)


@pytest.mark.parametrize("family", sorted(path.parent.name for path in MODELS.glob("*/model.safetensors")))
def test_peft_loads_the_adapter_of_every_family(family, tmp_path):
    base = open_checkpoint(MODELS / family)
    write_adapter(adapter := tmp_path / "adapter", base, lora_skill(base).tensors, family)
    assert_same_logits(with_peft(MODELS / family, adapter), jaxref.Reference.load(MODELS / family, adapter=adapter))


@pytest.mark.parametrize("pattern", ["*.expert_gate", ["0.expert_down", "*.key"]])
def test_peft_loads_factors_for_only_some_projections(pattern, tmp_path):
    model = jaxref.load(MODELS / "qwen3_moe")
    factors = jaxref.lora.init(model, jax.random.key(0), pattern, rank=2, dtype=np.float32)
    jaxref.lora.save(jaxref.lora.apply(model, {name: each + 0.1 for name, each in factors.items()}), tmp_path)
    ours = jaxref.Reference.load(MODELS / "qwen3_moe", adapter=tmp_path)
    assert_same_logits(with_peft(MODELS / "qwen3_moe", tmp_path), ours)


@pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::RuntimeWarning"
)  # PEFT remarks on tied and saved embeddings
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gemma2", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"target_modules": ["lm_head", "down_proj"]}),
        ("qwen3_moe", {"target_modules": ["v_proj"], "target_parameters": ["experts.down_proj", "mlp.gate.weight"]}),
        ("qwen3_moe", {"target_parameters": ["0.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"]}),
        ("qwen3_moe", {"target_parameters": ["mlp.gate.weight"], "alpha_pattern": {"gate.weight": 3}}),
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("deepseek_v3", {"target_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("gemma2", {"target_modules": ["q_proj"], "ensure_weight_tying": True}),
        ("gemma2", {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
        ("gemma2", {"target_modules": ["lm_head"], "ensure_weight_tying": True}),
    ],
)
def test_an_adapter_that_peft_wrote_gives_its_logits(family, targets, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=0.5, init_lora_weights=False, **targets)
    theirs = peft.get_peft_model(in_float64(MODELS / family), config)
    theirs.save_pretrained(tmp_path)
    assert_same_logits(theirs, jaxref.Reference.load(MODELS / family, adapter=tmp_path))


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT remarks on GPT-2's transposed matrices
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_adapters_of_fused_and_transposed_matrices_go_both_ways(family, tmp_path, quick_compiling):
    folder = write_checkpoint(family, tmp_path / family)
    write_adapter(tmp_path / "ours", base := open_checkpoint(folder), lora_skill(base).tensors, family)
    ours = jaxref.Reference.load(folder, adapter=tmp_path / "ours")
    assert_same_logits(with_peft(folder, tmp_path / "ours"), ours)
    config = peft.LoraConfig(r=2, lora_alpha=0.5, init_lora_weights=False, target_modules="all-linear")
    theirs = peft.get_peft_model(in_float64(folder), config)
    theirs.save_pretrained(tmp_path / "theirs")
    assert_same_logits(theirs, jaxref.Reference.load(folder, adapter=tmp_path / "theirs"))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "edit",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": r"^(?!.*\.0\.).*(q|v)_proj"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [1], "layers_pattern": ["h", "layers"]},
        {"target_modules": ["model.layers.0.self_attn.q_proj", "v_proj"], "layers_to_transform": [1]},
        {"exclude_modules": ["1.self_attn.v_proj"]},
        {"exclude_modules": ".*q_proj"},
    ],
)
def test_a_config_that_leaves_factors_out_gives_pefts_logits(edit, tmp_path):
    adapter_for(LLAMA, tmp_path, FOUR, **{"target_modules": ["q_proj", "v_proj"]} | edit)
    assert_same_logits(with_peft(LLAMA, tmp_path), jaxref.Reference.load(LLAMA, adapter=tmp_path))
