"""Tiny models with drafters, and what other code makes of them.

The oracle for a model's own layers and for Gemma 4's assistants is transformers. It has no EAGLE-3, so that is written
out here. Each oracle drafts as an engine does: from one row at a time, with a cache.
"""
# ruff: noqa: C408  (the settings are keyword arguments of transformers' configs)

import contextlib
import copy
import json
import re

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tests.peers import true_float64
from tests.peers.test_families import (
    BASE,
    DENSE,
    FULL,
    GEMMA4,
    GROUPED,
    HYBRID,
    INDEXER,
    LATENT,
    LINEAR,
    QWEN_VISION,
    SHARED,
    SLIDING,
    rope,
    save_random_model,
    yarn,
)

IN_LAYER = "enorm", "hnorm", "shared_head.norm", "eh_proj"
IN_MODULE = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"
BY_LAYER = "layer_types", "mlp_layer_types", "indexer_types"
LOW_RANK = LATENT | dict(q_lora_rank=7, first_k_dense_replace=1)
QWEN = HYBRID | dict(layer_types=[LINEAR, FULL, FULL])
# Each config has the draft layers as its last ones. Then come their number, and any wrapper.
OWN = {
    "deepseek_v3": ("deepseek_v3", LOW_RANK | yarn(mscale=1.0, mscale_all_dim=1.0), 1, None),
    "deepseek_v3-dense": ("deepseek_v3", LOW_RANK | dict(first_k_dense_replace=2), 1, None),
    "deepseek_v32": ("deepseek_v32", LOW_RANK | INDEXER, 1, None),
    "glm4_moe": ("glm4_moe", GROUPED | dict(head_dim=8, use_qk_norm=True, attention_bias=True), 1, None),
    "glm4_moe-two": ("glm4_moe", GROUPED | dict(head_dim=8), 2, None),
    "glm4_moe_lite": ("glm4_moe_lite", LOW_RANK, 1, None),
    "glm_moe_dsa": ("glm_moe_dsa", LOW_RANK | INDEXER | dict(indexer_types=["full", "shared", "full"]), 1, None),
    "qwen3_next": ("qwen3_next", DENSE | SHARED | QWEN, 1, None),
    "qwen3_5": ("qwen3_5_text", DENSE | QWEN | dict(tie_word_embeddings=True), 1, None),
    "qwen3_5_moe": ("qwen3_5_moe_text", SHARED | QWEN, 1, ("qwen3_5_moe", dict(vision_config=QWEN_VISION))),
}
GEMMA = GEMMA4 | dict(hidden_size_per_layer_input=0, num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2)
ASSISTANTS = {
    "gemma4": (GEMMA | dict(attention_k_eq_v=True, num_global_key_value_heads=1), {}),
    "gemma4-clusters": (
        GEMMA
        | dict(vocab_size=48, num_kv_shared_layers=2, hidden_size_per_layer_input=5, vocab_size_per_layer_input=48),
        dict(use_ordered_embeddings=True, num_centroids=6, centroid_intermediate_top_k=2),
    ),
}
LLAMA3 = rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=3.0, original_max_position_embeddings=16)
EAGLE_BLOCK = BASE | dict(model_type="llama", num_hidden_layers=1, intermediate_size=28, head_dim=8)
EAGLES = {
    "eagle3": EAGLE_BLOCK | rope() | dict(architectures=["LlamaForCausalLM"], draft_vocab_size=20),
    "eagle3-speculators": dict(
        architectures=["Eagle3Speculator"], speculators_model_type="eagle3", speculators_config={"algorithm": "eagle3"},
        draft_vocab_size=30, eagle_aux_hidden_state_layer_ids=[0, 5, 3], norm_before_residual=True, norm_before_fc=True,
        target_hidden_size=24, transformer_layer_config=EAGLE_BLOCK | LLAMA3 | dict(hidden_size=18),
    ),
    "eagle3-norms": EAGLE_BLOCK | rope() | dict(
        architectures=["LlamaForCausalLMEagle3"], num_hidden_layers=2, fc_norm=True, norm_output=True,
        eagle_config=dict(eagle_aux_hidden_state_layer_ids=[1, 4], use_aux_hidden_state=True),
    ),
}  # fmt: skip
NAMES = [*OWN, *ASSISTANTS, *EAGLES]


