"""Each format against its definition, in every way that a checkpoint lays its weights out."""

import json
from functools import partial

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxref
from jaxref.checkpoint.quantised.methods import method_of, notes_on
from jaxref.loading.checkpoint import Checkpoint
from tests.checkpoint.test_scaled_tensors import assert_same_weights
from tests.checkpoint.tiny import as_float64, config_of, tensors_of, write_folder
from tests.quantised import writers
from tests.quantised.writers import FORMATS, FP8, GPTQ, INT4, ct, twins

UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize("case", ["phi3", "deepseek_v3"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_weight_has_exactly_its_values_whole_fused_or_in_slices(tmp_path, name, case):
    assert_same_weights(*twins(tmp_path, case, *FORMATS[name], layers=1 + (case == "deepseek_v3"), seed=len(case)))


@pytest.mark.parametrize(
    "name", ["ct int4", "ct int3 by row", "ct fp8", "ct fp8 blocks", "mlx 6", "modelopt nvfp4", "modelopt small blocks"]
)
def test_a_stack_of_experts_in_one_tensor_has_its_values(tmp_path, name):
    assert_same_weights(*twins(tmp_path, "granitemoe", *FORMATS[name]))


@pytest.mark.parametrize(
    "name",
    ["ct int4 ordered", "ct fp8 blocks", "ct nvfp4", "ct mxfp4", "gptq v2", "mlx 5", "bnb int8", "bnb nf4 nested"],
)
@pytest.mark.optimised
def test_the_device_decodes_what_the_host_does(tmp_path, name):
    spec, source = jaxref.open(twins(tmp_path, "qwen3_moe", *FORMATS[name])[0])
    stack = Checkpoint.of(spec, source).layout.blocks[0]["expert_up"].read(source)
    assert stack.packed and not np.any(as_float64(stack.replace(data=0 * stack.data)))
    with jax.enable_x64(True):
        whole, tile = jax.jit(lambda m: (m.values(np.float64), m.member(2).tile(3, 5).values(np.float64)))(stack)
    # XLA may multiply by a divisor's reciprocal.
    np.testing.assert_allclose(whole, as_float64(stack), rtol=3e-16 * ("OVER" in stack.kind), atol=0)
    np.testing.assert_allclose(tile, as_float64(stack)[2, 3:8], rtol=3e-16 * ("OVER" in stack.kind), atol=0)
    if "F64" in stack.kind:
        np.testing.assert_allclose(jax.jit(lambda m: m.values(np.float32))(stack), as_float64(stack), rtol=3e-7)


def mixed_groups():
    config = ct(INT4)
    config["config_groups"] |= {"b": {"targets": ["re:.*self_attn"], "weights": FP8 | {"strategy": "channel"}}}
    return config, {"self_attn": writers.fp8, "mlp": writers.ct_integers}


NVFP4_EXPERTS = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"layers.0.mlp.experts": {"quant_algo": "NVFP4"}}}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 32], "scale_fmt": "ue8m0"}
FP8_BLOCKS = partial(writers.fp8, block=(16, 32), name="weight_scale_inv")
MIXTURES = {
    "compressed-tensors": mixed_groups(),
    "gptq": (
        GPTQ | {"dynamic": {r"+:.*\.o_proj": {"bits": 8}, "-:.*embed": {}}},
        {"o_proj": partial(writers.gptq, bits=8), "layers": writers.gptq},
    ),
    "mlx": (
        {"bits": 4, "group_size": 32, "model.embed_tokens": {"bits": 6, "group_size": 32}, "lm_head": False},
        {"embed": partial(writers.mlx, bits=6), "layers": partial(writers.mlx, bits=4)},
    ),
    "modelopt": (
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": NVFP4_EXPERTS["quantized_layers"]
            | {"model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"}},
        },
        {"experts": partial(writers.nvfp4, modelopt=True), "q_proj": writers.PER_TENSOR},
    ),
    "nvfp4 experts in fp8": (
        BLOCKS | NVFP4_EXPERTS,
        {"experts": partial(writers.nvfp4, modelopt=True), "self_attn": FP8_BLOCKS},
    ),
    "fp4 experts in fp8": (
        BLOCKS | {"expert_dtype": "fp4"},
        {
            "experts": partial(writers.mxfp4, names=("weight", "weight_scale_inv"), dtype=np.int8),
            "self_attn": FP8_BLOCKS,
        },
    ),
}
MIXTURES["fp4 experts that are not announced"] = BLOCKS, MIXTURES["fp4 experts in fp8"][1]
MIXTURES["modelopt with blocks"] = (
    MIXTURES["modelopt"][0] | {"quantized_layers": {
        "mlp.experts": {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128}, "q_proj": {"quant_algo": "MXFP8"},
    }},
    {"experts": FORMATS["modelopt block scales"][1], "q_proj": writers.mxfp8},
)  # fmt: skip


