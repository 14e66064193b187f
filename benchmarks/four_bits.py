"""A generated model in four bits, laid out as compressed-tensors' W4A16 is."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import jaxref

GROUP = 64
WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": GROUP}
QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}},
    "ignore": ["lm_head"],
}


def write_four_bits(folder: Path, plain: Path) -> Path:
    """The checkpoint in `plain`, with random codes and zero points in place of each projection."""
    source, random, tensors = jaxref.open(plain)[1], np.random.default_rng(0), {}
    for name, info in source.tensors.items():
        if not name.endswith("_proj.weight"):
            tensors[name] = source.read(name)
            continue
        rows, columns = info.shape
        tensors |= {
            f"{name}_packed": random.integers(-(1 << 31), 1 << 31, (rows, columns // 8), np.int32),
            f"{name}_zero_point": random.integers(-(1 << 31), 1 << 31, (rows // 8, columns // GROUP), np.int32),
            f"{name}_scale": random.uniform(2e-3, 4e-3, (rows, columns // GROUP)).astype(ml_dtypes.bfloat16),
            f"{name}_shape": np.array(info.shape),
        }
    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads((plain / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": QUANTIZATION}))
    save_file(tensors, folder / "model.safetensors")
    return folder
