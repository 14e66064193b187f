"""The roundings that a checkpoint asks for, against NumPy's own narrow types."""

import json
from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxref
from jaxref.checkpoint.folders import LocalFolder
from jaxref.checkpoint.safetensors_file import open_safetensors
from jaxref.hooks.scaled_roundings import scaled
from jaxref.loading.checkpoint import Checkpoint
from jaxref.weights.schemes import Scale, Scheme, Unhandled
from tests.cases import assert_close, checkpoint, random_tokens
from tests.checkpoint.test_scaled_tensors import fp8_twins
from tests.checkpoint.tiny import altered_folder
from tests.quantised import writers
from tests.quantised.writers import FORMATS, FP8, ct, twins

LAYER = "model.layers.0."
LARGEST = {"INT8": 127, "E4M3": 448, "E2M1": 6}
TOKENS = random_tokens(8)


def narrow(quotient, codes):
    if codes == "INT8":
        return np.clip(np.rint(quotient), -128, 127)
    dtype = ml_dtypes.float8_e4m3fn if codes == "E4M3" else ml_dtypes.float4_e2m1fn
    return np.clip(quotient, -LARGEST[codes], LARGEST[codes]).astype(dtype).astype(np.float32)


def rounded(scheme, stored, rows):
    rows, largest = np.float32(rows), np.float32(LARGEST[scheme.codes])
    groups = np.split(rows, range(scheme.group or rows.shape[-1], rows.shape[-1], scheme.group or 1), axis=-1)
    peak = np.concatenate([np.broadcast_to(np.abs(g).max(-1, keepdims=True), g.shape) for g in groups], axis=-1)
    fraction, exponent = np.frexp(peak)
    scale = {
        Scale.STORED: stored,
        Scale.LARGEST: np.minimum(peak, np.float32(scheme.ceiling)) / largest,
        Scale.HALF_RANGE: peak / np.float32(127.5),
        Scale.POWER_ABOVE: np.float32(2 ** np.ceil(np.log2(np.float64(np.maximum(peak, 1e-4) / largest)))),
        Scale.MICROSCALING: np.float32(2.0 ** (exponent - 3 + (fraction >= 0.875))),
        Scale.TWO_LEVELS: narrow(stored * (peak / largest), "E4M3") / stored,
    }[scheme.scale]
    return narrow(rows / np.where(scale == 0, np.float32(1), scale), scheme.codes).astype(np.float64) * scale


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("INT8", Scale.HALF_RANGE),
        Scheme("INT8", Scale.STORED),
        Scheme("E4M3", Scale.LARGEST, ceiling=12.0),
        Scheme("E4M3", Scale.POWER_ABOVE, 40),
        Scheme("E2M1", Scale.MICROSCALING, 32),
        Scheme("E2M1", Scale.TWO_LEVELS, 16),
    ],
    ids=str,
)
@pytest.mark.optimised
def test_a_scheme_follows_its_formula_bit_for_bit(scheme):
    random, stored = np.random.default_rng(0), np.float32([0.73])
    rows = random.normal(size=(300, 96)) * np.exp(3 * random.normal(size=(300, 1)))
    rows[0], rows[1] = 0, np.arange(-48, 48) / 8  # zeros, and ties
    with jax.enable_x64(True):
        found = jax.jit(lambda stored, rows: scaled(scheme, stored, rows, lambda word: None).values)(stored, rows)
    np.testing.assert_array_equal(found, rounded(scheme, stored, rows))


