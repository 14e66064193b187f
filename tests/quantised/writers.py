"""Random weights in each format, written by plain NumPy from the formats' definitions, with the values they mean.

A writer takes a generator and a shape. It gives the module's tensors by their last names, and the float64 values.
"""

import json
from functools import partial

import ml_dtypes
import numpy as np

import jaxref
from jaxref.architectures.registry import spec_from_config
from jaxref.loading.layout import lay_out
from tests.checkpoint.test_scaled_tensors import E2M1, e4m3
from tests.checkpoint.tiny import config_of, write_folder

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def words(codes, bits, dtype=np.int32):
    """Packs the last axis, a bit at a time."""
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1).astype(np.uint8)
    stream = np.pad(stream, [(0, 0)] * (codes.ndim - 1) + [(0, -stream.shape[-1] % (8 * np.dtype(dtype).itemsize))])
    return np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(dtype)


def groups_of(random, shape, group, shuffled=False):
    index = np.arange(shape[-1]) // (group or shape[-1])
    return (*shape[:-1], index[-1] + 1), (random.permutation(index) if shuffled else index).astype(np.int32)


def scales_of(random, grid, largest_code, dtype):
    scales = np.asarray(random.uniform(0.1, 0.3, grid) / largest_code).astype(dtype)
    return scales, scales.astype(np.float64)


def fp8_codes(random, shape):
    codes = (random.integers(0, 127, shape) | random.integers(0, 2, shape) << 7).astype(np.uint8)
    return codes.view(E4M3), e4m3(codes)


def fp4_codes(random, shape, dtype=np.uint8):
    codes = random.integers(0, 16, shape)
    return words(codes, 4, dtype), np.where(codes & 8, -1, 1) * E2M1[codes & 7]


def ct_integers(random, shape, bits=4, group=16, symmetric=True, shuffled=False):
    (grid, index), codes = groups_of(random, shape, group, shuffled), random.integers(0, 1 << bits, shape)
    scales, wide = scales_of(random, grid, 1 << bits, BF16)
    zeros = np.full(grid, 1 << bits - 1) if symmetric else random.integers(0, 1 << bits, grid)
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": np.array(shape)}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.swapaxes(-1, -2), bits).swapaxes(-1, -2)}
    return tensors | ({"weight_g_idx": index} if shuffled else {}), (codes - zeros[..., index]) * wide[..., index]


def ct_int8(random, shape):
    codes, zeros = random.integers(-128, 128, shape), random.integers(-128, 128, (*shape[:-1], 1))
    scales, wide = scales_of(random, zeros.shape, 256, np.float16)
    tensors = {"weight": codes.astype(np.int8), "weight_scale": scales, "weight_zero_point": zeros.astype(np.int8)}
    return tensors, (codes - zeros) * wide


