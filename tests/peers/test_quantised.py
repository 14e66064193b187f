"""Quantised checkpoints that compressed-tensors and mlx-lm write, against those libraries' own runs of them."""

import json
import os
import shutil
from pathlib import Path

import compressed_tensors as ct
import jax
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

import jaxref
from jaxref.architectures.registry import spec_from_config
from jaxref.checkpoint.quantised.compressed_tensors import Numbers
from jaxref.checkpoint.quantised.fields import Fields
from jaxref.hooks.scaled_roundings import scaled
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.skill import Fingerprint, Skill
from tests.checkpoint.test_scaled_tensors import mxfp4_twins
from tests.checkpoint.tiny import DATA, write_folder
from tests.peers import smollm2, transformers_runs
from tests.peers.test_check import tokens_of
from tests.quantised import writers
from tests.quantised.writers import FP8, MXFP4, NVFP4, ct as ct_config, fp8, twins
from tests.tiny import random_tensors
from tests.training.cases import written

pytestmark = pytest.mark.filterwarnings("ignore")
SLIPPED = "model.layers.11.mlp.down_proj"
TOKENS = 64


def verdict(folder, tokens, logits, precision):
    report = jaxref.check(jaxref.load(folder), tokens, logits, precision=precision, cause=False)
    print(report)
    return report.verdict


def test_compressed_tensors_passes_until_its_zero_points_slip(tmp_path):
    model, tokens = transformers_runs.load(smollm2.folder(), "bf16"), tokens_of(smollm2.folder(), TOKENS)
    weights = QuantizationArgs(num_bits=4, symmetric=False, strategy="group", group_size=64)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            blocks = module.weight.data.unflatten(-1, (-1, 64))
            scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), weights)
            module.weight_scale.data, module.weight_zero_point.data = scale, zero
    compressor = ct.ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(clean := tmp_path / "clean")
    compressor.update_config(clean)

    def logits_of(folder):
        return transformers_runs.dump(transformers_runs.load(folder, "bf16"), tokens)[0]

    assert "INT4" in jaxref.open(clean)[1].info(f"{SLIPPED}.weight").kind
    assert verdict(clean, tokens, logits_of(clean), "bf16") == "rounding"
    slipped = shutil.copytree(clean, tmp_path / "slipped")
    tensors = load_file(clean / "model.safetensors")
    tensors[f"{SLIPPED}.weight_zero_point"] -= 0x11111111  # GPTQ's habit, where it does not belong
    save_file(tensors, slipped / "model.safetensors", {"format": "pt"})
    assert verdict(clean, tokens, logits_of(slipped), "bf16") == "fault"


def mlx_logits(model, tokens):
    return np.array(model(mx.array(np.asarray(tokens))[None])[0].astype(mx.float32))


def test_mlx_passes_until_its_zero_points_slip(tmp_path):
    original = tmp_path / "original"
    original.mkdir()
    for file in smollm2.FILES:
        (original / file).symlink_to(smollm2.folder() / file)
    mlx_lm.convert(str(original), str(folder := tmp_path / "mlx"), quantize=True, q_bits=4)
    model, tokens = mlx_lm.load(str(folder))[0], tokens_of(smollm2.folder(), TOKENS)
    model.set_dtype(mx.float32)  # its CPU kernels are slow in bfloat16
    assert verdict(folder, tokens, mlx_logits(model, tokens), "f32") == "rounding"
    down = model.model.layers[11].mlp.down_proj
    down.biases = down.biases + down.scales
    assert verdict(folder, tokens, mlx_logits(model, tokens), "f32") == "fault"


