"""An engine may change a checkpoint's scales as vLLM does, and the report says when its verdict rests on that."""

import numpy as np
import pytest
from scipy.special import log_softmax

import jaxref
from tests.diagnosis.engines import TOKENS
from tests.quantised.writers import E4M3, FP8, PER_TENSOR, ct, twins

pytestmark = pytest.mark.usefixtures("x64")
BLOCK = 32


def logits_of(folder):
    return jaxref.Reference.load(folder).with_activations("checkpoint").step_every(TOKENS)


def checked(folder, logits=None, **given):
    return jaxref.check(
        jaxref.load(folder), TOKENS, logits, precision="f32", activations="checkpoint", cause=False, **given
    )


def in_blocks(folder, *, powers_of_two=False, factor=1):
    def rounded(values, scales):
        codes = (values / np.kron(scales, np.ones((BLOCK, BLOCK)))[: len(values)]).astype(E4M3)
        return codes, codes.astype(float) * np.kron(scales, np.ones((BLOCK, BLOCK)))[: len(values)]

    def write(random, shape):
        values = random.normal(0, 0.1, shape)
        scales = np.float32(random.uniform(0.6, 1.2, (-(-shape[0] // BLOCK), shape[1] // BLOCK)) / 448)
        codes, values = rounded(values, scales)
        if powers_of_two:
            codes, values = rounded(values, scales := 2 ** np.ceil(np.log2(scales)))
        return {"weight": codes, "weight_scale_inv": scales * np.float32(factor)}, values

    config = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]} | (
        {"scale_fmt": "ue8m0"} if powers_of_two else {}
    )
    return twins(folder, "llama", config, write, only=".layers.")[0]


def test_block_weights_may_be_rounded_again_to_powers_of_two(tmp_path):
    model, logits = in_blocks(tmp_path / "model"), logits_of(in_blocks(tmp_path / "engine", powers_of_two=True))
    values = log_softmax(logits, axis=-1)[np.arange(len(TOKENS) - 1), TOKENS[1:]]
    for report in (checked(model, logits), checked(model, log_probs=values)):
        assert report.verdict != "fault"
        assert any("powers of two" in note for note in report.notes)
    faithful = checked(model, logits_of(model))
    assert faithful.verdict == "rounding" and not any("powers of two" in note for note in faithful.notes)
    assert checked(model, logits_of(in_blocks(tmp_path / "wrong", powers_of_two=True, factor=1.2))).verdict == "fault"


@pytest.mark.thorough
def test_experts_may_share_their_largest_activation_scale(tmp_path):
    def with_wide_scales(name, experts):
        names = (f"model.layers.0.mlp.experts.{at}.{role}_proj" for at in experts for role in ("gate", "up", "down"))
        changes = {f"{each}.input_scale": np.float32(200) for each in names}
        return twins(tmp_path / name, "qwen3_moe", ct(FP8, FP8), PER_TENSOR, only=".experts.", changes=changes)[0]

    model = with_wide_scales("model", [0])
    experts = jaxref.load(model).spec.routers[0].experts
    report = checked(model, logits_of(with_wide_scales("engine", range(experts))))
    assert report.verdict == "rounding" and any("all experts" in note for note in report.notes)
    faithful = checked(model, logits_of(model))
    assert faithful.verdict == "rounding" and not any("all experts" in note for note in faithful.notes)
