"""Golden files, and the ids that reach every feature."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import jaxref
from jaxref.diagnosis.golden import making
from tests.cases import DATA, checkpoint
from tests.diagnosis.engines import golden_shares, with_part
from tests.evaluation.tiny import refusal, result, run
from tests.tiny import model_of

SAMPLE = DATA / "formats" / "golden-1.safetensors"


def engine(model, tokens, **given):
    state = jaxref.init_state(model.spec, capacity=128, dtype=np.float32)
    out = jaxref.forward(model, state, tokens[None], residuals=True, **given)
    return {"logits": np.asarray(out.logits)[0], "layers": np.asarray(out.residuals)[:, 0]}


def written(folder, name, *flags, precision="f32"):
    path = folder / "golden.safetensors"
    return result("golden", checkpoint(name), "--precision", precision, "--out", path, *flags), load_file(path)


def metadata_of(path):
    with safe_open(path, "np") as file:
        return file.metadata()


def test_the_kept_sample_still_judges_an_engine_and_has_todays_layout(tmp_path):
    model, kept = model_of("mistral"), load_file(SAMPLE)
    _, new = written(tmp_path, "mistral", "--layers", "--length", len(kept["tokens"]))
    assert metadata_of(SAMPLE).items() <= metadata_of(tmp_path / "golden.safetensors").items()
    assert {name: (each.shape, each.dtype) for name, each in kept.items()} == {
        name: (each.shape, each.dtype) for name, each in new.items()
    }
    window, faulty = model.spec.blocks[1].mixer.window, with_part(model, 1, "mixer", window=None)
    for golden in (kept, new):
        sound, wrong = (engine(each, golden["tokens"]) for each in (model, faulty))
        assert 0.02 < max(golden_shares(golden, **sound).max(axis=1)) <= 1
        failed = golden_shares(golden, **wrong) > 1
        assert not failed[1].any() and failed[0].argmax() == failed[2].argmax() == window


def test_the_text_avoids_near_ties_and_meets_every_expert(tmp_path):
    model, (said, golden) = model_of("qwen3_moe"), written(tmp_path, "qwen3_moe", "--length", 32, precision="f16")
    assert said["not_exercised"] == [] and said["near_ties"] <= 3
    layer, router = next(iter(model.spec.routers.items()))
    name, state = f"{layer}.ffn.merit", jaxref.init_state(model.spec, capacity=128, dtype=np.float32)
    merits = np.sort(jaxref.forward(model, state, golden["tokens"][None], capture=name).captured[name][0])
    chosen = router.axes[-1][1]
    assert (merits[:, -chosen] - merits[:, -chosen - 1]).min() > 1e-4
    assert golden_shares(golden, engine(model, golden["tokens"])["logits"]).max() <= 1


def test_a_limit_allows_for_a_tie_that_was_not_avoided(tmp_path, monkeypatch):
    monkeypatch.setattr(making, "clear_of_ties", lambda executor, tokens, *_: tokens)
    said, golden = written(tmp_path, "qwen3_moe", "--length", 32, precision="bf16")
    model, tokens = model_of("qwen3_moe"), golden["tokens"]
    reference = jaxref.Reference.load(checkpoint("qwen3_moe"))
    reference.step(tokens)
    call = reference.closest_routing()
    assert said["near_ties"] and golden["limit"][call.position] > golden["limit"].min()
    assert golden_shares(golden, engine(model, tokens)["logits"]).max() <= 1


@pytest.mark.parametrize("name", ["mistral", "phi3", "llama4"])
def test_a_prompt_reaches_what_a_short_one_does_not(name):
    assert result("prompt", checkpoint(name))["not_exercised"] == []
    assert result("prompt", checkpoint(name), "--length", 1)["not_exercised"]


def test_a_prompt_is_printed_or_saved_and_check_agrees_that_it_reaches_everything(tmp_path):
    run("prompt", checkpoint("qwen3_moe"), "--out", tmp_path / "ids.npy")
    model, tokens = model_of("qwen3_moe"), np.load(tmp_path / "ids.npy")
    assert run("prompt", checkpoint("qwen3_moe")).out.split() == list(map(str, tokens))
    assert jaxref.check(model, tokens, engine(model, tokens)["logits"], precision="f32").not_exercised == ()


def test_a_file_that_would_be_huge_or_could_not_fail_is_refused(tmp_path, monkeypatch):
    command = "golden", checkpoint("mistral"), "--precision", "f32", "--out"
    assert "suffix" in refusal(*command, tmp_path / "golden.npz")
    assert "--length" in refusal(*command, tmp_path / "golden.safetensors", "--length", 1 << 20)
    monkeypatch.setattr(making, "row_sizes", lambda floor: np.ones(len(floor)))
    assert "a wrong engine would pass" in refusal(*command, tmp_path / "golden.safetensors", "--length", 16, "--layers")
    assert not list(tmp_path.iterdir())
