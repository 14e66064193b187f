"""The shapes of released models, with generated weights."""

import math
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np

import jaxref
from jaxref.architectures.registry import spec_from_config
from jaxref.checkpoint.source import TensorInfo
from jaxref.checkpoint.writing import write_safetensors
from jaxref.layers.declaration import Use
from jaxref.loading.implied import ImpliedSource
from jaxref.spec import Attention

POOL = 4_000_037  # of random weights: a prime, so that no two rows agree
COMMON = {"hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}


def _config(
    model_type: str, vocab: int, width: int, hidden: int, layers: int, heads: int, key_heads: int, **more: object
) -> dict:
    sizes = {"vocab_size": vocab, "hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
    return (
        COMMON
        | sizes
        | {"model_type": model_type, "num_attention_heads": heads, "num_key_value_heads": key_heads}
        | more
    )


CONFIGS = {
    "135M": _config("llama", 49152, 576, 1536, 30, 9, 3, rope_theta=1e5),  # SmolLM2-135M
    "1B": _config("llama", 128256, 2048, 8192, 16, 32, 8, rope_theta=5e5),  # Llama 3.2 1B
    "8B": _config("qwen3", 151936, 4096, 12288, 36, 32, 8, head_dim=128, rope_theta=1e6, tie_word_embeddings=False),
    "mixture": _config(  # half the layers of Qwen3-30B-A3B
        "qwen3_moe", 151936, 2048, 6144, 24, 32, 4,
        head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
        rope_theta=1e6, tie_word_embeddings=False,
    ),
    "hybrid": _config(  # Qwen3.5-0.8B
        "qwen3_5_text", 248320, 1024, 3584, 24, 8, 2,
        head_dim=256, linear_num_key_heads=16, linear_num_value_heads=16,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    ),
    "experts": _config(  # Granite 3.1 1B-A400M
        "granitemoe", 49155, 1024, 512, 24, 16, 8,
        num_local_experts=32, num_experts_per_tok=8, attention_multiplier=1 / 64, embedding_multiplier=12.0,
        residual_multiplier=0.22, logits_scaling=6.0, rope_theta=1.5e6,
    ),
    "mamba2": {  # Mamba-2 130M
        "model_type": "mamba2", "vocab_size": 50288, "hidden_size": 768, "num_hidden_layers": 24, "num_heads": 24,
        "head_dim": 64, "state_size": 128, "n_groups": 1, "chunk_size": 256, "tie_word_embeddings": True,
    },
}  # fmt: skip


def tensor_shapes(config: dict) -> dict[str, tuple[int, ...]]:
    return {name: info.shape for name, info in ImpliedSource(spec_from_config(config), "BF16").tensors.items()}


def weight_count(shape: str) -> int:
    return sum(map(math.prod, tensor_shapes(CONFIGS[shape]).values()))


class Generated(ImpliedSource):
    """bfloat16 weights that cost no more than a copy to make: gains of 1, and the rest from one pool of numbers."""

    def __init__(self, spec: jaxref.Spec, seed: int) -> None:
        super().__init__(spec, "BF16")
        self._random = np.random.default_rng(seed)
        self._pool = np.tile((0.02 * self._random.standard_normal(POOL)).astype(ml_dtypes.bfloat16), 2)
        self._declared = {name: at.declared for _, _, at in self.layout for name in at.names}

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        shape, weight = self.tensors[name].shape, self._declared[name]
        if weight.use is Use.GAIN and not weight.offset:
            return np.ones(shape, self._pool.dtype)[start:stop]
        first = self._random.integers(POOL)
        return np.resize(self._pool[first : first + min(POOL, math.prod(shape))], shape)[start:stop]


def write_checkpoint(folder: Path, config: dict, seed: int = 0) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder, config, Generated(spec_from_config(config), seed))
    return folder


class Q4KM(jaxref.Source):
    """A checkpoint's shapes as random blocks, in the types that llama.cpp's Q4_K_M would give them."""

    def __init__(self, plain: jaxref.Source) -> None:
        self._plain, self.tensors = plain, dict(plain.tensors)
        for name, info in plain.tensors.items():
            if len(info.shape) == 2:
                finer = "embed" in name or (("v_proj" in name or "down_proj" in name) and int(name.split(".")[2]) % 2)
                kind = ("Q5_0", "Q8_0")[finer] if info.shape[1] % 256 else ("Q4_K", "Q6_K")[finer]
                size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
                self.tensors[name] = TensorInfo(info.shape, kind, math.prod(info.shape) // size * block_bytes)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        info = self.tensors[name]
        if len(info.shape) != 2:
            return self._plain.read(name, start, stop)
        block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[info.kind]][1]
        blocks = np.random.default_rng(len(name)).integers(0, 256, (info.nbytes // block_bytes, block_bytes), np.uint8)
        scales = blocks[:, -2:] if info.kind == "Q6_K" else blocks[:, : 4 if info.kind == "Q4_K" else 2]
        scales.view(np.float16)[:] = {"Q5_0": 2e-3, "Q8_0": 3e-4, "Q4_K": 5e-5, "Q6_K": 2e-5}[info.kind]
        return blocks.reshape(info.shape[0], -1)[start:stop]


def active_weights(spec: jaxref.Spec) -> float:
    """How many matrix entries one token is multiplied by."""
    total = float(spec.vocab * spec.width)
    for layer, block in enumerate(spec.blocks):
        for weight in spec.weights_of(layer).values():
            share = block.feed_forward.chosen / block.feed_forward.count if weight.sliced else 1
            total += weight.is_matrix * share * weight.size
    return total


def forward_operations(spec: jaxref.Spec, batch: int, time: int) -> float:
    """Floating-point operations in the projections and in the unmasked half of attention."""
    attention = sum(
        block.mixer.heads * block.mixer.head_dim for block in spec.blocks if isinstance(block.mixer, Attention)
    )
    return 2 * batch * time * (active_weights(spec) + attention * time)
