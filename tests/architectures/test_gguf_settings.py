"""GGUF as llama.cpp's converter and Ollama's write it."""

import math
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref.architectures.registry import spec_from_gguf
from jaxref.checkpoint.folders import LocalFolder
from jaxref.checkpoint.gguf_file import open_gguf
from jaxref.layers.rope_scaling import LinearScaling
from jaxref.loading.opening import open_checkpoint
from tests.architectures.variants import gguf_of
from tests.checkpoint.tiny import ABSENT, LLAMA_GGUF, altered_gguf, assert_same_model, changed

YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}
VISION = {"v.blk.0.attn_q.weight": np.ones((2, 2)), "mm.0.weight": np.ones((2, 2))}


def under(architecture, keys):
    return {f"{architecture}.{key}": value for key, value in keys.items()}


def spec_with(path, keys):
    """`keys` are given without the architecture's prefix."""
    checkpoint = open_checkpoint(path)
    metadata = changed(checkpoint.origin.settings, under(checkpoint.origin.settings["general.architecture"], keys))
    return spec_from_gguf(metadata, checkpoint.source.tensors, "model.gguf")


def arrays_of(path):
    return {t.name: gguf.quants.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def joined(path, fused, parts):
    """Changes that lay the tensors `parts` end to end, in each block that has them all."""
    arrays, changes = arrays_of(path), {}
    for name in arrays:
        names = [name.replace(f".{parts[0]}.", f".{part}.") for part in parts]
        if f".{parts[0]}." in name and set(names) <= arrays.keys():
            changes |= dict.fromkeys(names, ABSENT)
            changes[name.replace(parts[0], fused)] = np.concatenate([arrays[each] for each in names])
    assert changes
    return changes


def test_yarn_attn_factor_is_noted_and_not_applied():
    spec = spec_with(LLAMA_GGUF, YARN | {"rope.scaling.yarn_attn_factor": 0.85})
    assert spec.blocks[0].mixer.rope.gain == 1 + 0.1 * math.log(4)
    advised = float(spec.notes[-1].split()[-1])
    assert spec_with(LLAMA_GGUF, YARN | {"rope.scaling.attn_factor": advised}).blocks[0].mixer.rope.gain == (
        pytest.approx(0.85, rel=1e-8)
    )


@pytest.mark.parametrize("truncate", [False, True])
def test_yarn_truncate_is_honoured(truncate):
    spec = spec_with(LLAMA_GGUF, YARN | {"rope.scaling.yarn_truncate": truncate})
    assert (spec.blocks[0].mixer.rope.scaling.truncate, spec.notes) == (truncate, ())


@pytest.mark.parametrize("key", ["prism.hadamard.version", "adapter.lora.alpha", "xielu.beta", "qwen2.block_count"])
def test_an_unknown_key_outside_the_architecture_is_refused(tmp_path, key):
    path = altered_gguf(tmp_path / "model.gguf", keys={key: 1})
    with pytest.raises(jaxref.UnsupportedError, match=f"'{key}'"):
        jaxref.open(path)
    assert jaxref.open(path, ignore_keys=[key])[0] == jaxref.open(LLAMA_GGUF)[0]


def test_what_writers_say_of_themselves_changes_nothing(tmp_path):
    keys = ("general.quantized_by", "quantize.imatrix.file", "mradermacher.convert_type", "tokenizer.chat_template")
    own = {"llama.tensor_data_layout": "Meta AI original pth", "llama.pooling_type": 0}
    assert_same_model(altered_gguf(tmp_path / "model.gguf", keys=dict.fromkeys(keys, "x") | own), LLAMA_GGUF)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tensor_data_layout", "jploski"),
        ("rope.dimension_count", 8),
        ("attention.head_dim", 8),
        ("attention.head_count_kv", [2, 1]),
        ("attention.head_count_kv", [2, 0]),
        ("attention.head_count_kv", [2]),
    ],
)
def test_a_value_that_would_mean_another_model_is_refused(tmp_path, key, value):
    with pytest.raises(jaxref.JaxrefError, match=key):
        spec_with(LLAMA_GGUF, {"attention.key_length": 16, key: value})


@pytest.mark.parametrize("family", ["qwen2", "qwen2_moe", "glm4_moe", "gpt_oss", "qwen3_5", "qwen3_next"])
def test_fused_q_k_and_v_are_the_same_weights(tmp_path, family):
    plain = gguf_of(family, tmp_path)
    fused = joined(plain, "attn_qkv", ("attn_q", "attn_k", "attn_v"))
    assert_same_model(altered_gguf(tmp_path / "fused.gguf", plain, tensors=fused), plain)


def test_fused_gated_delta_projections_are_the_same_weights(tmp_path):
    plain = gguf_of("qwen3_5", tmp_path)
    fused = joined(plain, "attn_qkv_gate", ("attn_qkv", "attn_gate"))
    fused |= joined(plain, "ssm_beta_alpha", ("ssm_beta", "ssm_alpha"))
    assert_same_model(altered_gguf(tmp_path / "fused.gguf", plain, tensors=fused), plain)


def test_ollamas_llama_repeats_the_size_of_a_head():
    keys = {"attention.head_dim": 16, "attention.head_count_kv": [2, 2]}
    assert spec_with(LLAMA_GGUF, keys) == jaxref.open(LLAMA_GGUF)[0]


