import jax
import numpy as np
import pytest

import jaxref
from jaxref import lora
from tests.training.cases import LLAMA, MODELS

TOKENS = np.random.default_rng(0).integers(3, 256, (3, 16))
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def trained(model, pattern="*", seed=0):
    """Values that float32 holds, as an adapter's files do."""
    random, factors = np.random.default_rng(seed), lora.init(model, KEY, pattern, rank=2)
    return {name: random.normal(0, 0.1, each.shape).astype("f4").astype("f8") for name, each in factors.items()}


def test_new_factors_change_nothing_and_do_not_depend_on_the_pattern():
    model = jaxref.load(LLAMA)
    every, some = lora.init(model, KEY, rank=2), lora.init(model, KEY, ["1.query", "*.v_proj.*"], rank=2)
    assert len(every) == 2 * 7 * 2 and {name[:-3] for name in some if name.endswith(".up")} == {
        "1.query", "0.value", "1.value",
    }  # fmt: skip
    np.testing.assert_array_equal(every["1.query.down"], some["1.query.down"])
    assert (every["0.query.down"] != every["1.query.down"]).all() and 0.1 < every["0.key.down"].max() < 1 / 8
    np.testing.assert_allclose(jaxref.loss(lora.apply(model, every), TOKENS), jaxref.loss(model, TOKENS), rtol=1e-14)


def test_factors_add_up_unmerged_and_have_the_gradient_of_the_merged_weights():
    model = jaxref.load(LLAMA)
    first, second = trained(model, "1.gate"), trained(model, "1.gate", seed=1)

    def unmerged(factors):
        return jaxref.loss(lora.apply(lora.apply(model, first), factors, 2.0), TOKENS)

    def merged(factors):
        terms = (each["1.gate.up"] @ each["1.gate.down"] for each in (first, factors, factors))
        return jaxref.loss(model.with_parameters({"1.gate": model.parameters("1.gate")["1.gate"] + sum(terms)}), TOKENS)

    found, expected = (jax.tree.leaves(jax.jit(jax.value_and_grad(each))(second)) for each in (unmerged, merged))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)
    assert lora.apply(model, first).blocks[1]["gate"].data is model.blocks[1]["gate"].data


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("llama_q8_0", "*"),
        ("phi3", "0.key"),
        ("qwen3_moe", "*.expert_gate"),
        ("gpt_oss", "*"),
        ("qwen3_5/model.gguf", "*"),
    ],
)
def test_a_saved_adapter_loads_with_the_same_weights(case, pattern, tmp_path):
    model = jaxref.load(MODELS / case)
    adapted = lora.apply(model, trained(model, pattern), 2.0)
    lora.save(adapted, tmp_path)
    found = jaxref.load(MODELS / case, adapter=tmp_path).parameters()
    for name, values in adapted.parameters().items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=1e-14)


def test_what_does_not_fit_is_refused(tmp_path):
    model = jaxref.load(LLAMA)
    factors = trained(model, "0.key")
    lora.save(lora.apply(model, factors), tmp_path / "first")
    for call, message in [
        (lambda: lora.init(model, KEY, ["*.key", "embedding"]), "'embedding' matches no projection"),
        (lambda: lora.init(model, KEY, rank=0), "rank must be"),
        (lambda: lora.init(model, 0), "needs one key"),
        (lambda: lora.init(LLAMA, KEY), "needs a Model"),
        (lambda: lora.apply(model, {"0.key.up": factors["0.key.up"]}), "'0.key.up' is not one of a pair"),
        (lambda: lora.apply(model, {name.replace("key", "query"): each for name, each in factors.items()}), "not fit"),
        (lambda: lora.save(model, tmp_path / "out"), "no factors"),
        (lambda: lora.save(lora.apply(model, factors, np.inf), tmp_path / "out"), "not finite"),
        (lambda: lora.save(jaxref.load(LLAMA, adapter=tmp_path / "first"), tmp_path / "out"), "their base lacks"),
        (lambda: lora.save(lora.apply(model, factors), tmp_path / "first"), "not an empty folder"),
    ]:
        with pytest.raises(jaxref.JaxrefError, match=message):
            call()
    assert not (tmp_path / "out").exists()
