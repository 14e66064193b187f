import dataclasses
import io

import numpy as np
import pytest

import jaxref
from jaxref.boundary.figures import plus_or_minus
from jaxref.kernels import tiles as tuning
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.skill import Fingerprint, Skill
from tests.evaluation import tiny
from tests.evaluation.tiny import BOS, CONFORMANCE, TEXT, WINDOW, in_windows, oracle_losses, oracle_nll, result

TOKENS = list(TEXT.encode())


def evaluated(*arguments, stdin=b""):
    return result("eval", *arguments, "--window", WINDOW, stdin=stdin)


def close(value):
    return pytest.approx(value, rel=0, abs=1e-12)


def test_the_result_states_what_lies_behind_it(model, text):
    found = evaluated(model, text)
    assert found["nll"] == close(oracle_nll(TOKENS))
    assert found["perplexity"] == pytest.approx(np.exp(found["nll"]))
    expected = {
        "tokens": len(TOKENS) - 5,
        "protocol": "windows",
        "window": WINDOW,
        "stride": WINDOW,
        "bos_rule": "none",
    }
    expected |= {"special_tokens": "read as tokens", "model": str(model), "dtype": "float64", "normalised": []}
    assert found.items() >= expected.items()
    assert found["versions"]["jaxref"] == jaxref.__version__ and found["device"]
    printed = tiny.run("eval", model, text, "--window", WINDOW).out
    assert plus_or_minus(found["perplexity"], found["perplexity_stderr"]) in printed
    assert "windows of 40 tokens, stride 40, no BOS" in printed


@pytest.mark.parametrize("opening", ["", "<s>"])
def test_bos_opens_each_window_once(model_with_bos, opening):
    found = evaluated(model_with_bos, "-", stdin=(opening + TEXT).encode())
    losses = np.concatenate([oracle_losses([BOS, *window]) for window in in_windows(TOKENS, WINDOW - 1)])
    assert (found["tokens"], found["bos"], found["scored_bytes"]) == (len(TOKENS), BOS, len(TOKENS))
    assert found["nll"] == close(losses.mean())


