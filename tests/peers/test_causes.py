"""Faults that are planted in transformers get their own cause, and those that have no name get none."""

import pytest
import torch

import jaxref
from tests.cases import checkpoint
from tests.peers import planted, transformers_runs
from tests.peers.planted import KEYS, QUERIES, TOKENS, cached_as, masked, outputs, rope, stale, weights

# The checkpoint, the precision, the fault, its cause, and words of the explanation.
FAULTS = {
    "matrix": ("llama", "bf16", weights("1.mlp.gate_proj.weight", lambda w: 1.25 * w), "scale", "gate matrix is 1.2"),
    "logits": ("llama", "f32", outputs("lm_head", lambda y: y * 1.0001), "scale", "1.0001"),
    "embedding": ("granitemoe", "f16", outputs("embed_tokens", lambda y: y / 3), "scale", "embedding is 0.33"),
    "expert": ("qwen3_moe", "f16", weights("1.mlp.experts.down_proj", planted.one_scaled(3, 0.5)), "scale", "expert 3"),
    "queries": ("llama", "bf16", outputs("q_proj", lambda y: y * 0.75), "attention_scale", "0.75"),
    "gate": ("llama", "bf16", planted.gate_for_up, "swap", "gate and up"),
    "experts": ("qwen3_moe", "bf16", weights("0.mlp.experts.down_proj", planted.exchanged(1, 4)), "swap", "1 and 4"),
    "chunk": ("llama", "bf16", masked(24, lambda sees: sees & (KEYS >= 24)), "mask", "24"),
    "hole": ("llama", "f16", masked(40, lambda sees: sees & ((KEYS < 11) | (KEYS > 19)), 1), "mask", "11 to 19"),
    "future": ("llama", "bf16", masked(32, lambda sees: sees | (KEYS < 48)), "mask", "up to position 47"),
    "own key": ("deepseek_v3", "f16", masked(50, lambda sees: sees & (KEYS != QUERIES)), "mask", "their own key"),
    "page": ("deepseek_v3", "bf16", stale(32, 0, 16), "cache_rows", "from position 32"),
    "prefix": ("llama", "f16", stale(20, 0, 20), "cache_rows", "from position 20"),
    "row": ("llama", "f32", stale(30, 29, 30, layer=1), "cache_rows", "position 29"),
    "unwritten": ("llama", "bf16", stale(40, 32, 40, share=0), "cache_rows", "zeros for positions 32 to 39"),
    "offset": ("llama", "bf16", rope(lambda at, turns: (at + 7 * (at >= 32)) * turns), "position_offset", "7 too high"),
    "yarn": ("gpt_oss", "bf16", planted.unscaled_rope, "rope_scaling", "ignored"),
    "longrope": ("phi3", "bf16", planted.short_factors, "rope_scaling", "short factors"),
    "overflow": ("qwen3_moe", "f16", planted.overflowing(80), "overflow", "beyond 3."),
    "angles": ("llama", "f16", rope(lambda at, turns: (at * turns).bfloat16()), "precision", "angles are rounded"),
    "gains": ("gemma2", "f32", planted.gains_in_bfloat16, "precision", "every norm is rounded to bfloat16"),
    "fp8 cache": ("llama", "f16", cached_as(0, lambda x: x.to(torch.float8_e4m3fn).half()), "precision", 'kv="fp8"'),
    "decoding": ("llama", "f32", cached_as(40, planted.int8_by_head), "precision", "int8_head+from:40"),
    "truncation": ("llama", "bf16", cached_as(0, planted.cut_to_fp8), "precision", "truncated to float8_e4m3fn"),
    "norm shards": ("minimax_m2", "bf16", planted.norms_by_shard(2), "shards", "each of 2 shards"),
    "merge": ("llama", "bf16", planted.merged(24, KEYS // 4 % 2, 1.4427), "shards", "in base 2"),
    "fused": ("llama", "bf16", planted.interleaved_by_key_head, "layout", "value are read as if interleaved"),
    # Each of these resembles a fault that has a name.
    "far offset": ("llama", "bf16", rope(lambda at, turns: (at + 23 * (at >= 32)) * turns), None, "None of"),
    "farther": ("llama", "bf16", rope(lambda at, turns: (at + 45 * (at >= 32)) * turns), None, "None of"),
    "late window": ("llama", "bf16", masked(32, lambda sees: sees & (QUERIES - KEYS < 10)), None, "None of"),
    "odd keys": ("llama", "bf16", masked(32, lambda sees: sees & ((KEYS % 2 == 0) | (KEYS >= 32))), None, "None of"),
    "noise": ("llama", "f32", outputs("up_proj", lambda y: y + 1e-3 * (999 * y).sin()), None, "as large as"),
}


def dump_of(name, patch):
    folder, precision, plant, *_ = FAULTS[name]
    engine = transformers_runs.load(checkpoint(folder), precision, "eager")
    engine.set_experts_implementation("eager")  # the grouped one refuses some tiny shapes
    plant(engine, patch)
    return transformers_runs.dump(engine, TOKENS)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault(name, monkeypatch, quick_compiling):
    folder, precision, _, cause, words = FAULTS[name]
    logits, states = dump_of(name, monkeypatch)
    for layers in (states, None):
        report = jaxref.check(jaxref.load(checkpoint(folder)), TOKENS, logits, layers, precision=precision)
        assert (report.verdict, report.cause) == ("fault", cause) and words in report.explanation, report
