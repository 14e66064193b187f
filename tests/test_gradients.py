import dataclasses

import jax
import numpy as np
import pytest

import jaxref
from tests.cases import assert_close, cases_of, checkpoint, for_each, random_tokens
from tests.tiny import model_of, random_tensors

TOKENS = random_tokens(30)
# One case of each family, and each format and quantised type for the families that differ there.
CASES = {
    (
        case["family"],
        case["format"] if case["family"] in ("qwen3_5", "deepseek_v3") else "",
        "quantised" in case["features"],
    ): case
    for case in reversed(cases_of("conformance"))
}


@for_each(list(CASES.values()), usual=("llama", "llama_q8_0"))
def test_a_central_difference_agrees_for_every_tensor(case):
    spec, source = jaxref.open(case["checkpoint"])
    gradients = jaxref.grads(jaxref.load(case["checkpoint"]), TOKENS)
    tensors = {name: source.values(name) if name in gradients else source.read(name) for name in source.tensors}
    constants = {name for name in tensors if "rope_f" in name or tensors[name].dtype == np.int64}
    assert set(gradients) == set(tensors) - constants

    def loss(name, shift):
        model = jaxref.Model.from_source(spec, jaxref.MemorySource(tensors | {name: tensors[name] + shift}))
        with jax.enable_x64(True):
            return float(jaxref.loss(model, TOKENS))

    random, step = np.random.default_rng(0), 1e-6
    for name, gradient in gradients.items():
        assert gradient.dtype == np.float64 and gradient.shape == tensors[name].shape
        direction = random.normal(size=gradient.shape) / np.sqrt(gradient.size)
        slope = (loss(name, step * direction) - loss(name, -step * direction)) / (2 * step)
        assert slope == pytest.approx((gradient * direction).sum(), rel=1e-6, abs=2e-8), name


def test_selection_and_recomputation_change_no_value():
    model = model_of("llama")
    everything = jaxref.grads(model, TOKENS)
    jax.tree.map(
        lambda found, wanted: assert_close(found, wanted, 0), jaxref.grads(model, TOKENS, budget=0), everything
    )
    some = jaxref.grads(model, TOKENS, ["*.1.mlp.up_proj.weight", "model.norm.weight"])
    assert set(some) == {"model.layers.1.mlp.up_proj.weight", "model.norm.weight"}
    for name, gradient in some.items():
        assert_close(gradient, everything[name])
    with pytest.raises(jaxref.InputError, match="no tensor matches 'mlp'"):
        jaxref.grads(model, TOKENS, "mlp")


def test_a_mask_chooses_the_targets():
    model = model_of("llama")
    masked = jaxref.grads(model, TOKENS, mask=np.arange(30) < 20)
    jax.tree.map(assert_close, masked, jaxref.grads(model, TOKENS[:20]))
    with pytest.raises(jaxref.InputError, match=r"\(29,\).*\(30,\)"):
        jaxref.grads(model, TOKENS, mask=np.ones(29))
    with pytest.raises(jaxref.InputError, match="count some token"):
        jaxref.grads(model, TOKENS, mask=np.arange(30) == 0)
    with pytest.raises(jaxref.InputError, match="at least 2 tokens"):
        jaxref.grads(model, [1])


@pytest.mark.parametrize(("gate", "gate_rows"), [("channel", 16), ("head", 1)])
def test_attn_grads_are_the_checkpoints_rows_with_the_gate_taken_out(gate, gate_rows):
    spec = jaxref.open(checkpoint("qwen3_5"))[0]
    mixer = spec.blocks[3].mixer
    mixer = dataclasses.replace(mixer, gate=dataclasses.replace(mixer.gate, per=gate))
    block = spec.blocks[3].changed("mixer", layer=mixer)
    spec = dataclasses.replace(spec, blocks=(spec.blocks[0], block))
    model = jaxref.Model.from_source(spec, jaxref.MemorySource(random_tensors(spec)))
    named = {name.split(".")[-2]: values for name, values in jaxref.grads(model, TOKENS, "*.1.*").items()}
    ((layer, found),) = jaxref.attn_grads(model, TOKENS).items()
    by_head = named["q_proj"].reshape(4, 16 + gate_rows, 64)
    wqkv = np.concatenate([by_head[:, :16].reshape(-1, 64), named["k_proj"], named["v_proj"]])
    gproj = by_head[:, 16:].reshape(-1, 64)
    assert layer == 1 and gproj.any()
    expected = jaxref.AttnGrads(
        wqkv, named["o_proj"], gproj, named["input_layernorm"], named["post_attention_layernorm"]
    )
    jax.tree.map(assert_close, found, expected)
    assert_close((found + found).wo, 2 * expected.wo)


def test_attn_grads_without_a_gate_and_with_latent_attention():
    assert [each.gproj for each in jaxref.attn_grads(model_of("llama"), TOKENS).values()] == [None, None]
    with pytest.raises(jaxref.UnsupportedError, match=r"use jaxref\.grads"):
        jaxref.attn_grads(model_of("deepseek_v3"), TOKENS)
