"""`jaxref check`: its files, its output and its exit status."""

import dataclasses
import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxref
from jaxref.diagnosis.dumps import reading
from jaxref.diagnosis.forward import check as checking
from tests.cases import DATA, flowing
from tests.diagnosis.engines import TOKENS, float32_dump, with_part
from tests.evaluation.tiny import refusal, result, run
from tests.tiny import model_of


@pytest.fixture
def dump():
    return float32_dump(model_of("llama"))


def as_npz(folder, dump):
    np.savez_compressed(folder / "dump.npz", **dump)
    return folder / "dump.npz"


def as_safetensors(folder, dump):
    layers = {f"layers.{number}": np.ascontiguousarray(layer) for number, layer in enumerate(dump["layers"])}
    save_file({"input_ids": dump["tokens"], "logits": dump["logits"], **layers}, folder / "dump")
    return folder / "dump"


def as_llama_debug(folder, dump):
    dump["tokens"].astype("<i4").tofile(folder / "llamacpp-model-tokens.bin")
    dump["logits"][-1].tofile(folder / "llamacpp-model.bin")
    return folder / "llamacpp-model.bin"


def as_llama_results(folder, dump):
    writer = gguf.GGUFWriter(folder / "results.gguf", "results")
    writer.add_tensor("tokens", dump["tokens"].astype(np.int32))
    writer.add_tensor("logits", dump["logits"].reshape(256, -1))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return folder / "results.gguf"


@pytest.mark.parametrize("write", [as_npz, as_safetensors, as_llama_debug, as_llama_results])
def test_each_kind_of_file_is_read(model, dump, tmp_path, write):
    report = result("check", model, write(tmp_path, dump), "--precision", "f32")
    assert report["verdict"] == "rounding" and report["tokens"] == len(TOKENS) and 0.1 < report["error_over_floor"] < 1
    assert list(report) == [field.name for field in dataclasses.fields(jaxref.Report)]


def test_a_base_file_is_judged_within_what_it_keeps(model_with_bos, text, tmp_path):
    options = "--protocol", "llama.cpp", "--window", 48, "--max-windows", 2, "--kl-divergence-base"
    for kv, status in (("exact", 0), ("q8_0", 1)):
        result("eval", model_with_bos, text, "--kv", kv, *options, tmp_path / kv)
        done = run("check", model_with_bos, tmp_path / kv, "--precision", "f32", "--no-cause")
        assert done.status == status and "of the file's 2." in flowing(done.out)


def test_every_window_of_a_base_file_is_judged(model_with_bos, text, tmp_path, monkeypatch):
    path, options = tmp_path / "base.kld", ("--protocol", "llama.cpp", "--window", 48, "--max-windows", 2)
    result("eval", model_with_bos, text, *options, "--kl-divergence-base", path)
    path.write_bytes(path.read_bytes()[:-400] + b"\x00\xf0" * 200)
    done = run("check", model_with_bos, path, "--precision", "f32", "--no-cause")
    assert done.status == 1 and "window 2 of" in flowing(done.out)
    monkeypatch.setattr(reading, "MOST_WINDOWS", 1)
    done = run("check", model_with_bos, path, "--precision", "f32")
    assert done.status == 3 and "--chunks 1" in flowing(done.out)


def test_a_fault_exits_with_1_and_its_verdict_is_printed_before_the_search(model, tmp_path, monkeypatch):
    path = as_npz(tmp_path, float32_dump(with_part(model_of("llama"), 1, "norm", epsilon=3e-4)))
    find_causes = checking.find_causes
    monkeypatch.setattr(checking, "find_causes", lambda *arguments: print("searching") or find_causes(*arguments))
    done = run("check", model, path, "--precision", "f32")
    assert done.status == 1
    assert done.out.index("fault in layer 1") < done.out.index("searching") < done.out.index("norm_epsilon")
    done = run("check", model, path, "--precision", "f32", "--no-cause", "--json")
    assert done.status == 1 and json.loads(done.out)["cause"] is None


def test_the_page_stands_alone_and_tokens_stay_text(model, tmp_path):
    tokens = np.array(list(b"<script>&\x1b\n".ljust(48)))
    path = as_npz(tmp_path, float32_dump(model_of("llama"), tokens)).rename(tmp_path / "<b>.npz")
    result("check", model, path, "--precision", "f32", "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count(", position 47: ") == 3 and "<span>&lt;</span>" in page and "<span>\\x1b</span>" in page
    assert not any(mark in page for mark in ("<script", "<b>", "src=", "href=", "\x1b"))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "cannot be read as an npz"),
        (lambda path: path.write_text("logits"), "is not a dump"),
        (lambda path: path.unlink(), "cannot read"),
        (lambda path: np.savez(path, tokens=TOKENS), "no array named 'logits'"),
        (lambda path: np.savez(path, tokens=TOKENS, logits=np.array([{}])), "cannot be read as an npz"),
        (lambda path: np.savez(path, format_version=2), "format version 2"),
    ],
)
def test_a_bad_file_is_refused(model, dump, tmp_path, spoil, words):
    spoil(path := as_npz(tmp_path, dump))
    assert words in refusal("check", model, path, "--precision", "f32")


def test_an_npz_is_measured_before_it_is_unpacked(model, dump, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "LARGEST_DUMP", 50_000)
    assert "the limit is 50000" in refusal("check", model, as_npz(tmp_path, dump), "--precision", "f32")


def test_a_kept_dump_of_version_1_passes(model):
    assert result("check", model, DATA / "formats" / "logits-1.npz", "--precision", "f32")["error_over_floor"] < 1e-3
