"""`jaxref check --server` on real servers."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from jaxref.diagnosis.servers.connection import Connection
from tests.cases import DATA
from tests.evaluation.tiny import refusal, result, run
from tests.peers import servers, smollm2

TEXT, KEY = (DATA / "harbour.txt").read_text()[:140], "a-key-for-this-test"
SCALED = "model.layers.15.mlp.down_proj.weight"


def drafting(model):
    return servers.llama_server(model, "-md", model, "--spec-type", "draft-simple")


def checked(model, url, text):
    done = run("check", model, "--server", url, text, "--no-cause", "--json")
    report = json.loads(done.out or pytest.fail(done.err))
    print(*(report[key] for key in ("exercises", "token_mismatch", "unjudged", "notes")), sep="\n")
    return report


@pytest.fixture(scope="module")
def url(smollm2_gguf):
    with servers.llama_server(smollm2_gguf("Q8_0"), "--api-key", KEY) as url:
        yield url


@pytest.fixture(scope="module")
def copies(llama_cpp, smollm2_gguf, tmp_path_factory):
    """By format: SmolLM2, and a copy with one matrix scaled by 1.5."""
    folder, files = tmp_path_factory.mktemp("scaled"), tmp_path_factory.mktemp("scaled_gguf")
    for name in smollm2.FILES:
        shutil.copy(smollm2.folder() / name, folder)
    tensors = load_file(smollm2.folder() / "model.safetensors")
    save_file(tensors | {SCALED: tensors[SCALED] * 1.5}, folder / "model.safetensors", {"format": "pt"})
    smollm2.write_gguf(files / "F16.gguf", "F16", folder)
    llama_cpp.quantize(files / "F16.gguf", files / "Q8_0.gguf", "Q8_0")
    return {"folder": (smollm2.folder(), folder), "gguf": (smollm2_gguf("Q8_0"), files / "Q8_0.gguf")}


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


@pytest.mark.parametrize("scaled", [False, True], ids=["sound", "scaled"])
@pytest.mark.parametrize(
    ("start", "form"),
    [
        (servers.ollama, "gguf"),
        (servers.llama_cpp_python, "gguf"),
        (drafting, "gguf"),
        (servers.mlx_lm, "folder"),
        (servers.transformers_serve, "folder"),
    ],
)
def test_a_server_passes_unless_one_matrix_is_scaled(copies, text, start, form, scaled):
    with start(copies[form][scaled]) as url:
        report = checked(copies[form][0], url, text)
    assert (report["verdict"], report["token_mismatch"]) == ("fault" if scaled else "rounding", None)
    positions = {each["name"]: each["positions"] for each in report["exercises"]}
    if start is drafting and not scaled:
        assert positions == {"prefill": 16, "decoding": 64, "prefix": 64, "together": 192}
    if start is servers.ollama:  # whose template leaves out the model's system message
        assert any("at position 1 the engine has 4093 'user'" in note for note in report["notes"])


def test_a_chat_is_judged_with_its_template(url, smollm2_gguf, text):
    report = checked(smollm2_gguf("Q8_0"), url + "/v1/chat/completions", text)
    assert (report["verdict"], report["token_mismatch"], report["judged_positions"]) == ("rounding", None, 164)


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