@pytest.mark.parametrize("name", MIXTURES)
def test_modules_may_differ_in_their_schemes(tmp_path, name):
    assert_same_weights(*twins(tmp_path, "qwen3_moe", *MIXTURES[name]))


def test_fp4_experts_are_refused_if_the_config_calls_them_fp8(tmp_path):
    packed, _ = twins(tmp_path, "qwen3_moe", BLOCKS | {"expert_dtype": "fp8"}, MIXTURES["fp4 experts in fp8"][1])
    with pytest.raises(jaxref.JaxrefError, match=r"experts.*I8"):
        jaxref.open(packed)


def test_fbgemms_transposed_experts_stay_packed(tmp_path):
    random, packed, plain = np.random.default_rng(0), tensors_of("llama4"), tensors_of("llama4")
    for name in [name for name in plain if name.endswith("_proj")]:
        count, columns, rows = plain[name].shape
        tensors, values = writers.fp8(random, (count, rows, columns))
        packed[name], plain[name] = tensors["weight"].swapaxes(1, 2), values.swapaxes(1, 2)
        packed[f"{name}_scale"] = tensors["weight_scale"].reshape(
            (count, 1, rows) if "gate" in name else (count, -1, 1)
        )
    config = config_of("llama4", {"quantization_config": FORMATS["fbgemm"][0]})
    assert_same_weights(
        write_folder(tmp_path / "a", config, packed), write_folder(tmp_path / "b", config_of("llama4"), plain)
    )


@pytest.mark.parametrize("name", ["gptq", "modelopt fp8", "modelopt block scales"])
def test_older_writers_keep_their_settings_beside_the_config(tmp_path, name):
    file = "quantize_config.json" if name == "gptq" else "hf_quant_config.json"
    packed, plain = twins(tmp_path, "mistral", None, FORMATS[name][1])
    settings = {key: value for key, value in FORMATS[name][0].items() if key != "quant_method"}
    (packed / file).write_text(json.dumps(settings if name == "gptq" else {"quantization": settings}))
    assert_same_weights(packed, plain)