def test_markers_are_tokens_under_windows_and_text_under_llama_cpp(model):
    data = b"a</s>" + bytes(TOKENS[: WINDOW - 6]) + b"\r\n"
    assert evaluated(model, "-", stdin=data)["nll"] == close(oracle_nll([97, 2, *TOKENS[: WINDOW - 6], 10]))
    found = evaluated(model, "-", "--protocol", "llama.cpp", stdin=data)
    assert (found["special_tokens"], found["normalised"]) == ("read as text", [])
    assert found["nll"] == close(oracle_losses(data[:-1])[WINDOW // 2 :].mean())
    assert "too short" in tiny.refusal("eval", model, "-", "--protocol", "llama.cpp", "--window", len(data), stdin=data)


def test_text_saved_on_windows_scores_as_the_clean_file_unless_raw(model, text):
    data = ("\ufeff" + TEXT.replace("\n", "\r\n")).encode()
    found = evaluated(model, "-", stdin=data.decode().encode("utf-16-le"))
    assert found | {"normalised": [], "files": None} == evaluated(model, text) | {"files": None}
    assert found["files"] == [{"file": "standard input", "format": "text", "encoding": "utf-16-le"}]
    assert len(found["normalised"]) == 3
    raw = evaluated(model, "-", "--raw", stdin=data)
    assert (raw["nll"], raw["normalised"]) == (close(oracle_nll(data)), [])


def test_token_ids_need_no_tokenizer():
    np.save(file := io.BytesIO(), np.array(TOKENS, np.uint16))
    found = evaluated(CONFORMANCE / "llama", "-", stdin=file.getvalue())
    assert (found["nll"], found["bits_per_byte"], found["bytes"]) == (close(oracle_nll(TOKENS)), None, None)


def test_max_windows_counts_over_all_the_documents(model, text):
    found = evaluated(model, text, text, text, "--max-windows", 6)
    assert (found["documents"], found["windows"], found["tokens"]) == (2, 6, len(TOKENS) - 5 + WINDOW - 1)
    assert found["bytes"] is None
    assert evaluated(model, text, text, "--max-windows", 5)["bytes"] == len(TOKENS)


@pytest.mark.parametrize("flags", [("--batch", 1), ("--batch", 5), ("--cache-budget", "100kB")])
def test_batches_and_budgets_change_nothing(model, text, flags):
    assert evaluated(model, text, *flags)["nll"] == close(oracle_nll(TOKENS))


def test_windows_longer_than_a_chunk_go_through_a_state(model, text, monkeypatch):
    monkeypatch.setattr(tuning, "CPU", dataclasses.replace(tuning.CPU, chunk=64))
    expected = np.concatenate([oracle_losses(window) for window in in_windows(TOKENS, 100)]).mean()
    assert result("eval", model, text, "--window", 100)["nll"] == close(expected)
    assert result("compare", model, model, text, "--window", 100)["b"]["nll"] == close(expected)


@pytest.mark.parametrize(
    ("case", "modes"), [("llama_q8_0", {"activations": "int8", "kv": "f16"}), ("qwen3_5", {"state": "bf16"})]
)
@pytest.mark.thorough
def test_the_breakdown_gives_each_rounding_as_the_reference_computes_it(tmp_path, case, modes):
    np.save(tmp_path / "ids.npy", tokens := TOKENS[:WINDOW])
    flags = [part for name, mode in modes.items() for part in (f"--{name}", mode)]
    found = evaluated(CONFORMANCE / case, tmp_path / "ids.npy", *flags, "--breakdown")
    costs = {cost["name"]: cost for cost in found["breakdown"]}
    assert list(costs) == ["exact", *modes, "all"]
    assert costs["exact"]["kl"] == 0 and all(costs[name]["kl"] > 0 for name in modes)
    assert len({cost["nll"] for name, cost in costs.items() if name != "all"}) == 1 + len(modes)

    reference = jaxref.Reference.load(CONFORMANCE / case).with_activations(found["activations"])
    reference = reference.with_kv_storage(found["kv"]).with_state_storage(found["state"])
    expected = -tiny.log_softmax(reference.step_every(tokens[:-1]))[np.arange(WINDOW - 1), tokens[1:]].mean()
    assert costs["all"]["nll"] == found["nll"] == close(expected)
    assert evaluated(CONFORMANCE / case, tmp_path / "ids.npy", *flags)["nll"] == close(expected)


def test_every_command_takes_a_skill(model, text, tmp_path):
    mask = {"0.mask": np.arange(80) % 2 == 0}
    Skill(Fingerprint.of(open_checkpoint(model)), mask).write(tmp_path / "skill")
    skill, short = ("--skill", tmp_path / "skill"), bytes(TOKENS[:WINDOW])
    found = evaluated(model, "-", *skill, stdin=short)
    assert found["skill"] == str(skill[1]) and abs(found["nll"] - oracle_nll(short)) > 1e-3

    result("logits", model, "-", "--out", tmp_path / "logits.npz", *skill, stdin=short)
    with np.load(tmp_path / "logits.npz") as dump:
        logits = dump["logits"]
    assert -tiny.log_softmax(logits)[np.arange(WINDOW - 1), list(short[1:])].mean() == close(found["nll"])
    first = result("generate", model, "-", "--max-tokens", 1, "--margins", *skill, stdin=short)
    assert first["margins"] == close(np.diff(np.sort(logits[-1])[-2:]).tolist())
    assert result("grads", model, "-", "--out", tmp_path / "grads", *skill, stdin=short)["loss"] == close(found["nll"])
    assert result("compare", model, model, "-", "--window", WINDOW, *skill, stdin=short)["b"]["nll"] == close(
        found["nll"]
    )
    assert result("compare", model, model, "--weights", "--a-skill", skill[1])["identical"] == 18
    assert "another base" in tiny.refusal("inspect", CONFORMANCE / "qwen3_moe", *skill)


@pytest.mark.thorough
def test_compound_modes_serve_eval_and_compare(model, text):
    modes = "--activations", "fp8_g16", "--kv", "int8_head,uint4_g8+from:20"
    rounded, exact = evaluated(model, text, *modes), evaluated(model, text)
    assert (rounded["activations"], rounded["kv"]) == modes[1::2] and rounded["nll"] != exact["nll"]
    assert result("compare", model, model, text, "--window", WINDOW, *modes)["kl"] > 0
    assert "kv must be one of" in tiny.refusal("eval", model, text, "--kv", "q8_0,q3")
