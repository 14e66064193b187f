"""`logits`, `generate`, `inspect` and `grads`."""

import dataclasses
import json

import numpy as np
import pytest
from safetensors import safe_open

from jaxref.kernels import tiles as tuning
from jaxref.loading.opening import open_checkpoint
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from jaxref.running.reader import Reader
from tests.evaluation import tiny
from tests.evaluation.tiny import BOS, CONFORMANCE, TEXT, oracle_logits, result

PROMPT = TEXT[:20]
NORMS = "*norm.weight"


def arrays(path):
    with np.load(path) as stored:
        return dict(stored)


def gradients(path):
    with safe_open(path, "numpy") as stored:
        return stored.metadata(), {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118


def test_logits_are_written_as_in_the_kept_file_of_version_1(model_with_bos, tmp_path):
    result("logits", model_with_bos, "-", "--out", tmp_path / "out", "--layers", stdin=PROMPT.encode())
    found, kept = arrays(tmp_path / "out"), arrays(tiny.DATA / "formats" / "logits-1.npz")
    assert found["tokens"].tolist() == [BOS, *PROMPT.encode()] and found["layers"].shape == (2, 21, 64)
    np.testing.assert_allclose(found["logits"], oracle_logits(found["tokens"]), rtol=0, atol=1e-11)
    assert found.keys() == kept.keys() and kept["format_version"] == found["format_version"] == 1
    length = len(kept["tokens"])
    np.testing.assert_allclose(found["logits"][:length], kept["logits"], rtol=0, atol=1e-11, strict=True)
    np.testing.assert_allclose(found["layers"][:, :length], kept["layers"], rtol=0, atol=1e-11, strict=True)


def test_gradients_are_written_as_in_the_kept_file_of_version_1(model, tmp_path):
    result("grads", model, "-", "--out", tmp_path / "out", "--only", NORMS, stdin=PROMPT.encode())
    (header, found), (kept_header, kept) = map(
        gradients, [tmp_path / "out", tiny.DATA / "formats" / "grads-1.safetensors"]
    )
    assert header["format_version"] == kept_header["format_version"] == "1"
    assert [float(header["loss"]), float(kept_header["loss"])] == pytest.approx([tiny.oracle_nll(PROMPT.encode())] * 2)
    assert found.keys() == kept.keys() and len(found) == 5
    for name, gradient in found.items():
        np.testing.assert_allclose(gradient, kept[name], rtol=0, atol=1e-12, strict=True)


def test_greedy_generation_follows_the_largest_logit_until_an_end_token(model, tmp_path):
    found = result("generate", model, PROMPT, "--max-tokens", 6, "--margins")
    logits = oracle_logits([*PROMPT.encode(), *found["tokens"][:-1]])[-6:]
    assert (found["tokens"], found["stop"]) == (logits.argmax(axis=1).tolist(), "max_tokens")
    np.testing.assert_allclose(found["margins"], np.diff(np.sort(logits)[:, -2:])[:, 0], rtol=0, atol=1e-11)

    ending, last = tiny.with_tokenizer(tmp_path / "ending"), found["tokens"][2]
    (ending / "generation_config.json").write_text(json.dumps({"eos_token_id": [last]}))
    stopped = result("generate", ending, PROMPT)
    assert (stopped["tokens"], stopped["stop"]) == (found["tokens"][: found["tokens"].index(last) + 1], "end_token")


def test_a_seed_decides_a_sample_and_its_control_characters_print_as_text(model):
    def sample(seed):
        return "generate", model, PROMPT, "--temperature", 5, "--seed", seed

    first = result(*sample(1))
    assert first == result(*sample(1)) and first["tokens"] != result(*sample(2))["tokens"]
    assert not first["text"].isprintable()
    assert tiny.run(*sample(1)).out.replace("\n", "").replace("\t", "").isprintable()


def test_rows_of_different_lengths_decode_side_by_side_past_a_chunk(x64, monkeypatch):
    monkeypatch.setattr(tuning, "CPU", dataclasses.replace(tuning.CPU, chunk=16))
    tokens = np.random.default_rng(0).integers(0, 256, 20)
    reader, expected = Reader(Executor(open_checkpoint(CONFORMANCE / "llama"))), oracle_logits(tokens)
    np.testing.assert_allclose(
        reader.next_logits([tokens[:3], tokens[:1]], Options(20)), expected[[2, 0]], rtol=0, atol=1e-11
    )
    np.testing.assert_allclose(
        reader.next_logits([tokens[3:9], tokens[1:]], Options(20)), expected[[8, 19]], rtol=0, atol=1e-11
    )


@pytest.mark.parametrize("command", ["logits", "generate"])
def test_roundings_reach_the_model(model, tmp_path, command):
    def last_margin(*flags):
        if command == "generate":
            return result("generate", model, PROMPT, "--max-tokens", 1, "--margins", *flags)["margins"][0]
        result("logits", model, "-", "--out", tmp_path / "out", *flags, stdin=PROMPT.encode())
        return np.diff(np.sort(arrays(tmp_path / "out")["logits"][-1])[-2:])[0]

    assert 1e-7 < abs(last_margin("--kv", "f16") - last_margin()) < 1e-1


def test_inspect_counts_tensors_and_memory(model):
    found = result("inspect", model, "--window", 100)
    assert (found["family"], found["layers"], len(found["tensors"])) == ("llama", 2, 20)
    assert found["bytes"] == found["memory"]["weights"] == 2 * found["parameters"]
    assert found["memory"]["state"] == 100 * found["memory"]["cache_per_token"] == 100 * 2 * 2 * 32 * 8
    assert "blk.0.attn_q.weight" in tiny.run("inspect", CONFORMANCE / "llama_q8_0", "--tensors").out
