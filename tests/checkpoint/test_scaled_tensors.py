"""Quantised safetensors, against their formulas."""

import json

import ml_dtypes
import numpy as np
import pytest

import jaxref
from jaxref.checkpoint.locate import locate
from jaxref.checkpoint.safetensors_file import open_safetensors
from jaxref.loading.checkpoint import Checkpoint
from tests.checkpoint.tiny import (
    ABSENT,
    altered_folder,
    as_float64,
    config_of,
    is_packed,
    tensors_of,
    weights_of,
    write_folder,
)

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
QUERY = "model.layers.0.self_attn.q_proj.weight"


def e4m3(codes):
    exponent, mantissa = (codes >> 3 & 15).astype(int), (codes & 7) / 8
    return np.where(codes & 128, -1, 1) * np.where(exponent, (1 + mantissa) * 2.0 ** (exponent - 7), mantissa / 64)


def random_fp8(random, shape, block, scale_type):
    """Codes, scales, and the values that they mean."""
    codes = (random.integers(0, 127, shape) | random.integers(0, 2, shape) << 7).astype(np.uint8)  # 127 is NaN
    rows, columns = (np.arange(size) // step for size, step in zip(shape[-2:], block, strict=True))
    scales = random.uniform(1e-4, 2e-3, (*shape[:-2], rows[-1] + 1, columns[-1] + 1)).astype(scale_type)
    values = e4m3(codes) * scales.astype(np.float64)[..., rows[:, None], columns]
    return codes.view(ml_dtypes.float8_e4m3fn), scales, values


def fp8_twins(folder, case, block, scale_type=np.float32):
    random, packed, plain = np.random.default_rng(0), tensors_of(case), tensors_of(case)
    for name, tensor in tensors_of(case).items():
        if tensor.ndim >= 2 and "conv1d" not in name and "bias" not in name:
            packed[name], packed[f"{name}_scale_inv"], plain[name] = random_fp8(random, tensor.shape, block, scale_type)
    quantised = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}}
    return (
        write_folder(folder / "packed", config_of(case, quantised), packed),
        write_folder(folder / "plain", config_of(case), plain),
    )


def mxfp4_twins(folder):
    random, hidden, tensors = np.random.default_rng(0), 64, tensors_of("gpt_oss")
    config = config_of("gpt_oss", {"intermediate_size": hidden})
    experts, width = config["num_local_experts"], config["hidden_size"]
    packed, plain = {}, {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        rows, columns = (2 * hidden, width) if "gate_up" in name else (width, hidden)
        codes = random.integers(0, 16, (experts, rows, columns // 32, 32), np.uint8)
        scales = random.integers(118, 125, codes.shape[:-1], np.uint8)
        values = np.where(codes & 8, -1, 1) * E2M1[codes & 7] * 2.0 ** (scales[..., None].astype(int) - 127)
        packed |= {f"{name}_blocks": codes[..., 0::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
        plain[name] = values.reshape(experts, rows, columns).swapaxes(1, 2)
        tensors[f"{name}_bias"] = random.normal(size=(experts, rows))
        del tensors[name]
    return (
        write_folder(folder / "packed", config | {"quantization_config": {"quant_method": "mxfp4"}}, tensors | packed),
        write_folder(folder / "plain", config, tensors | plain),
    )


def assert_same_weights(packed, plain):
    """Whole, and in the slices that streaming reads."""
    sources = [jaxref.open(folder) for folder in (packed, plain)]
    layouts, stayed_packed = [Checkpoint.of(*opened).layout for opened in sources], 0
    for (_, role, placement), (_, _, twin) in zip(*layouts, strict=True):
        weight, expected = placement.read(sources[0][1]), as_float64(twin.read(sources[1][1]))
        np.testing.assert_array_equal(as_float64(weight), expected, role)
        assert (weight.data if placement.is_matrix else weight).nbytes == placement.held_bytes(sources[0][1])
        stayed_packed += is_packed(weight)
        if role.startswith("expert_") or role in ("embedding", "head"):
            chosen = [0, 2, 3] if role.startswith("expert_") else [0, 6, 7, 8, 130, len(expected) - 1]
            np.testing.assert_array_equal(as_float64(placement.read(sources[0][1], chosen)), expected[chosen], role)
    assert stayed_packed


@pytest.mark.parametrize(("block", "scale_type"), [([8, 8], "float32"), ([7, 20], "bfloat16"), ([128, 128], "float32")])
@pytest.mark.parametrize("case", ["deepseek_v3", "granitemoe", "llama4", "qwen3_next"])
def test_fp8_is_its_code_times_its_blocks_scale(tmp_path, case, block, scale_type):
    assert_same_weights(*fp8_twins(tmp_path, case, block, scale_type))


def test_mxfp4_is_its_code_times_a_power_of_two(tmp_path):
    assert_same_weights(*mxfp4_twins(tmp_path))


@pytest.mark.parametrize(
    ("scales", "message"), [(ABSENT, "is missing"), (np.ones((1, 1), np.float32), "should be"), (None, "F8_E4M3")]
)
def test_fp8_without_fitting_scales_is_refused(tmp_path, scales, message):
    tensors = {QUERY: tensors_of("llama")[QUERY].astype(ml_dtypes.float8_e4m3fn)}
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 8]}}
    if scales is None:
        config = {}
    else:
        tensors[f"{QUERY}_scale_inv"] = scales
    with pytest.raises(jaxref.JaxrefError, match=f"{QUERY}.*{message}"):
        jaxref.open(altered_folder(tmp_path, "llama", config, tensors))


@pytest.mark.parametrize("file", ["pytorch_model.bin", "consolidated.00.pth"])
def test_pickles_are_refused_by_name(tmp_path, file):
    (altered_folder(tmp_path, "llama") / "model.safetensors").rename(tmp_path / file)
    for name in (tmp_path, tmp_path / file):
        with pytest.raises(jaxref.UnsupportedError, match="pickled"):
            jaxref.open(name)


def test_block_scales_may_be_powers_of_two_under_deepseek_v4s_name(tmp_path):
    packed, plain = fp8_twins(tmp_path, "llama", [16, 32], ml_dtypes.float8_e8m0fnu)
    source = open_safetensors(locate(packed).folder, None)
    renamed = {name.replace("weight_scale_inv", "scale"): source.read(name) for name in source.tensors}
    write_folder(tmp_path / "renamed", json.loads((packed / "config.json").read_text()), renamed)
    np.testing.assert_equal(weights_of(tmp_path / "renamed"), weights_of(plain))