def write(name, folder):
    """Gives what `drafter=` must be. A separate drafter lies in the folder `drafter`."""
    if name in OWN:
        _write_own(folder, *OWN[name])
    elif name in ASSISTANTS:
        _write_assistant(folder, *ASSISTANTS[name])
    else:
        save_random_model(folder, "qwen3", BASE | DENSE | dict(num_hidden_layers=8, head_dim=4), None, False)
        _write_eagle(folder / "drafter", EAGLES[name])
    for file in folder.rglob("generation_config.json"):
        file.unlink()
    return name in OWN or folder / "drafter"


def _random(*shape):
    return torch.empty(shape, dtype=torch.bfloat16).normal_(0.7 * (len(shape) == 1), 0.3)


def _write_own(folder, model_type, settings, count, wrapper):
    save_random_model(folder, model_type, BASE | settings | dict(num_hidden_layers=2 + count), wrapper, bool(wrapper))
    whole, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    config, in_module = whole.get("text_config", whole), "qwen" in model_type
    config |= {key: config[key][:2] for key in BY_LAYER if config.get(key)} | {"num_hidden_layers": 2}
    config.pop("num_mtp_layers", None)
    config |= (
        {}
        if model_type == "qwen3_next"
        else {"mtp_num_hidden_layers" if in_module else "num_nextn_predict_layers": count}
    )
    if in_module:
        tensors = {re.sub(r"model\.(language_model\.)?layers\.2\.", "mtp.layers.0.", k): v for k, v in tensors.items()}
    for prefix in ["mtp."] if in_module else [f"model.layers.{2 + step}." for step in range(count)]:
        *norms, matrix = IN_MODULE if in_module else IN_LAYER
        tensors |= {f"{prefix}{norm}.weight": _random(24) for norm in norms} | {
            f"{prefix}{matrix}.weight": _random(24, 48)
        }
        if not in_module:
            tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    (folder / "config.json").write_text(json.dumps(whole))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _write_assistant(folder, settings, own):
    save_random_model(folder, "gemma4_text", BASE | settings, None, False)
    narrow = BASE | settings | dict(hidden_size=10, num_attention_heads=4, num_hidden_layers=3, num_kv_shared_layers=3)
    narrow |= dict(layer_types=[SLIDING, SLIDING, FULL], hidden_size_per_layer_input=0, vocab_size_per_layer_input=0)
    text = transformers.Gemma4TextConfig(**narrow).to_dict()
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=24, **own)
    model = transformers.Gemma4AssistantForCausalLM._from_config(config, dtype=torch.bfloat16)
    for tensor in model.state_dict().values():
        tensor.copy_(_random(*tensor.shape) if tensor.is_floating_point() else torch.randperm(len(tensor)))
    model.save_pretrained(folder / "drafter")


def _write_eagle(folder, config):
    block = config.get("transformer_layer_config", config)
    width, streams = block["hidden_size"], len(_layers_read(config, 8))
    tensors = {"fc.weight": _random(width, 24 * streams), "norm.weight": _random(width)}
    for layer in range(block["num_hidden_layers"]):
        reads = width if layer else 2 * width
        shapes = {"self_attn.q_proj": (48, reads), "self_attn.k_proj": (16, reads), "self_attn.v_proj": (16, reads)}
        shapes |= {"self_attn.o_proj": (width, 48), "mlp.gate_proj": (28, width), "mlp.up_proj": (28, width)}
        shapes |= {"mlp.down_proj": (width, 28), "input_layernorm": (width,), "post_attention_layernorm": (width,)}
        shapes |= {} if layer else {"hidden_norm": (width,)}
        prefix = "midlayer" if config["architectures"] == ["LlamaForCausalLM"] else f"layers.{layer}"
        tensors |= {f"{prefix}.{name}.weight": _random(*shape) for name, shape in shapes.items()}
    if size := config.get("draft_vocab_size"):
        ids = torch.randperm(47)[:size].sort().values
        tensors |= {"d2t": ids - torch.arange(size), "t2d": torch.isin(torch.arange(47), ids)}
        tensors["lm_head.weight"] = _random(size, width)
    tensors |= {"embed_tokens.weight": _random(47, width)} if width != 24 else {}
    tensors |= {"input_norm.weight": _random(24 * streams)} if config.get("norm_before_fc") else {}
    tensors |= {f"fc_norm.{each}.weight": _random(24) for each in range(streams) if config.get("fc_norm")}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