def test_each_expert_and_the_cache_round_under_their_own_stored_scales(tmp_path):
    cache = {f"{LAYER}self_attn.{letter}_scale": np.float32([scale]) for letter, scale in (("k", 0.013), ("v", 0.021))}
    config = ct(FP8, FP8, kv_cache_scheme=FP8)
    packed, plain = twins(tmp_path, "qwen3_moe", config, writers.PER_TENSOR, only=".experts.", changes=cache)
    stored, weights = open_safetensors(LocalFolder(packed)), load_file(plain / "model.safetensors")
    static, exact = partial(rounded, Scheme("E4M3", Scale.STORED)), jaxref.Reference.load(packed)
    reference, settings = exact.with_activations("checkpoint").with_kv_storage("checkpoint"), exact.spec.blocks[0]
    assert len(exact.spec.notes) == 2 and all("'checkpoint'" in note for note in exact.spec.notes)

    def norm(x, name):
        return x / np.sqrt(np.mean(x * x) + settings.norm.epsilon) * weights[f"{name}.weight"]

    def through(x, name):
        return weights[f"{name}.weight"] @ (static(stored.read(f"{name}.input_scale"), x) if "experts" in name else x)

    # The first token attends to itself alone, so its keys and the rope do not count.
    x = weights["model.embed_tokens.weight"][TOKENS[0]]
    value = static(np.float32(0.021), through(norm(x, f"{LAYER}input_layernorm"), f"{LAYER}self_attn.v_proj"))
    heads = value.reshape(settings.mixer.key_heads, -1).repeat(settings.mixer.heads // settings.mixer.key_heads, 0)
    x = x + through(heads.ravel(), f"{LAYER}self_attn.o_proj")
    normed = norm(x, f"{LAYER}post_attention_layernorm")
    scores = np.exp(through(normed, f"{LAYER}mlp.gate"))
    for expert in (best := np.argsort(-scores)[: settings.feed_forward.chosen]):
        gate, down, up = (f"{LAYER}mlp.experts.{expert}.{role}_proj" for role in ("gate", "down", "up"))
        hidden = through(normed, gate) / (1 + np.exp(-through(normed, gate))) * through(normed, up)
        x = x + scores[expert] / scores[best].sum() * through(hidden, down)
    logits = reference.step_every(TOKENS)
    assert_close(logits[0], through(norm(x, "model.norm"), "lm_head"))

    for site in ("ffn_in", "key"):
        flipped = reference.with_cache_budget(1)
        flipped.flip(jaxref.RoundingCall(0, site, 5, 3, 0))
        moved = np.abs(flipped.step_every(TOKENS) - logits).max(axis=-1) > 1e-11
        assert moved.argmax() == 5


def with_cache_scales(folder, layers, quantization=None, more=None):
    scales = {f"model.layers.{at}.self_attn.{kv}_proj.{kv}_scale": np.float32(0.02) for at in layers for kv in "kv"}
    return altered_folder(folder, "llama", {"quantization_config": quantization}, scales | (more or {}))


def cache_asks(folder):
    spec, source = jaxref.open(folder)
    return [block["key"].asks(source).cache for block in Checkpoint.of(spec, source).layout.blocks]


def test_modelopt_may_quantise_only_the_cache(tmp_path):
    static, config = Scheme("E4M3", Scale.STORED), {"quant_method": "modelopt", "ignore": []}
    config["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    whole, beside = with_cache_scales(tmp_path / "whole", (0, 1), config), with_cache_scales(tmp_path / "old", (0, 1))
    settings = {"quant_algo": None, "kv_cache_quant_algo": "FP8", "quantized_layers": {}}
    (beside / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert cache_asks(whole) == cache_asks(beside) == [static, static]

    plain, reference = jaxref.Reference.load(checkpoint("llama")), jaxref.Reference.load(whole)
    assert_close(reference.step_every(TOKENS), plain.step_every(TOKENS), 0)
    (rounding := reference.with_kv_storage("checkpoint")).step_every(TOKENS)
    assert_close(rounding.cached(0)[1], rounded(static, np.float32(0.02), plain.cached(0)[1]))

    listed = {"kv_cache_quantized_layers": {f"{LAYER}self_attn": {"quant_algo": "FP8"}}, "kv_cache_schema_version": 1}
    assert cache_asks(with_cache_scales(tmp_path / "some", (0,), config | listed)) == [static, None]
    biased = with_cache_scales(tmp_path / "biased", (0, 1), config, {f"{LAYER}self_attn.k_proj.k_bias": np.ones(32)})
    assert isinstance(cache_asks(biased)[0], Unhandled)


def test_check_says_when_a_dump_is_judged_without_the_roundings(tmp_path):
    model = jaxref.load(twins(tmp_path, "mistral", *FORMATS["ct nvfp4"], only="down_proj")[0])
    logits = np.full((len(TOKENS), model.spec.vocab), np.nan)  # it is a fault before anything is run
    for mode, notes in (("exact", 1), ("checkpoint", 0)):
        report = jaxref.check(model, TOKENS, logits, precision="f32", activations=mode, cause=False)
        assert sum("--activations checkpoint" in note for note in report.notes) == notes


def test_block_scaled_fp8_asks_for_groups_and_says_so(tmp_path):
    spec, source = jaxref.open(fp8_twins(tmp_path, "llama", [8, 16])[0])
    assert Checkpoint.of(spec, source).layout.blocks[0]["up"].asks(source).operand == Scheme("E4M3", Scale.LARGEST, 16)
    assert "round its activations" in spec.notes[0]


def test_a_rounding_that_is_not_declared_or_not_handled_is_refused(tmp_path):
    refusals = {
        checkpoint("llama_q8_0/model.gguf"): "Q8_0",
        twins(tmp_path, "mistral", *FORMATS["bnb int8"])[0]: "llm_int8_threshold",
    }
    for path, named in refusals.items():
        with pytest.raises(jaxref.UnsupportedError, match=named):
            jaxref.Reference.load(path).with_activations("checkpoint").step_every(TOKENS)
