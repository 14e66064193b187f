"""A tiny checkpoint of every family in each of its formats."""

import numpy as np

import jaxref
from jaxref.architectures.registry import FAMILIES, spec_from_config
from jaxref.loading.layout import lay_out
from tests.checkpoint.tiny import ABSENT, DATA, config_of, write_folder
from tests.peers import to_gguf

# The families that have no stored case, as changes to one that has.
DERIVED = {
    "deepseek_v2": ("deepseek_v3", {"scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False}),
    "glm4_moe": ("qwen3_moe", {
        "n_routed_experts": 6, "first_k_dense_replace": 1, "n_shared_experts": 1, "routed_scaling_factor": 1.5,
        "n_group": 1, "topk_group": 1, "partial_rotary_factor": 0.5, "use_qk_norm": True,
        **dict.fromkeys(("use_sliding_window", "max_window_layers", "decoder_sparse_step", "mlp_only_layers"), ABSENT),
    }),
    "mixtral": ("mistral", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": None}),
    "qwen2": ("mistral", {}),
    "qwen2_moe": ("qwen3_moe", {"shared_expert_intermediate_size": 20, "norm_topk_prob": False, "head_dim": ABSENT}),
    "qwen3": ("mistral", {"head_dim": 24}),
    "qwen3_5_moe": ("qwen3_5", {
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 12,
    }),
}  # fmt: skip
WITH_GGUF = [family for family in FAMILIES if FAMILIES[family].model_types[0] in to_gguf.ARCHITECTURES]

NO_ROPE = dict.fromkeys(("rope_theta", "rope_scaling", "rope_parameters"), ABSENT)
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0}
# A family, keys that disagree, and what transformers takes them for.
DISAGREEMENTS = [
    ("llama", {"rope_theta": 500.0, "rope_parameters": {"rope_theta": 70.0}}, {"rope_theta": 70.0}),
    ("llama", {"rope_scaling": YARN, "rope_parameters": LINEAR}, {"rope_scaling": YARN}),
    ("llama", {"rope_scaling": LINEAR, "rope_parameters": {"rope_theta": 70.0}}, {"rope_scaling": LINEAR}),
    ("llama", {"rope_scaling": LINEAR | {"type": "yarn"}}, {"rope_scaling": LINEAR}),
    ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 16},
     {"rope_scaling": YARN | {"original_max_position_embeddings": 16}}),
    ("qwen3_5", {"partial_rotary_factor": 0.25, "rope_parameters": {"partial_rotary_factor": 0.5}},
     {"partial_rotary_factor": 0.5}),
    ("gemma3", {"rope_local_base_freq": 30.0, "rope_parameters": {
        "sliding_attention": {"rope_theta": 70.0}, "full_attention": {}}}, {"rope_local_base_freq": 70.0}),
    ("minimax_m2", {"rotary_dim": 4, "partial_rotary_factor": 1.0}, {"rotary_dim": ABSENT}),
    ("gpt_oss", {"experts_per_token": 1}, {}),
]  # fmt: skip


def family_config(family, changes=None):
    case, own = DERIVED.get(family, (family, {}))
    return config_of(case, own | {"model_type": FAMILIES[family].model_types[0]} | (changes or {}))


def random_tensors(config):
    random, layout = np.random.default_rng(0), lay_out(spec_from_config(config), jaxref.MemorySource({}), check=False)
    return {
        name: (random.integers(-99, 99, shape) / 64).astype(np.float32)
        for _, _, placement in layout
        for name, shape in zip(placement.names, placement.stored_shapes, strict=True)
    }


def folder_of(family, scratch):
    if family not in DERIVED:
        return DATA / family
    return write_folder(scratch / family, family_config(family), random_tensors(family_config(family)))


def small_model(family):
    if family not in DERIVED:
        return jaxref.load(DATA / family)
    config = family_config(family)
    return jaxref.Model.from_source(spec_from_config(config), jaxref.MemorySource(random_tensors(config)))


def gguf_of(family, scratch):
    path = scratch / f"{family}.gguf"
    to_gguf.write(path, family_config(family), to_gguf.read_tensors(folder_of(family, scratch)))
    return path
