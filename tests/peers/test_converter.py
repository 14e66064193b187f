"""What llama.cpp's converter writes means what the checkpoint that it read means."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import jaxref
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.peft_writing import write_adapter
from tests.architectures.as_released import AS_RELEASED, CLASSES
from tests.architectures.variants import DERIVED, WITH_GGUF, YARN, family_config, random_tensors
from tests.cases import assert_close, random_tokens
from tests.checkpoint.tiny import ABSENT, assert_same_model, tensors_of, write_folder
from tests.evaluation.tiny import result
from tests.loading.test_adapter import lora_skill
from tests.matrix.test_pruned_widths import assert_narrows

# The converter adds 1 to gains, and takes an exponential, in float32.
TOLERANCE = 1e-3
# Settings that GGUF cannot state are given the values that llama.cpp assumes.
STATABLE = {
    "mistral": {"sliding_window": None},
    "gemma2": {"query_pre_attn_scalar": 24},
    "gemma3": {"query_pre_attn_scalar": 24},
    "llama4": {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1},
    "deepseek_v2": {"rms_norm_eps": 1e-6, "n_group": 1, "topk_group": 1},
    "deepseek_v3": {"rms_norm_eps": 1e-6},
    "glm_moe_dsa": {"first_k_dense_replace": 3, "rms_norm_eps": 1e-6},
    "deepseek_v4": {"compress_rate_hca": ABSENT, "rope_scaling": YARN},
    "qwen3": {"rope_scaling": YARN | {"attn_factor": 0.85, "truncate": False}},
    "qwen3_moe": {"norm_topk_prob": True},
    "phi": {"intermediate_size": 256},
    "cohere2": {"num_hidden_layers": 4, "sliding_window_pattern": 4},
    "afmoe": {"num_hidden_layers": 4, "global_attn_every_n_layers": 4, "layer_types": ABSENT},
    "glm": {"rms_norm_eps": 1e-5, "rope_theta": 1e4},
    "granite_swa": {"layer_rope_theta": ABSENT},
    "hunyuan_v1_dense": {"max_position_embeddings": 32768},
    "hunyuan_v1_moe": {
        "max_position_embeddings": 32768, "hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": 128, "attention_head_dim": 128},
    "hy_v4": {"rms_norm_eps": 1e-6},
    "laguna": {"moe_router_logit_softcapping": 0.0},
    "minicpm3": {"rms_norm_eps": 1e-6, "scale_emb": 12, "dim_model_base": 256, "rope_theta": 1e4},
    "minimax_m3_vl": {"swiglu_limit": 7.0},
    "stablelm": {"qk_layernorm": False, "rope_theta": 1e4},  # the converter fails on those norms
    "mistral4": {
        "rms_norm_eps": 1e-6,
        "rope_parameters": AS_RELEASED["mistral4"]["rope_parameters"] | {"llama_4_scaling_beta": 0.0}},
    "muse_glimmer": {"post_norm_eps": 1e-8},
    "phimoe": {"router_jitter_noise": 0.01, "rope_scaling": ABSENT},
    "starcoder2": {"sliding_window": None},
    "gemma3n": {"vocab_size_per_layer_input": 256},
    "youtu": {"rms_norm_eps": 1e-6},
}  # fmt: skip
FLAGS = {family: ["", "--fuse-qkv"] for family in WITH_GGUF}
FLAGS |= {family: [""] for family in ("gpt2", "gpt_neox", "phi", "cohere2", "olmo2", "olmo3", "olmoe", "granite")}
FLAGS |= {family: [""] for family in ("smollm3", "ministral3", "gemma", "glm4", "glm4_moe_lite", "qwen4_exp")}
FLAGS |= {family: [""] for family in ("qwen2_vl", "qwen3_vl", "qwen3_vl_moe")}
FLAGS |= {family: [""] for family in ("deepseek_v32", "glm_moe_dsa", "deepseek_v4")}
FLAGS |= {family: ["", "--fuse-qkv"] for family in ("gemma4", "mimo_v2_flash")}
FLAGS |= {family: [""] for family in AS_RELEASED}
# The converter knows these only as halves of multimodal models.
WRAPPED = {"qwen2_vl": "Qwen2VL", "qwen3_vl": "Qwen3VL", "qwen3_vl_moe": "Qwen3VLMoe"}
# It takes transformers' new name for a layer with an indexer for one without, and so writes a 0.
CORRECTED = {"qwen4_exp": {"qwen4exp.attention.compress_ratios": [0, 0, 0, 4]}}
FLAGS["qwen3_5_moe"].append("--fuse-gate-up-exps")
FLAGS["qwen3_next"].append("--fuse-gate-up-exps")
FLAGS |= {family: [""] for family in ("lfm2", "lfm2_moe", "mamba2", "falcon_h1", "granitemoehybrid", "nemotron_h")}
FLAGS["kimi_linear"] = ["", "--fuse-qkv"]
# transformers renames these families' settings before the converter sees them. Released files were made without that.
ALSO_AS_WRITTEN = ("granitemoehybrid", "nemotron_h")
# And here the converter then fails.
ONLY_AS_WRITTEN = ("exaone", "step3p7")
# Without Mamba, or without experts, these are written under another architecture.
OTHER_ARCHITECTURES = {
    "granite4": ("granitemoehybrid", {
        "layer_types": ["attention"] * 2, "position_embedding_type": "rope", "num_local_experts": 0,
        "num_experts_per_tok": 0}),
    "nemotron_dense": ("nemotron_h", {
        "hybrid_override_pattern": "M-*-", "n_routed_experts": ABSENT, "num_experts_per_tok": ABSENT}),
}  # fmt: skip


def with_fp4_experts(config, tensors):
    """As DeepSeek-V4 has them, with two codes a byte and a power of two for each 32. The converter takes no others."""
    random, packed = np.random.default_rng(0), {}
    for name in (name for name in tensors if ".experts." in name):
        rows, columns = tensors[name].shape
        packed[name] = random.integers(-128, 128, (rows, columns // 2), np.int8)
        packed[name.removesuffix("weight") + "scale"] = random.integers(122, 125, (rows, columns // 32), np.uint8)
    method = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    return config | {"quantization_config": method, "expert_dtype": "fp4"}, tensors | packed


def as_released(family, config, tensors):
    if family == "deepseek_v4":
        config, tensors = with_fp4_experts(config, tensors)
    if family == "mistral4":
        return {
            "architectures": ["Mistral3ForConditionalGeneration"],
            "model_type": "mistral3",
            "text_config": config,
            "tie_word_embeddings": False,
        }, tensors
    if family not in WRAPPED:
        named = CLASSES.get(family) or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]
        return config | {"architectures": [named]}, tensors
    text = {key: value for key, value in config.items() if key != "architectures"}
    outer = {"architectures": [f"{WRAPPED[family]}ForConditionalGeneration"], "model_type": family, "text_config": text}
    return outer, {name: each.swapaxes(1, 2) if each.ndim == 3 else each for name, each in tensors.items()}


@pytest.fixture(scope="module")
def converted(llama_cpp_source, tmp_path_factory):
    """A folder with each family's checkpoint, and a GGUF of it for each flag."""
    scratch, commands = tmp_path_factory.mktemp("converted"), []
    for family, flags in FLAGS.items():
        config = family_config(family, STATABLE.get(family))
        tensors = random_tensors(config) if family in DERIVED else tensors_of(family)
        folder = write_folder(scratch / family, *as_released(family, config, tensors))
        # Gemma 3's embedding is cut to the size of its tokenizer.
        words = tokenizers.models.WordLevel({str(token): token for token in range(config["vocab_size"])}, "0")
        tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
        commands += [
            [str(folder), "--outtype", "f32", "--outfile", f"{folder}{flag}.gguf", *flag.split()]
            + ["--as-written"] * (family in ONLY_AS_WRITTEN)
            for flag in flags + ["--as-written"] * (family in ALSO_AS_WRITTEN)
        ]
    for name, (family, changes) in OTHER_ARCHITECTURES.items():
        config = family_config(family, changes)
        folder = write_folder(scratch / name, *as_released(family, config, random_tensors(config)))
        commands.append([str(folder), "--outtype", "f32", "--outfile", f"{folder}--as-written.gguf", "--as-written"])
    script = Path(__file__).with_name("run_converter.py")
    run = subprocess.run(
        [sys.executable, script, llama_cpp_source, json.dumps(commands)], capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stderr[-3000:]
    return scratch


@pytest.mark.parametrize("family", FLAGS)
def test_a_converted_model_has_its_checkpoints_logits(converted, family, quick_compiling):
    tokens = random_tokens(140 if family == "deepseek_v4" else 40)  # its larger groups are of 128
    expected = jaxref.Reference.load(converted / family).step_every(tokens)
    assert expected.std() > 50 * TOLERANCE
    twin = jaxref.Reference.load(converted / f"{family}.gguf", overrides=CORRECTED.get(family))
    assert_close(twin.step_every(tokens), expected, TOLERANCE)


# Beside experts, the converter states no width for Nemotron's dense layers, so its dense model stands in.
@pytest.mark.parametrize("name", [*(each for each in FLAGS if each != "nemotron_h"), "nemotron_dense--as-written"])
def test_a_converted_model_can_be_narrowed(converted, name):
    assert_narrows(open_checkpoint(converted / f"{name}.gguf"))


def test_qwen4_without_the_size_of_its_groups_attends_to_every_key(converted, quick_compiling):
    tokens, dense = random_tokens(40), jaxref.Reference.load(converted / "qwen4_exp.gguf")
    unlimited = jaxref.Reference.load(converted / "qwen4_exp", overrides={"indexer_budget": 40})
    assert any("dense" in note for note in dense.spec.notes)
    assert_close(dense.step_every(tokens), unlimited.step_every(tokens), TOLERANCE)


@pytest.mark.parametrize(("family", "flag"), [(family, flag) for family in FLAGS for flag in FLAGS[family][1:]])
def test_fusing_tensors_changes_no_weight(converted, family, flag):
    assert_same_model(converted / f"{family}{flag}.gguf", converted / f"{family}.gguf")


@pytest.mark.parametrize(
    "name",
    [
        "mamba2",
        "lfm2",
        "kimi_linear",
        *(f"{name}--as-written" for name in OTHER_ARCHITECTURES),
        *(f"{each}{flag}" for each in ALSO_AS_WRITTEN for flag in ("", "--as-written")),
    ],
)
def test_a_converted_recurrent_model_has_its_checkpoints_weights_and_settings(converted, name):
    """The converter reorders the rows of q and k even where there is no rope, and the logits do not show that."""
    found = result("compare", converted / name.removesuffix("--as-written"), converted / f"{name}.gguf", "--weights")
    assert not found["unmatched"] and found["max_error"] < 1e-6
    assert {each["name"] for each in found["settings"]} <= {"spec.trained_context"}


def test_an_adapter_is_refused_where_the_converter_scales_the_weights(converted, tmp_path):
    base = open_checkpoint(converted / "falcon_h1")
    write_adapter(tmp_path / "adapter", base, lora_skill(base).tensors, "falcon_h1")
    assert jaxref.open(converted / "falcon_h1", adapter=tmp_path / "adapter")[1].low_rank
    with pytest.raises(jaxref.UnsupportedError, match="multipliers"):
        jaxref.open(converted / "falcon_h1.gguf", adapter=tmp_path / "adapter")
