"""A plain NumPy float64 model that takes one token at a time and shares no code with jaxref.

It reads Hugging Face checkpoints of the families llama, qwen3_5 (the text model), qwen3_moe and granitemoe.
"""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, so that safetensors can read it)
import numpy as np
from safetensors.numpy import load_file

FAMILIES = ("llama", "qwen3_5_text", "qwen3_moe", "granitemoe")


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    return x * sigmoid(x)


def softmax(x):
    weights = np.exp(x - x.max())
    return weights / weights.sum()


def unit_length(x):
    return x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def rope_frequencies(config, head_size):
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    rotated = int(head_size * rope.get("partial_rotary_factor", 1.0))
    frequencies = rope.get("rope_theta", 10000.0) ** -(np.arange(0, rotated, 2) / rotated)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies
    assert kind == "llama3", f"the oracle has no {kind} rope"
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return frequencies * (kept + (1 - kept) / rope["factor"])


class Oracle:
    """The state is public, in dictionaries by layer.

    `keys` and `values` are lists of [key heads, head size], one a position. `memory` is [value heads, value size,
    key size]. `conv` is [taps - 1, channels], oldest first.
    """

    def __init__(self, config, tensors):
        self.config = config.get("text_config", config)
        self.family = self.config["model_type"]
        assert self.family in FAMILIES, f"the oracle has no {self.family}"
        assert self.config.get("hidden_act", "silu") == "silu" and not self.config.get("use_sliding_window")
        self.tensors = {
            name.removeprefix("model.").removeprefix("language_model."): np.array(tensor, np.float64)
            for name, tensor in tensors.items()
        }
        self.head = "embed_tokens" if (self.config | config).get("tie_word_embeddings") else "lm_head"
        self.position = 0
        self.keys, self.values, self.memory, self.conv = {}, {}, {}, {}

    @classmethod
    def load(cls, folder):
        tensors = {}
        for file in Path(folder).glob("*.safetensors"):
            tensors |= load_file(file)
        return cls(json.loads((Path(folder) / "config.json").read_text()), tensors)

    def step(self, token):
        """Appends a token, and returns the logits [vocabulary] of the next."""
        stream = self.tensors["embed_tokens.weight"][token] * self.config.get("embedding_multiplier", 1.0)
        branch_scale = self.config.get("residual_multiplier", 1.0)
        for layer in range(self.config["num_hidden_layers"]):
            mixer = self.gated_delta if f"layers.{layer}.linear_attn.A_log" in self.tensors else self.attention
            mixed = mixer(layer, self.norm(f"layers.{layer}.input_layernorm", stream))
            stream = stream + branch_scale * mixed
            fed = self.feed_forward(layer, self.norm(f"layers.{layer}.post_attention_layernorm", stream))
            stream = stream + branch_scale * fed
        self.position += 1
        return self.linear(self.head, self.norm("norm", stream)) / self.config.get("logits_scaling", 1.0)

    def linear(self, name, x):
        return self.tensors[f"{name}.weight"] @ x + self.tensors.get(f"{name}.bias", 0.0)

    def norm(self, name, x):
        gain = self.tensors[f"{name}.weight"]
        if self.family == "qwen3_5_text" and "linear_attn" not in name:
            gain = 1 + gain
        return gain * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.config["rms_norm_eps"])

    def rotate(self, heads):
        angles = self.position * rope_frequencies(self.config, heads.shape[1])
        first, second, rest = np.split(heads, [len(angles), 2 * len(angles)], axis=1)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.hstack([first * cos - second * sin, second * cos + first * sin, rest])

    def attention(self, layer, x):
        name, heads = f"layers.{layer}.self_attn", self.config["num_attention_heads"]
        key_heads = self.config.get("num_key_value_heads") or heads
        query = self.linear(f"{name}.q_proj", x).reshape(heads, -1)
        key = self.linear(f"{name}.k_proj", x).reshape(key_heads, -1)
        value = self.linear(f"{name}.v_proj", x).reshape(key_heads, -1)
        gate = None
        if query.shape[1] == 2 * key.shape[1]:
            query, gate = np.split(query, 2, axis=1)
        if f"{name}.q_norm.weight" in self.tensors:
            query, key = self.norm(f"{name}.q_norm", query), self.norm(f"{name}.k_norm", key)
        query = self.rotate(query) * self.config.get("attention_multiplier", key.shape[1] ** -0.5)
        self.keys.setdefault(layer, []).append(self.rotate(key))
        self.values.setdefault(layer, []).append(value)

        keys, values = np.array(self.keys[layer]), np.array(self.values[layer])
        read = np.empty_like(query)
        for head in range(heads):
            shared = head // (heads // key_heads)
            read[head] = softmax(keys[:, shared] @ query[head]) @ values[:, shared]
        if gate is not None:
            read = read * sigmoid(gate)
        return self.linear(f"{name}.o_proj", read.ravel())

    def gated_delta(self, layer, x):
        name = f"layers.{layer}.linear_attn"
        key_heads, key_size = self.config["linear_num_key_heads"], self.config["linear_key_head_dim"]
        value_heads, value_size = self.config["linear_num_value_heads"], self.config["linear_value_head_dim"]

        taps = self.tensors[f"{name}.conv1d.weight"][:, 0].T
        window = np.vstack([self.conv.get(layer, np.zeros_like(taps[1:])), self.linear(f"{name}.in_proj_qkv", x)])
        self.conv[layer] = window[1:]
        query, key, value = np.split(silu((taps * window).sum(0)), [key_heads * key_size, 2 * key_heads * key_size])
        query = unit_length(query.reshape(key_heads, key_size)) / np.sqrt(key_size)
        key = unit_length(key.reshape(key_heads, key_size))
        value = value.reshape(value_heads, value_size)

        strength = sigmoid(self.linear(f"{name}.in_proj_b", x))
        time_step = np.logaddexp(0, self.linear(f"{name}.in_proj_a", x) + self.tensors[f"{name}.dt_bias"])
        decay = np.exp(-np.exp(self.tensors[f"{name}.A_log"]) * time_step)
        memory = self.memory.setdefault(layer, np.zeros((value_heads, value_size, key_size)))
        read = np.empty_like(value)
        for head in range(value_heads):
            shared = head // (value_heads // key_heads)
            memory[head] *= decay[head]
            memory[head] += strength[head] * np.outer(value[head] - memory[head] @ key[shared], key[shared])
            read[head] = memory[head] @ query[shared]
        gated = self.norm(f"{name}.norm", read).ravel() * silu(self.linear(f"{name}.in_proj_z", x))
        return self.linear(f"{name}.out_proj", gated)

    def feed_forward(self, layer, x):
        if self.family == "granitemoe":
            name = f"layers.{layer}.block_sparse_moe"
            chosen = self.route(f"{name}.router.layer", x, renormalise=True)
            return sum(weight * self.stacked_expert(name, expert, x) for expert, weight in chosen)
        name = f"layers.{layer}.mlp"
        if f"{name}.gate.weight" in self.tensors:
            chosen = self.route(f"{name}.gate", x, renormalise=self.config.get("norm_topk_prob", False))
            return sum(weight * self.swiglu(f"{name}.experts.{expert}", x) for expert, weight in chosen)
        return self.swiglu(name, x)

    def route(self, name, x, renormalise):
        """The chosen experts, each with its weight."""
        weights = softmax(self.linear(name, x))
        chosen = np.argsort(-weights, kind="stable")[: self.config["num_experts_per_tok"]]
        total = weights[chosen].sum() if renormalise else 1.0
        return [(expert, weights[expert] / total) for expert in chosen]

    def swiglu(self, name, x):
        hidden = silu(self.linear(f"{name}.gate_proj", x)) * self.linear(f"{name}.up_proj", x)
        return self.linear(f"{name}.down_proj", hidden)

    def stacked_expert(self, name, expert, x):
        gate, up = np.split(self.tensors[f"{name}.input_linear.weight"][expert] @ x, 2)
        return self.tensors[f"{name}.output_linear.weight"][expert] @ (silu(gate) * up)
