"""`jaxref check --server` on the real llama-server."""

import json

import pytest

from jaxref.diagnosis.servers.connection import Connection
from tests.cases import DATA
from tests.evaluation.tiny import refusal, result, run

TEXT, KEY = (DATA / "harbour.txt").read_text()[:140], "a-key-for-this-test"


@pytest.fixture(scope="module")
def url(llama_cpp, smollm2_gguf):
    with llama_cpp.server(smollm2_gguf("Q8_0"), "-c", 1024, "-np", 4, "-t", 1, "--api-key", KEY) as url:
        yield url


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXREF_API_KEY", KEY)
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.mark.parametrize("path", ["", "/v1/completions"])
def test_llama_server_passes(url, smollm2_gguf, text, path):
    report = result("check", smollm2_gguf("Q8_0"), "--server", url + path, text)
    print(report["exercises"], report["notes"])
    assert report["precision"] == "llama.cpp" and [each["verdict"] for each in report["exercises"]] == ["rounding"] * 4
    assert all(each["positions"] >= 16 and each["error_over_floor"] > 0.1 for each in report["exercises"])
    assert any("ids are the tokenizer's" in note for note in report["notes"]) == (not path)


def test_llama_server_with_a_draft_model_is_inconclusive(llama_cpp, smollm2_gguf, text):
    model = smollm2_gguf("Q8_0")
    with llama_cpp.server(model, "-c", 1024, "-np", 4, "-t", 1, "-md", model, "--spec-type", "draft-simple") as url:
        done = run("check", model, "--server", url, text)
    print(done.out)
    assert done.status == 3 and "decoding: inconclusive" in done.out


def test_a_server_of_another_model_is_a_fault(url, smollm2_gguf, text):
    done = run("check", smollm2_gguf("Q4_K_M"), "--server", url, text, "--no-cause")
    print(done.out)
    assert done.status == 1 and "fault in prefill" in done.out


@pytest.mark.parametrize("after_sampling", [False, True])
def test_a_saved_reply_passes(url, smollm2_gguf, text, tmp_path, after_sampling):
    request = {"prompt": TEXT, "n_predict": 24, "n_probs": 20, "seed": 0, "post_sampling_probs": after_sampling}
    (tmp_path / "reply.json").write_text(json.dumps(Connection(url, 120).ask("/completion", request)))
    report = result("check", smollm2_gguf("Q8_0"), tmp_path / "reply.json")
    print(report["exercises"], report["notes"])
    assert any("after a temperature of 0.8" in note for note in report["notes"]) == after_sampling


def test_a_missing_key_is_explained(url, smollm2_gguf, text, monkeypatch):
    monkeypatch.delenv("JAXREF_API_KEY")
    assert "put its key in JAXREF_API_KEY" in refusal("check", smollm2_gguf("Q8_0"), "--server", url, text)