class Engine:
    """A target and its drafter in torch. float64 is true float64."""

    def __init__(self, folder, dtype=torch.float64):
        config = transformers.AutoConfig.from_pretrained(folder)
        self.text, self.dtype = config.get_text_config(), dtype
        apart = folder / "drafter"
        own = json.loads((apart / "config.json").read_text()) if apart.exists() else None
        if own is None:
            _declare_draft_layers(self.text)
        options = dict(dtype=dtype, attn_implementation="eager", experts_implementation="eager")
        self.target = stored = getattr(transformers, config.architectures[0]).from_pretrained(
            folder, config=config, **options
        )
        if dtype == torch.float64:
            self.target = true_float64.build(type(stored), stored.config, stored.state_dict())
        if own is None:
            numbers = range(self.text.num_hidden_layers, self.text.num_hidden_layers + self.text.num_mtp_layers)
            stored._keys_to_ignore_on_load_unexpected = [r"^mtp\.", *(rf"model\.layers\.{each}\." for each in numbers)]
            weights = MtpModel.from_pretrained(stored).state_dict()
            with self.computing():
                self.drafter = MtpModel(self.target, self.text.num_mtp_layers).to(dtype).eval()
            self.drafter.load_state_dict(weights)
            for name, buffer in self.drafter.named_buffers():  # which the model itself keeps in float32
                if name.endswith("e_score_correction_bias"):
                    buffer.data = weights[name].to(torch.promote_types(dtype, torch.float32))
            for layer in self.drafter.layers:  # GLM-5's block also gives its choice of keys
                layer.mtp_block.register_forward_hook(lambda _, __, out: out[0] if isinstance(out, tuple) else out)
            self.rows = self._own_rows
        elif own.get("model_type") == "gemma4_assistant":
            self.drafter = transformers.Gemma4AssistantForCausalLM.from_pretrained(apart, **options)
            if dtype == torch.float64:
                self.drafter = true_float64.build(type(self.drafter), self.drafter.config, self.drafter.state_dict())
            self.rows = self._assistant_rows
        else:
            self.drafter, self.rows = PlainEagle(apart, self.target, dtype), self._eagle_rows

    def computing(self):
        return true_float64.true_float64() if self.dtype == torch.float64 else contextlib.nullcontext()

    def run(self, tokens, depth=1):
        """The target's output, and the drafter's logits, [time - depth, vocab]."""
        ids, shares = torch.tensor([list(map(int, tokens))]), self.text.model_type == "gemma4_text"
        with self.computing(), torch.no_grad():
            out = self.target(
                ids, output_hidden_states=True, use_cache=False, **{"return_shared_kv_states": True} if shares else {}
            )
            return out, torch.stack(list(self.rows(ids, out, depth)))

    def _own_rows(self, ids, out, depth):
        drafter, count, positions = self.drafter, ids.shape[1] - depth, torch.arange(ids.shape[1])[None]
        # With the offset of its own cache, an indexer picks the next row's key.
        new_cache = transformers.DynamicCache if hasattr(self.text, "index_topk") else MtpCache

        def step(layer, h, first, cache):
            columns = slice(first, first + h.shape[1])
            return drafter.forward_layer(layer, h, positions[:, columns], cache, input_ids=ids[:, columns])

        if depth <= drafter.num_mtp_layers:
            g = out.hidden_states[-1][:, :count]
            for layer in range(depth):
                g = step(layer, g, layer + 1, new_cache(config=drafter.config))
            yield from drafter.shared_head(g)[0]
            return
        for row in range(count):
            g = step(0, out.hidden_states[-1][:, : row + 1], 1, cache := new_cache(config=drafter.config))[:, -1:]
            for further in range(1, depth):
                g = step(0, g, row + 1 + further, cache)
            yield drafter.shared_head(g)[0, 0]

    def _assistant_rows(self, ids, out, depth):
        for row in range(ids.shape[1] - depth):
            h = out.hidden_states[-1][:, row : row + 1]
            shared = {kind: [each[:, :, : row + 1] for each in pair] for kind, pair in out.shared_kv_states.items()}
            for step in range(depth):
                joined = torch.cat([self.target.get_input_embeddings()(ids[:, [row + 1 + step]]), h], -1)
                own = self.drafter(
                    inputs_embeds=joined, position_ids=torch.tensor([[row + 1]]), shared_kv_states=shared
                )
                h = own.last_hidden_state
            yield own.logits[0, 0]

    def _eagle_rows(self, ids, out, depth):
        eagle, cache = self.drafter, []
        features = eagle.fused([each[0] for each in out.hidden_states])
        for row in range(ids.shape[1] - depth):
            logits, g = eagle.step(ids[0, row + 1], features[row], cache)
            guessed = copy.copy(cache)
            for step in range(1, depth):
                logits, g = eagle.step(ids[0, row + 1 + step], g, guessed)
            yield logits


