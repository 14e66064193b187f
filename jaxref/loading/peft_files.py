"""Reads a PEFT adapter's folder: the factors of each module, scaled. What is more than plain LoRA is refused."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxref.checkpoint.files import CONFIG_LIMIT, read_json
from jaxref.checkpoint.folders import Folder
from jaxref.checkpoint.safetensors_file import read_extents
from jaxref.checkpoint.source import FileSource
from jaxref.errors import CheckpointError, UnsupportedError
from jaxref.loading.peft_targets import TYPES, Targets

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
FACTOR = re.compile(r"(?P<module>.+?)(?P<inner>(\.base_layer)*)\.lora_(?P<table>embedding_)?(?P<side>[AB])(\.weight)?")
READ_KEYS = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "ensure_weight_tying"}
READ_KEYS |= {"bias", "init_lora_weights", "base_model_name_or_path", "revision", "peft_version", *TYPES}
# They matter only in training, or with another key that is refused. A task's own head is refused as a tensor.
IDLE_KEYS = {"inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"}
IDLE_KEYS |= {"loftq_config", "task_type", "auto_mapping"}
IDLE_KEYS |= {"fan_in_fan_out"}  # the base is stored transposed, as GPT-2 is; its factors are not
# The other ways to begin, such as PiSSA, also change the base.
PLAIN_BEGINNINGS = (True, False, None, "gaussian", "eva", "orthogonal")
KNOWN_AS = {"use_dora": "DoRA", "use_qalora": "QA-LoRA", "alora_invocation_tokens": "activated LoRA"}
KNOWN_AS |= {"modules_to_save": "whole trained modules", "lora_bias": "trained biases", "bias": "trained biases"}


@dataclass(frozen=True)
class Factors:
    """`up @ down` is added to a module's weight. For experts, both have one more axis in front."""

    down: np.ndarray
    up: np.ndarray


def read_adapter_config(folder: Folder) -> dict[str, Any]:
    if (file := folder.find(ADAPTER_CONFIG)) is None:
        raise CheckpointError(f"{folder} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
    config = read_json(file, limit=CONFIG_LIMIT)
    if (kind := config.get("peft_type")) != "LORA":
        raise UnsupportedError(f"{file.name} has the peft_type {json.dumps(kind):.40}, and only LORA is computed")
    unusual = {key for key, value in config.items() if value and key not in READ_KEYS | IDLE_KEYS}
    unusual |= {"bias"} if config.get("bias") not in (None, "none") else set()
    unusual |= {"init_lora_weights"} if config.get("init_lora_weights") not in PLAIN_BEGINNINGS else set()
    if unusual:
        key = min(unusual)
        known_as = f" ({KNOWN_AS[key]})" if key in KNOWN_AS else ""
        raise UnsupportedError(
            f"{file.name} sets {key} to {json.dumps(config[key]):.60}{known_as}, which jaxref does not compute. "
            "Merge the adapter into its base with PEFT's merge_and_unload"
        )
    return config


def read_factors(
    folder: Folder, config: dict[str, Any], targets: Targets, stacks: tuple[str, str]
) -> tuple[dict[str, Factors], dict[str, np.ndarray]]:
    """By the name of the tensor that each changes. Also gives the copies of base tensors that PEFT saved with them.

    `stacks` are the parameters that hold a layer's experts, in transformers' order.
    """
    if (file := folder.weights(ADAPTER_WEIGHTS)) is None and folder.has("adapter_model.bin"):
        raise UnsupportedError(f"{folder} has only pickled weights, which can run code: convert them to safetensors")
    source = FileSource(read_extents(file or folder.require(ADAPTER_WEIGHTS)))
    by_tensor: dict[tuple[str, bool], dict[str, np.ndarray]] = {}
    copies = {}
    for name in source.tensors:
        bare = name.removeprefix(PREFIX)
        if not (found := FACTOR.fullmatch(bare)):
            copies[bare.replace(".base_layer.", ".")] = source.values(name)
            continue
        if len(source.info(name).shape) != 2 or not np.isfinite(values := source.values(name)).all():
            raise CheckpointError(f"{name!r} of the adapter {folder} should be a matrix of finite values")
        module, parameters, depth = found["module"], ["weight"], found["inner"].count(".")
        if module.endswith(".experts"):
            parameters = _wrapped_stacks(module, config, targets, stacks)
        if depth >= len(parameters):
            raise CheckpointError(f"the adapter {folder} holds {name!r}, which its target_parameters do not ask for")
        sides = by_tensor.setdefault((f"{module}.{parameters[depth]}", bool(found["table"])), {})
        if sides.setdefault(found["side"], values) is not values:
            raise CheckpointError(f"the adapter {folder} holds {name!r} a second time, under another name")
    if not by_tensor:
        raise CheckpointError(f"the adapter {folder} holds no LoRA factors")
    factors = {}
    for (name, table), sides in by_tensor.items():
        module, is_stack = name.rpartition(".")[0], not name.endswith(".weight")
        if len(sides) < 2 or len(sides["A"]) != sides["B"].shape[1] or name in factors:
            raise CheckpointError(f"the adapter {folder} needs a lora_A and a lora_B of one rank for {module!r}")
        key = name if targets.has_parameter(name) else module
        rank, scale = _rank_and_scale(config, targets, key, f"{folder}/{ADAPTER_CONFIG}")
        down, up = sides["A"], sides["B"] * scale
        if len(down) % rank if is_stack else len(down) != rank:
            raise CheckpointError(
                f"the adapter {folder} has the rank {len(down)} for {module!r}, and its config {rank}"
            )
        if is_stack:
            down, up = down.reshape(-1, rank, down.shape[1]), up.reshape(len(up), rank, -1).transpose(2, 0, 1)
        factors[name] = Factors(up.T, down.T) if table else Factors(down, up)
    return factors, copies


def _wrapped_stacks(module: str, config: dict[str, Any], targets: Targets, stacks: tuple[str, str]) -> list[str]:
    """PEFT wraps the experts once for each parameter that it adapts, and names none. These are from the outside in."""
    version = tuple(map(int, re.findall(r"\d{1,9}", str(config.get("peft_version")))[:2]))
    if version < (0, 19):
        raise UnsupportedError(f"{module!r} is adapted by a PEFT before 0.19, whose order of axes is not handled")
    if biases := [f"{stack}_bias" for stack in stacks if targets.has_parameter(f"{module}.{stack}_bias")]:
        raise UnsupportedError(f"target_parameters names {biases[0]!r}, and a LoRA on biases is not computed")
    return [stack for stack in reversed(stacks) if targets.has_parameter(f"{module}.{stack}")]


def _rank_and_scale(config: dict[str, Any], targets: Targets, module: str, place: str) -> tuple[int, float]:
    def setting(key: str, patterns_key: str) -> Any:
        """The first pattern that matches the end of the module's name wins."""
        if not isinstance(patterns := config.get(patterns_key) or {}, dict):
            raise CheckpointError(f"{patterns_key} in {place} should map patterns to numbers")
        for pattern, value in patterns.items():
            if re.search(r"[*+]\)[*+{]", pattern):
                raise CheckpointError(
                    f"{patterns_key} in {place} has {pattern!r:.60}, which repeats so much that matching may not end"
                )
            if targets.fullmatch(patterns_key, rf"(.*\.)?({pattern})", module):
                return value
        return config.get(key, 8)

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    if type(rank) is not int or not 0 < rank < 1 << 31 or type(alpha) not in (int, float) or not abs(alpha) < 1e30:
        raise CheckpointError(f"{place} gives {module!r} the rank {rank!r:.20} and the alpha {alpha!r:.20}")
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