def test_mlxs_gains_and_convolutions_are_told_by_their_order(tmp_path):
    tensors = {name: tensor.astype(np.float64) for name, tensor in tensors_of("qwen3_next").items()}
    for name, tensor in tensors.items():
        if "conv1d" in name:
            tensors[name] = tensor.swapaxes(1, 2)
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            tensors[name] = tensor + 1
    folders = (
        write_folder(tmp_path / "a", config_of("qwen3_next"), tensors),
        write_folder(tmp_path / "b", config_of("qwen3_next"), tensors_of("qwen3_next")),
    )
    opened = [jaxref.open(folder) for folder in folders]
    for places in zip(*(Checkpoint.of(*each).layout for each in opened), strict=True):
        values = [
            as_float64(at.read(source)) + (at.declared.offset or 0)
            for (_, _, at), (_, source) in zip(places, opened, strict=True)
        ]
        np.testing.assert_array_equal(*values)


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"bits": 4}, "quant_method"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"bits": 5}, "bits"),
        (GPTQ | {"group_size": 0}, "group_size"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"dynamic": {"(": {}}}, "regular expression"),
        (FORMATS["awq"][0] | {"version": "gemv"}, "gemv"),
        (ct(INT4, version="2.0"), "version"),
        (ct(INT4, format="marlin-24"), "marlin-24"),
        (ct(INT4, transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (ct(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (ct(INT4 | {"type": "codebook"}), "codebook"),
        (ct(INT4 | {"twist": 1}), "weights.twist"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "twist": 1}, "twist"),
        (BLOCKS | {"twist": 1}, "twist"),
        ({"quant_method": "mxfp4", "twist": 1}, "twist"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8", "group_size": 16}, "group_size"),
        (BLOCKS | NVFP4_EXPERTS | {"twist": 1}, "twist"),
        ({"bits": 4, "group_size": 32, "mode": "ternary"}, "ternary"),
        (writers.BNB | {"bnb_4bit_quant_type": "af4"}, "af4"),
        ([4], "should be an object"),
    ],
)
def test_an_unknown_scheme_field_or_version_is_refused_by_name(tmp_path, quantization, named):
    with pytest.raises(jaxref.JaxrefError, match=named):
        jaxref.open(write_folder(tmp_path, config_of("llama", {"quantization_config": quantization}), {}))


@pytest.mark.parametrize(
    ("name", "part", "damage", "message"),
    [
        ("gptq", "scales", lambda a: a[1:], "should be"),
        ("gptq", "scales", lambda a: a * np.float16("inf"), "not finite"),
        ("gptq", "qzeros", lambda a: a.T, "should be"),
        ("gptq", "g_idx", lambda a: a[::-1], "desc_act is false"),
        ("gptq ordered", "g_idx", lambda a: a + 1, "groups from 0 to 5"),
        ("gptq ordered", "g_idx", lambda a: None, "is missing"),
        ("ct int4 ordered", "weight_g_idx", lambda a: a - 1, "groups from 0 to 5"),
        ("ct int4 ordered", "weight_zero_point", lambda a: np.full((160, 6), 8, np.int8), "from -8 to 7"),
        ("ct int4 ordered", "weight_zero_point", lambda a: None, "is missing"),
        ("ct int4", "weight_shape", lambda a: a - 1, "says"),
        ("ct mxfp4", "weight_scale", lambda a: a | 255, "not finite"),
        ("bnb nf4", "weight.quant_state.bitsandbytes__nf4", lambda a: a[:-1], "JSON"),
        ("bnb nf4 nested", "weight.nested_absmax", lambda a: a[1:], "should be"),
        ("mlx 4", "biases", lambda a: a[:, :1], "should be"),
        ("mlx 4", "scales", lambda a: None, "is missing"),
    ],
)
def test_a_damaged_part_is_an_error_that_names_it(tmp_path, name, part, damage, message):
    tensor = load_file(twins(tmp_path, "mistral", *FORMATS[name])[0] / "model.safetensors")[f"{UP}.{part}"]
    packed, _ = twins(tmp_path, "mistral", *FORMATS[name], changes={f"{UP}.{part}": damage(tensor)})
    with pytest.raises(jaxref.CheckpointError, match=f"{UP}.{part}.*{message}"):
        jaxref.load(packed)


@pytest.mark.parametrize("part", ["weight_global_scale", "input_global_scale"])
def test_a_global_scale_must_be_positive(tmp_path, part):
    packed, _ = twins(tmp_path, "mistral", *FORMATS["ct nvfp4"], changes={f"{UP}.{part}": np.zeros(1, np.float32)})
    with pytest.raises(jaxref.CheckpointError, match=f"{part}.*positive"):
        jaxref.load(packed)


def test_a_mixed_checkpoint_notes_the_rounding_of_the_modules_that_it_does_not_list():
    listed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "W4A16_NVFP4"}}}
    method = method_of({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128], **listed}})
    assert "activations" in " ".join(notes_on(method))