def fp8(random, shape, block=(1, None), name="weight_scale", static=False):
    rows, columns = (np.arange(size) // (step or size) for size, step in zip(shape[-2:], block, strict=True))
    codes, values = fp8_codes(random, shape)
    scales, wide = scales_of(random, (*shape[:-2], rows[-1] + 1, columns[-1] + 1), 200, np.float32)
    tensors = {"weight": codes, name: scales.reshape(shape[:-2]) if block == (None, None) else scales}
    tensors |= {"input_scale": scales_of(random, shape[:-2], 20, np.float32)[0]} if static else {}
    return tensors, values * wide[..., rows[:, None], columns]


def modelopt_blocks(random, shape, size=128):
    tensors, values = fp8(random, shape, (size, size))
    return tensors | {"weight_scale": tensors["weight_scale"][..., None, :, None]}, values


def mxfp8(random, shape):
    (codes, values), (grid, index) = fp8_codes(random, shape), groups_of(random, shape, 32)
    scales = random.integers(114, 118, grid)
    return {"weight": codes, "weight_scale": scales.astype(np.uint8)}, values * 2.0 ** (scales - 127)[..., index]


def nvfp4(random, shape, modelopt=False):
    (codes, values), (grid, index) = fp4_codes(random, shape), groups_of(random, shape, 16)
    scales = random.integers(96, 112, grid).astype(np.uint8)
    values = values * e4m3(scales)[..., index]
    overall, reads = (np.float32(random.uniform(1000, 2000, 1)) for _ in range(2))
    if modelopt:
        tensors = {"weight": codes, "weight_scale_2": 1 / overall, "input_scale": 1 / reads}
        return tensors | {"weight_scale": scales.view(E4M3)}, values * (1 / overall).astype(np.float64)
    tensors = {"weight_packed": codes, "weight_global_scale": overall, "input_global_scale": reads}
    return tensors | {"weight_scale": scales.view(E4M3)}, values / overall.astype(np.float64)


def mxfp4(random, shape, names=("weight_packed", "weight_scale"), dtype=np.uint8):
    (codes, values), (grid, index) = fp4_codes(random, shape, dtype), groups_of(random, shape, 32)
    scales = random.integers(119, 123, grid)
    return dict(zip(names, (codes, scales.astype(np.uint8)), strict=True)), values * 2.0 ** (scales - 127)[..., index]


def gptq(random, shape, bits=4, group=16, shuffled=False, version=1):
    (grid, index), codes = groups_of(random, shape, group, shuffled), random.integers(0, 1 << bits, shape)
    zeros, (scales, wide) = random.integers(bits == 3, 1 << bits, grid), scales_of(random, grid, 1 << bits, np.float16)
    packed = words(zeros.T - (version == 1 and bits == 3), bits, np.uint32)
    packed = packed - words(np.ones(32 // bits, int), bits, np.uint32) if version == 1 and bits != 3 else packed
    tensors = {"qweight": words(codes, bits).T, "qzeros": packed.view(np.int32), "scales": scales.T, "g_idx": index}
    return tensors, (codes - zeros[:, index]) * wide[:, index]


def awq(random, shape):
    (grid, index), codes = groups_of(random, shape, 16), random.integers(0, 16, shape)
    zeros, (scales, wide) = random.integers(0, 16, grid), scales_of(random, grid, 16, np.float16)
    order = np.arange(shape[0]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    tensors = {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4), "scales": scales.T}
    return tensors, (codes - zeros[:, index]) * wide[:, index]


def mlx(random, shape, bits):
    (grid, index), codes = groups_of(random, shape, 32), random.integers(0, 1 << bits, shape)
    (scales, wide), (biases, added) = scales_of(random, grid, -(1 << bits), BF16), scales_of(random, grid, 2, BF16)
    tensors = {"weight": words(codes, bits, np.uint32), "scales": scales, "biases": biases}
    return tensors, codes * wide[..., index] + added[..., index]


def bnb_int8(random, shape):
    codes, (scales, wide) = random.integers(-127, 128, shape), scales_of(random, shape[0], 1, np.float32)
    return {"weight": codes.astype(np.int8), "SCB": scales}, codes * wide[:, None] / 127


def bnb_four_bits(random, shape, nested):
    codes, levels = random.integers(0, 16, np.prod(shape)), np.float32(random.uniform(-1, 1, 16))
    blocks, state = -(-codes.size // 64), {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": shape}
    tensors = {"weight": (codes[0::2] << 4 | codes[1::2]).astype(np.uint8)[:, None], "weight.quant_map": levels}
    tensors["weight.absmax"], scales = scales_of(random, blocks, 1, np.float32)
    if nested:
        inner, table = random.integers(0, 256, blocks).astype(np.uint8), np.float32(random.uniform(-1, 1, 256))
        outer, wide = scales_of(random, -(-blocks // 16), 4, np.float32)
        tensors |= {"weight.absmax": inner, "weight.nested_quant_map": table, "weight.nested_absmax": outer}
        state |= {"nested_blocksize": 16, "nested_dtype": "float32", "nested_offset": 0.21}
        scales = table[inner] * wide[np.arange(blocks) // 16] + 0.21
    tensors["weight.quant_state.bitsandbytes__nf4"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    return tensors, (levels[codes] * scales[np.arange(codes.size) // 64]).reshape(shape)


def ct(weights, reads=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": reads}
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": {"a": group}} | more


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16}
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
MODELOPT = {"quant_method": "modelopt"}
PER_TENSOR = partial(fp8, block=(None, None), static=True)
FORMATS = {
    "ct int4": (ct(INT4), ct_integers),
    "ct int4 ordered": (
        ct(INT4 | {"symmetric": False, "actorder": "group"}), partial(ct_integers, symmetric=False, shuffled=True)
    ),
    "ct int3 by row": (
        ct({"num_bits": 3, "strategy": "channel", "symmetric": False}),
        partial(ct_integers, bits=3, group=None, symmetric=False),
    ),
    "ct int8": (ct({"strategy": "channel", "symmetric": False}, {"strategy": "token", "dynamic": True}), ct_int8),
    "ct fp8": (ct(FP8, FP8), PER_TENSOR),
    "ct fp8 blocks": (ct(FP8 | {"strategy": "block", "block_structure": [7, 20]}), partial(fp8, block=(7, 20))),
    "ct nvfp4": (ct(NVFP4, NVFP4 | {"dynamic": "local"}), nvfp4),
    "ct mxfp4": (ct(MXFP4, MXFP4 | {"dynamic": True}), mxfp4),
    "gptq": (GPTQ, gptq),
    "gptq ordered": (GPTQ | {"desc_act": True, "bits": 8}, partial(gptq, bits=8, shuffled=True)),
    "gptq 3 bits": (GPTQ | {"bits": 3, "group_size": -1}, partial(gptq, bits=3, group=None)),
    "gptq v2": (GPTQ | {"bits": 2, "checkpoint_format": "gptq_v2"}, partial(gptq, bits=2, version=2)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm"}, awq),
    **{f"mlx {bits}": ({"bits": bits, "group_size": 32}, partial(mlx, bits=bits)) for bits in (2, 3, 4, 5, 6, 8)},
    "mlx mxfp4": (
        {"bits": 4, "group_size": 32, "mode": "mxfp4"}, partial(mxfp4, names=("weight", "scales"), dtype=np.uint32)
    ),
    "modelopt fp8": (MODELOPT | {"quant_algo": "FP8"}, PER_TENSOR),
    "modelopt nvfp4": (MODELOPT | {"quant_algo": "NVFP4"}, partial(nvfp4, modelopt=True)),
    "modelopt blocks": (MODELOPT | {"quant_algo": "fp8_pb_wo"}, modelopt_blocks),
    "modelopt small blocks": (
        MODELOPT | {"quant_algo": "FP8_PB_WO", "group_size": 16}, partial(modelopt_blocks, size=16)
    ),
    "modelopt block scales": (
        MODELOPT | {"quant_algo": "FP8_BLOCK_SCALES"}, partial(fp8, block=(128, 128), name="weight_scale_inv")
    ),
    "modelopt mxfp8": (MODELOPT | {"quant_algo": "MXFP8", "group_size": 32}, mxfp8),
    "bnb int8": ({"quant_method": "bitsandbytes", "load_in_8bit": True}, bnb_int8),
    "bnb nf4": (BNB, partial(bnb_four_bits, nested=False)),
    "bnb nf4 nested": (BNB, partial(bnb_four_bits, nested=True)),
    "fp8 by tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, PER_TENSOR),
    "fp8 by row": ({"quant_method": "fp8"}, fp8),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, fp8),
}  # fmt: skip
SIZES = {"hidden_size": 96, "intermediate_size": 160, "moe_intermediate_size": 32, "kv_lora_rank": 32}


def model_of(case, layers=1):
    """A conformance case's config with widths that groups divide, and the shape of each of its tensors."""
    config = config_of(case)
    config |= {key: size for key, size in SIZES.items() if key in config}
    config |= {"num_hidden_layers": layers} if layers else {}
    if case == "phi3":
        config |= {"rope_scaling": None, "rope_parameters": None}
    layout = lay_out(spec_from_config(config), jaxref.MemorySource({}), check=False)
    return config, {name: shape for _, _, at in layout for name, shape in zip(at.names, at.stored_shapes, strict=True)}


def twins(folder, case, quantization, writer, *, layers=1, only="", changes=None, seed=0):
    """A quantised model, and the same values in float64. `writer` may be a dictionary, by a part of the name."""
    (config, shapes), random, packed, plain = model_of(case, layers), np.random.default_rng(seed), {}, {}
    writers = writer if isinstance(writer, dict) else {only: writer}
    for name, shape in shapes.items():
        write = next((each for part, each in writers.items() if part in name), None)
        if write and len(shape) > 1 and shape[-1] % 32 == 0 and shape[-2] % 8 == 0 and name.endswith(".weight"):
            tensors, plain[name] = write(random, shape)
            packed |= {name.removesuffix("weight") + part: tensor for part, tensor in tensors.items()}
        else:
            packed[name] = plain[name] = random.normal("norm" in name, 0.1, shape)
    packed = {name: tensor for name, tensor in (packed | (changes or {})).items() if tensor is not None}
    return write_folder(folder / "packed", config | {"quantization_config": quantization}, packed), write_folder(
        folder / "plain", config, plain
    )