def original_for_mlx(folder, case):
    """A conformance case in float32, without the settings that mlx-lm computes in a way of its own."""
    original = mxfp4_twins(folder)[0] if case == "gpt_oss" else DATA / case
    config, stored = json.loads((original / "config.json").read_text()), load_file(original / "model.safetensors")
    tensors = {name: (each.float() if each.is_floating_point() else each).numpy() for name, each in stored.items()}
    config |= {
        "gemma3": {"hidden_size": 64},  # it rounds the root of this to bfloat16
        "gpt_oss": {"rope_scaling": {"rope_type": "default"}},  # it always truncates YaRN's ramp
        "phi3": {"rope_scaling": None},  # it always takes the long factors
        "llama4": {"hidden_size": 64},
        "minimax_m2": {"shared_intermediate_size": 0},
    }.get(case, {})
    if case in ("gemma3", "llama4"):
        tensors = {name: np.float32(each) for name, each in random_tensors(spec_from_config(config)).items()}
    if case == "qwen3_5":
        config = {"model_type": "qwen3_5", "text_config": config, "tie_word_embeddings": config["tie_word_embeddings"]}
    if case == "llama4":
        config = {"model_type": "llama4", "text_config": config}
        tensors = {f"language_model.{name}": each for name, each in tensors.items()}
    return write_folder(folder / "original", config, tensors)


AFFINE = ("deepseek_v3", "gemma3", "granitemoe", "llama4", "minimax_m2", "phi3", "qwen3_5", "qwen3_next")


@pytest.mark.parametrize(
    ("case", "mode"),
    [*((case, "affine") for case in AFFINE), ("gpt_oss", "mxfp4"), ("qwen3_moe", "nvfp4"), ("mistral", "mxfp8")],
)
def test_mlxs_conventions_for_a_family_give_its_logits_and_are_undone_in_an_export(tmp_path, case, mode):
    model, config = mlx_lm.utils.load_model(original_for_mlx(tmp_path, case))
    model, config = mlx_lm.utils.quantize_model(model, config, 16 if mode == "nvfp4" else 32, None, mode)
    mlx_lm.utils.save_model(folder := tmp_path / "mlx", model)
    mlx_lm.utils.save_config(config, folder / "config.json")
    tokens, reference = np.random.default_rng(0).integers(0, 200, 12), jaxref.Reference.load(folder)
    assert any("_G" in info.kind for info in jaxref.open(folder)[1].tensors.values())
    error = np.abs(reference.step_every(tokens) - mlx_logits(model, tokens)).max()
    print(f"{case}: {error:.1e}")
    assert error < 1e-3  # MLX runs in float32, and a wrong convention moves logits by about 1

    base = open_checkpoint(folder)
    written(base, Skill(Fingerprint.of(base), {}), out := tmp_path / "out", export_type="float32", width_multiple=1)
    # A config that transformers misreads would give a model of full size.
    assert transformers.AutoConfig.from_pretrained(out).get_text_config().hidden_size == base.spec.width
    theirs, problems = transformers.AutoModelForCausalLM.from_pretrained(
        out, experts_implementation="eager", output_loading_info=True
    )
    assert not any(problems.values()), problems
    logits = theirs.eval()(torch.tensor(tokens[None])).logits[0].detach().numpy()
    ours = reference.with_context(len(tokens)).step_every(tokens)
    assert np.abs(ours - logits).max() < 1e-3
    if case != "gpt_oss":  # of transformers' layouts for it, mlx-lm reads only MXFP4
        assert np.abs(ours - mlx_logits(mlx_lm.utils.load_model(out)[0], tokens)).max() < 1e-3