def _declare_draft_layers(text):
    count = getattr(text, "num_mtp_layers", None) or getattr(text, "num_nextn_predict_layers", None) or 1
    text.num_mtp_layers, text.mtp_mlp_layer_types = count, ["sparse"] * count
    if types := getattr(text, "layer_types", None):
        with contextlib.suppress(AttributeError):  # some configs know them
            text.mtp_layer_types = [next(kind for kind in [*types, FULL] if kind != LINEAR)] * count


def _layers_read(config, layers):
    key = "eagle_aux_hidden_state_layer_ids"
    return config.get(key) or config.get("eagle_config", {}).get(key) or [2, layers // 2, layers - 3]


class PlainEagle:
    """EAGLE-3 for one token at a time, from the equations."""

    def __init__(self, folder, target, dtype):
        self.config = json.loads((folder / "config.json").read_text())
        block = self.config.get("transformer_layer_config", self.config)
        self.block = transformers.LlamaConfig(**{"head_dim": 8} | block)
        self.weights = {"embed_tokens": target.get_input_embeddings().weight, "lm_head": target.lm_head.weight}
        for name, each in load_file(folder / "model.safetensors").items():
            name = name.removesuffix(".weight").replace("midlayer", "layers.0")
            self.weights[name] = each.to(dtype) if each.is_floating_point() else each
        with true_float64.true_float64():
            self.frequencies = LlamaRotaryEmbedding(self.block).inv_freq

    def norm(self, x, name):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (wide / (wide.square().mean(-1, keepdim=True) + self.block.rms_norm_eps).sqrt()).to(
            x.dtype
        ) * self.weights[name]

    def times(self, x, name):
        return x @ self.weights[name].T

    def fused(self, entering):
        streams = [entering[layer] for layer in _layers_read(self.config, len(entering) - 1)]
        if self.config.get("fc_norm"):
            streams = [self.norm(each, f"fc_norm.{number}") for number, each in enumerate(streams)]
        joined = torch.cat(streams, -1)
        return self.times(self.norm(joined, "input_norm") if self.config.get("norm_before_fc") else joined, "fc")

    def attended(self, x, layer, rows, past):
        """Appends its key and its value to `rows`."""
        q, k, v = (self.times(x, f"{layer}.self_attn.{each}_proj").view(-1, self.block.head_dim) for each in "qkv")
        cos, sin = (turn(len(past) * self.frequencies).to(x.dtype) for turn in (torch.cos, torch.sin))
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1)))
        rows[layer] = torch.stack([k, v]).repeat_interleave(len(q) // len(k), 1)
        keys, values = torch.stack([each[layer] for each in (*past, rows)], 2)
        pattern = (torch.einsum("hd,htd->ht", q, keys) * self.block.head_dim**-0.5).softmax(-1)
        return self.times(torch.einsum("ht,htd->hd", pattern, values).flatten(), f"{layer}.self_attn.o_proj")

    def step(self, token, f, cache):
        """The logits, and the next step's f."""
        rows = {}
        for number in range(self.block.num_hidden_layers):
            layer = f"layers.{number}"
            if number:
                x = self.norm(f, f"{layer}.input_layernorm")
            else:
                normed = self.norm(f, f"{layer}.hidden_norm")
                x = torch.cat([self.norm(self.weights["embed_tokens"][token], f"{layer}.input_layernorm"), normed])
                f = normed if self.config.get("norm_before_residual") else f
            f = f + self.attended(x, layer, rows, cache)
            x = self.norm(f, f"{layer}.post_attention_layernorm")
            gated = torch.nn.functional.silu(self.times(x, f"{layer}.mlp.gate_proj")) * self.times(
                x, f"{layer}.mlp.up_proj"
            )
            f = f + self.times(gated, f"{layer}.mlp.down_proj")
        cache.append(rows)
        logits = self.times(normed := self.norm(f, "norm"), "lm_head")
        if (offsets := self.weights.get("d2t")) is not None:
            whole = logits.new_full([len(self.weights["t2d"])], -np.inf)
            logits = whole.index_copy(0, offsets + torch.arange(len(offsets)), logits)
        return logits, normed if self.config.get("norm_output") else f


def expected(folder, tokens, depths=(1, 3)):
    """The draft logits at some depths, or at as many as the drafter has layers for."""
    engine = Engine(folder)
    if (layers := getattr(engine.drafter, "num_mtp_layers", 1)) > 1:
        depths = range(1, layers + 1)
    return {depth: engine.run(tokens, depth)[1].numpy() for depth in depths}