@pytest.mark.parametrize(("context", "scaling"), [(32768, None), (131072, LinearScaling(8.0))])
def test_ollamas_gemma3_gets_what_ollama_supplies(tmp_path, context, scaling):
    lacking = ("rope.freq_base", "rope.freq_base_swa", "rope.scaling.type", "rope.scaling.factor")
    keys = dict.fromkeys((*lacking, "attention.layer_norm_rms_epsilon"), ABSENT) | {"context_length": context}
    keys |= {"mm.tokens_per_image": 256, "vision.block_count": 27}
    bare = altered_gguf(tmp_path / "bare.gguf", gguf_of("gemma3", tmp_path), under("gemma3", keys), VISION)
    spec = jaxref.open(bare)[0]
    sliding, full = spec.blocks[0].mixer.rope, spec.blocks[5].mixer.rope
    assert (full.base, full.scaling, sliding.base, sliding.scaling) == (1e6, scaling, 1e4, None)
    assert spec.head.norm.epsilon == 1e-6 and any("by 8" in note for note in spec.notes) == bool(scaling)
    spec = spec_with(bare, {"rope.global.freq_base": 70.0, "rope.local.freq_base": 30.0, "rope.scaling.factor": 2.0})
    sliding, full = spec.blocks[0].mixer.rope, spec.blocks[5].mixer.rope
    assert (full.base, full.scaling, sliding.base) == (70, LinearScaling(2.0), 30)


def test_ollama_knows_the_released_gemma3_models_by_their_layers(tmp_path):
    original = gguf_of("gemma3", tmp_path)
    keys = {"rope.scaling.type": ABSENT, "rope.scaling.factor": ABSENT, "final_logit_softcapping": 30.0}
    small, large = (spec_with(original, keys | {"block_count": n, "mm.tokens_per_image": 1}) for n in (26, 34))
    assert (small.head.softcap, small.blocks[5].mixer.rope.scaling) == (None, None)
    assert large.blocks[5].mixer.rope.scaling == LinearScaling(8.0)
    other = spec_with(original, keys | {"block_count": 34, "context_length": 131072})
    assert (other.head.softcap, other.blocks[5].mixer.rope.scaling) == (30, None)


def test_ollamas_hybrid_has_no_key_heads_in_its_recurrent_layers(tmp_path):
    plain = gguf_of("qwen3_5_moe", tmp_path)
    keys = {"attention.head_count_kv": [0, 0, 0, 2], "full_attention_interval": ABSENT, "norm_top_k_prob": True}
    keys |= {"ssm.v_head_reordered": True, "mrope_sections": [2, 1, 1], "rope.mrope_interleaved": True}
    steps = {name: array for name, array in arrays_of(plain).items() if name.endswith("ssm_dt.bias")}
    tensors = dict.fromkeys(steps, ABSENT) | {name.removesuffix(".bias"): array for name, array in steps.items()}
    blob = altered_gguf(tmp_path / "blob", plain, under("qwen35moe", keys), tensors | VISION)
    assert_same_model(blob, plain)
    spec = spec_with(
        blob, {"attention.head_count_kv": [0, 2, 0, 0], "ssm.v_head_reordered": False, "norm_top_k_prob": False}
    )
    first, second = spec.blocks[:2]
    assert (first.mixer.head_order, first.feed_forward.normalise, second.mixer.key_heads) == ("grouped", False, 2)


def test_ollamas_llama4_states_its_chunks_and_norms(tmp_path):
    mixer = spec_with(gguf_of("llama4", tmp_path), {"attention.chunk_size": 5, "use_qk_norm": False}).blocks[0].mixer
    assert (mixer.chunk, mixer.qk_norm) == (5, None)


@pytest.mark.parametrize("fused", [False, True])
def test_ollamas_gptoss_is_gpt_oss(tmp_path, fused):
    plain = gguf_of("gpt_oss", tmp_path)
    metadata, arrays = open_checkpoint(plain).origin.settings, arrays_of(plain)
    unsaid = ("gpt-oss.rope.scaling.type", "gpt-oss.expert_feed_forward_length")
    keys = {key.replace("gpt-oss", "gptoss"): value for key, value in metadata.items() if key not in unsaid}
    keys |= {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    theirs = {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"}
    tensors = dict(arrays)
    for usual, spelled in theirs.items():
        tensors = {name.replace(usual, spelled): array for name, array in tensors.items()}
    for name in [name for name in arrays if fused and "ffn_gate_exps" in name]:
        gate, up = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
        tensors[name.replace("gate", "gate_up")] = np.stack([gate, up], 2).reshape(len(up), -1, *up.shape[2:])
    blob = altered_gguf(
        tmp_path / "blob", plain, dict.fromkeys(metadata, ABSENT) | keys, dict.fromkeys(arrays, ABSENT) | tensors
    )
    assert_same_model(blob, plain)
    assert open_checkpoint(blob).origin.settings["tokenizer.ggml.pre"] == "gpt-4o"


def test_ollamas_first_mxfp4_has_neighbours_in_a_byte(tmp_path):
    codes = np.random.default_rng(0).integers(0, 16, (3, 2, 32), np.uint8)
    blocks = np.concatenate([np.full((3, 2, 1), 128, np.uint8), codes[..., ::2] | codes[..., 1::2] << 4], axis=-1)
    tensors = dict.fromkeys(arrays_of(LLAMA_GGUF), ABSENT) | {"experts": (blocks.reshape(3, -1), "MXFP4")}
    path = altered_gguf(tmp_path / "blob", keys={"general.architecture": "gptoss"}, tensors=tensors)
    entry = b"experts" + struct.pack("<IQQ", 2, 64, 3)
    path.write_bytes(path.read_bytes().replace(entry + struct.pack("<I", 39), entry + struct.pack("<I", 4)))
    expected = 2 * codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64).reshape(3, 64)
    _, source = open_gguf(LocalFolder(tmp_path), "blob")
    np.testing.assert_array_equal(source.values("experts"), expected)
    np.testing.assert_array_equal(source.values("experts", 1, 2), expected[1:2])
