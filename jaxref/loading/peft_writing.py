"""Writes low-rank factors as an adapter that PEFT loads."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from jaxref.loading.adapter import as_peft_sees, modules_layout, stored_order
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.layout import frame_of, root_of
from jaxref.loading.peft_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PREFIX, Factors
from jaxref.loading.placement import Placement

PEFT_VERSION = "0.22.0"  # whose layout of the experts' factors this is
# transformers renames some tensors as it loads them, and PEFT goes by the new names.
RENAMED = {
    r"^language_model\.model\.": "model.language_model.",
    r"block_sparse_moe\.input_linear\.weight": "block_sparse_moe.experts.gate_up_proj",
    r"block_sparse_moe\.output_linear\.weight": "block_sparse_moe.experts.down_proj",
    r"_proj_blocks$": "_proj",
}
RENAMED_IN = {
    "nemotron_h": {r"^backbone\.": "model."},
    "kimi_linear": {r"\.block_sparse_moe\.": ".mlp.", r"self_attn\.f_": "self_attn.forget_gate.f_"},
}
# Where transformers stacks the experts.
STACKS = [
    f"{module}.experts.{name}_proj" for module in ("mlp", "feed_forward", "mixer") for name in ("gate_up", "up", "down")
]


def write_adapter(folder: Path, base: Checkpoint, named: Mapping[str, np.ndarray], base_name: str) -> None:
    """The factors are `named` as in a skill. They already hold their scale, so each module's alpha is its rank."""
    tensors: dict[str, np.ndarray] = {}
    ranks, stacks, modules = {}, [], _by_module(base, named)
    for name, factors in modules.items():
        (module, parameter), factors = name.rsplit(".", 1), as_peft_sees(base.spec, factors)
        down, up, rank = factors.down, factors.up, factors.down.shape[-2]
        if down.ndim == 3:
            down, up = down.reshape(-1, down.shape[-1]), up.transpose(1, 2, 0).reshape(up.shape[1], -1)
            stacks.append(name)
        ranks[name if name in stacks else module] = rank
        # PEFT wraps the experts once for each of their stacks, and the last one's wrapper is outermost.
        is_inner = parameter in ("gate_up_proj", "up_proj") and f"{module}.down_proj" in modules
        key = PREFIX + module + ".base_layer" * is_inner
        tensors |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
    usual = min(ranks.values())
    others = {name: rank for name, rank in ranks.items() if rank != usual}
    config = {
        "peft_type": "LORA",
        "peft_version": PEFT_VERSION,
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "inference_mode": True,
        "r": usual,
        "lora_alpha": usual,
        "rank_pattern": others,
        "alpha_pattern": others,
        # One pattern, and not a list, in which PEFT would take the names of dense layers for those of old experts.
        "target_modules": "|".join(re.escape(name) for name in ranks if name not in stacks) or [],
        "target_parameters": stacks or None,
    }
    folder.mkdir(exist_ok=True)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    arrays = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}
    (folder / ADAPTER_WEIGHTS).write_bytes(save(arrays, {"format": "pt"}))


def _by_module(base: Checkpoint, named: Mapping[str, np.ndarray]) -> dict[str, Factors]:
    """Weights that share a module were trained apart, so their ranks add up."""
    spec, layout = base.spec, base.layout
    root = root_of(spec, base.source) or frame_of(spec).roots[0]
    stacked = [f"{root}layers.{layer}.{stack}" for layer in range(spec.layers) for stack in STACKS]
    single = [name for name in base.source.tensors if not re.search(r"\.experts\.\d", name)]
    parts: dict[str, list[Factors]] = {}
    for layer, role, at in modules_layout(spec, [*single, *stacked]):
        if (up := named.get(f"{layer}.{role}.up")) is not None:
            rows, columns = stored_order(spec, layer, role, layout.of(layer)[role])
            term = Factors(named[f"{layer}.{role}.down"][..., columns], up[..., rows, :])
            name = at.names[0]
            for old, new in (RENAMED | RENAMED_IN.get(spec.family, {})).items():
                name = re.sub(old, new, name)
            parts.setdefault(name, []).append(_over_module(term, at))
    return {
        name: Factors(
            np.concatenate([each.down for each in terms], -2), np.concatenate([each.up for each in terms], -1)
        )
        for name, terms in parts.items()
    }


def _over_module(term: Factors, at: Placement) -> Factors:
    """With rows of zeros for the module's other weights."""
    down, up = term.down, term.up
    if len(at.stored_shapes[0]) < up.ndim:  # a matrix for each head
        down, up = (up.swapaxes(1, 2), down.swapaxes(1, 2)) if at.transposed_by_head else (down, up)
        diagonal = up[:, :, None] * np.eye(len(up), dtype=up.dtype)[:, None, :, None]
        down, up = down.reshape(-1, down.shape[-1]), diagonal.reshape(len(up) * up.shape[1], -1)
    if at.rows is None:
        return Factors(down, up)
    whole = np.zeros((*up.shape[:-2], at.rows.total, up.shape[-1]), up.dtype)
    whole[..., at.rows.index(), :] = up
    return Factors(down, whole)
