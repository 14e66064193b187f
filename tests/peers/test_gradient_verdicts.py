"""`check_grads` on transformers' gradients, sound and with planted faults."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import jaxref
from tests.cases import checkpoint, random_tokens
from tests.peers import smollm2

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
TOKENS = random_tokens(1, 48)


def gradients(folder, precision, plant=lambda engine: None):
    engine = AutoModelForCausalLM.from_pretrained(folder, dtype=TYPES[precision], experts_implementation="eager")
    engine.model.embed_tokens.padding_idx = None  # torch would leave that token's row out
    plant(engine)
    engine(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
    return {name: weight.grad for name, weight in engine.named_parameters()}


def checked(folder, precision, grads):
    return jaxref.check_grads(jaxref.load(folder), TOKENS, grads, precision=precision)


@pytest.mark.parametrize("precision", TYPES)
def test_smollm2s_sound_gradients_pass(precision):
    report = checked(smollm2.folder(), precision, gradients(smollm2.folder(), precision))
    assert report.verdict == "rounding", report


def test_a_tied_heads_missing_share_is_named():
    def untie(engine):
        engine.lm_head.forward = lambda x: x @ engine.lm_head.weight.detach().T

    report = checked(checkpoint("gemma3"), "bf16", gradients(checkpoint("gemma3"), "bf16", untie))
    assert (report.faulty_tensors, report.first_layer) == (["model.embed_tokens.weight"], None)
    assert report.cause == "missing_path" and "tied head's" in report.explanation


def test_a_norm_whose_variance_is_taken_as_a_constant_is_named():
    def detach(engine):
        norm = engine.model.layers[1].post_attention_layernorm
        norm.forward = lambda x: norm.weight * x * (x.pow(2).mean(-1, True).detach() + norm.variance_epsilon).rsqrt()

    report = checked(checkpoint("llama"), "f32", gradients(checkpoint("llama"), "f32", detach))
    assert (report.first_layer, report.cause) == (1, "missing_path") and "1.ffn.norm.variance" in report.explanation


def test_attn_grads_are_judged_by_their_parts():
    grads = jaxref.attn_grads(jaxref.load(checkpoint("llama")), TOKENS[0])
    grads[0].wqkv[-1] *= np.float32(1.01)
    assert checked(checkpoint("llama"), "f32", grads).faulty_tensors == ["0.wqkv.value"]


def test_a_mixtures_routes_are_allowed_for_and_its_faults_still_show():
    folder = checkpoint("qwen3_moe")
    grads = {name: x for name, x in gradients(folder, "bf16").items() if ".experts." not in name}
    report = checked(folder, "bf16", grads)
    assert report.verdict == "rounding", report
    name = "model.layers.0.self_attn.o_proj.weight"
    assert checked(folder, "bf16", grads | {name: 1.2 * grads[name]}).faulty_tensors == [name]