ROUNDINGS = {
    "int8": {"strategy": "token", "dynamic": True},
    "int8 static": {"strategy": "tensor"},
    "fp8": FP8 | {"strategy": "token", "dynamic": True},
    "fp8 static": FP8,
    "fp8 groups": FP8 | {"strategy": "group", "group_size": 32, "dynamic": True},
    "nvfp4": NVFP4 | {"dynamic": "local", "scale_dtype": "torch.float8_e4m3fn"},
    "mxfp4": MXFP4 | {"dynamic": True},
    "mxfp8": MXFP4 | {"dynamic": True, "num_bits": 8},
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_rounding_is_that_of_compressed_tensors_bit_for_bit(name):
    random, module = np.random.default_rng(0), torch.nn.Module()
    rows = np.float32(random.normal(size=(1, 500, 128)) * np.exp(random.normal(size=(1, 500, 1)) * 3))
    rows[0, 0] = 0
    stored = np.float32([37.3 if name == "nvfp4" else 0.0213])
    setattr(module, "input_global_scale" if name == "nvfp4" else "input_scale", torch.tensor(stored))
    module.quantization_status = ct.quantization.QuantizationStatus.FROZEN
    theirs = forward_quantize(module, torch.tensor(rows), "input", QuantizationArgs(**ROUNDINGS[name]))
    scheme = Numbers.of(Fields(ROUNDINGS[name], name)).asked
    with jax.enable_x64(True):
        ours = jax.jit(lambda rows, stored: scaled(scheme, stored, rows, lambda word: None).values)
        np.testing.assert_array_equal(np.float32(ours(np.float64(rows), stored)), theirs.numpy())


def first_difference(reference, tokens, logits):
    reference.reset()
    return np.append(np.abs(reference.step_every(tokens) - logits).max(axis=-1) > 1e-4, True).argmax()


def past(position, reference, tokens, logits, tried=frozenset()):
    """The reference with such near calls of this position flipped that its logits agree, or None if none will do."""
    if first_difference(reference, tokens, logits) > position:
        return reference
    for call in [call for call in reference.near_calls() if call.position == position and call.margin < 1e-4]:
        if call not in tried:
            flipped, tried = reference.with_activations("checkpoint"), tried | {call}
            flipped.flip(call)
            if found := past(position, flipped, tokens, logits, tried):
                return found
    return None


GENERATED = {
    "fp8": (ct_config(FP8 | {"strategy": "channel"}, ROUNDINGS["fp8"], format="float-quantized"), fp8),
    "nvfp4": (
        ct_config(NVFP4 | {"scale_dtype": "torch.float8_e4m3fn"}, ROUNDINGS["nvfp4"], format="nvfp4-pack-quantized"),
        writers.nvfp4,
    ),
}
CASES = ["ct_fp8_channel", "ct_fp8_tensor", "ct_w8a8_int8", "ct_nvfp4", "ct_mxfp4"]


@pytest.mark.parametrize("case", [*GENERATED, *(CASES if os.environ.get("JAXREF_QUANTISED") else [])])
def test_the_checkpoints_roundings_give_the_logits_of_compressed_tensors(tmp_path, case):
    if case in GENERATED:
        config, writer = GENERATED[case]
        config = config | {"ignore": ["lm_head"], "quantization_status": "compressed"}
        folder = twins(tmp_path, "mistral", config, writer, only="layers")[0]
    else:
        folder = Path(os.environ["JAXREF_QUANTISED"], case)
    tokens, engine = np.random.default_rng(0).integers(0, 64, 40), transformers_runs.load(folder, "f32")
    engine.hf_quantizer.compressor.decompress_model(engine)
    source = jaxref.open(folder)[1]  # the library unpacks some formats to 16 bits, which is a rounding of its own
    for name, module in engine.named_modules():
        if hasattr(module, "weight_scale"):
            del module.weight  # or the new values would be copied into the old type
            module.weight = torch.nn.Parameter(torch.tensor(source.values(f"{name}.weight"), dtype=torch.float32))
    logits = transformers_runs.dump(engine, tokens)[0][0].numpy()
    exact = jaxref.Reference.load(folder)
    reference = exact.with_activations("checkpoint").with_kv_storage("checkpoint")
    flips = 0
    while (position := first_difference(reference, tokens, logits)) < len(tokens):
        reference, flips = past(position, reference, tokens, logits), flips + 1
        assert reference, f"no near calls explain position {position}"
    reference.reset()
    errors = [np.abs(each.step_every(tokens) - logits).max() for each in (reference, exact)]
    print(f"{case}: {errors[0]:.1e} after flips at {flips} positions, and {errors[1]:.1e} without the roundings")
    assert errors[0] < 1e-4 and errors[1] > 1e-2
