import json
import math
import shutil
import signal

import numpy as np
import pytest

from jaxref.boundary.writing import locked
from jaxref.evaluation import measures as scorers, records
from tests.evaluation import tiny
from tests.evaluation.tiny import TEXT, WINDOW, oracle_nll, refusal, result

SAMPLE = tiny.DATA / "formats" / "evaluation-1"
DOCUMENTS = [TEXT[:75], "", TEXT[5:], "x", TEXT[100:]]


@pytest.fixture
def command(model, tmp_path):
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in DOCUMENTS))
    return "eval", model, tmp_path / "corpus.jsonl", "--window", WINDOW, "--batch", 1


@pytest.fixture
def scored(monkeypatch):
    """The windows that reach the model."""
    seen, group_scores = [], scorers.group_scores

    def watched(*arguments):
        for scores in group_scores(*arguments):
            seen.append(scores[0])
            yield scores

    monkeypatch.setattr(scorers, "group_scores", watched)
    return seen


def records_in(folder):
    return [json.loads(line) for line in (folder / "documents.jsonl").read_text().splitlines()]


def test_each_document_has_a_record_and_the_summary_adds_them_up(command, tmp_path):
    summary = result(*command, "--out", tmp_path / "new" / "out")
    found = records_in(tmp_path / "new" / "out")
    assert [(each["line"], each["bytes"], each["words"]) for each in found] == [
        (line, len(text.encode()), len(text.split())) for line, text in enumerate(DOCUMENTS, 1)
    ]
    expected = [oracle_nll(text.encode()) if len(text) > 1 else None for text in DOCUMENTS]
    assert [each["nll"] for each in found] == pytest.approx(expected, abs=1e-12)
    loss = sum(each["nll"] * each["tokens"] for each in found if each["tokens"])
    for key in ("tokens", "bytes", "words", "scored_bytes", "windows"):
        assert summary[key] == sum(each[key] for each in found)
    assert summary["nll"] == pytest.approx(loss / summary["tokens"])
    assert summary["bits_per_byte"] == pytest.approx(loss / summary["scored_bytes"] / math.log(2))
    assert summary["nll_stderr"] > 0 and summary["bits_per_byte_stderr"] > 0
    assert json.loads((tmp_path / "new" / "out" / "summary.json").read_text()) == {"format_version": 2} | summary


@pytest.mark.parametrize("sent", ["SIGKILL", "SIGINT"])
def test_a_killed_run_resumes_scoring_nothing_twice(python, command, tmp_path, scored, sent):
    process = python("-m", "tests.evaluation.dying", sent, 5, *command, "--out", tmp_path / "out")
    assert process.communicate() == ("", "")
    assert process.returncode == {"SIGKILL": -signal.SIGKILL, "SIGINT": 130}[sent]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "documents.jsonl",
        "progress.json",
        "run.json",
    ]
    resumed = result(*command, "--out", tmp_path / "out")
    assert (resumed["resumed_windows"], len(scored)) == (4, resumed["windows"] - 4)
    assert resumed | {"resumed_windows": 0} == result(*command, "--out", tmp_path / "whole")
    assert records_in(tmp_path / "out") == records_in(tmp_path / "whole")


@pytest.mark.parametrize("flags", [(), ("--max-windows", 4, "--audit", 2)])
def test_a_run_stopped_at_any_write_loses_nothing(command, tmp_path, monkeypatch, flags):
    whole, replace = result(*command, *flags, "--out", tmp_path / "whole"), records.os.replace
    for allowed in range(whole["windows"] + 3):
        left = iter(range(allowed))

        def replace_or_stop(*paths, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            replace(*paths)

        out = tmp_path / str(allowed)
        with monkeypatch.context() as patch:
            patch.setattr(records.os, "replace", replace_or_stop)
            assert tiny.run(*command, *flags, "--out", out).status == 130
        assert result(*command, *flags, "--out", out) | {"resumed_windows": 0} == whole
        assert records_in(out) == records_in(tmp_path / "whole")


def test_a_finished_run_scores_nothing_and_other_settings_are_refused(command, tmp_path, scored, model_with_bos):
    out = "--out", tmp_path / "out"
    first = result(*command, *out)
    before, _ = {path: path.read_bytes() for path in out[1].iterdir()}, scored.clear()
    assert "stride was 40, and is now 8" in refusal(*command, *out, "--stride", 8)
    assert "kv was" in refusal(*command, *out, "--kv", "f16")
    assert "not the same tokenizer" in refusal(*command, *out, "--tokenizer", model_with_bos)
    assert "not the same inputs" in refusal(*command, command[2], *out)

    tuned = tiny.with_tokenizer(tmp_path / "tuned") / "model.safetensors"
    assert result("eval", tuned.parent, *command[2:], *out)["nll"] == first["nll"]
    result(*command, *out)
    data = bytearray(tuned.read_bytes())
    data[-1000] ^= 1
    tuned.write_bytes(data)
    assert "not the same model" in refusal("eval", tuned.parent, *command[2:], *out)
    command[2].write_text(command[2].read_text().replace("blue", "grey"))
    assert "not the same inputs" in refusal(*command, *out)
    assert not scored
    assert all(path.read_bytes() == data for path, data in before.items() if path.name != "summary.json")


def test_a_folder_that_is_foreign_busy_or_damaged_is_refused(command, tmp_path):
    assert "holds other files" in refusal(*command, "--out", tmp_path)
    assert "not a folder" in refusal(*command, "--out", command[2])
    with locked(out := tmp_path / "out", "busy"):
        assert "another run" in refusal(*command, "--out", out)
    assert "no field 'body'" in refusal(*command, "--out", out, "--field", "body")
    result(*command, "--out", out)
    (out / "documents.jsonl").write_text("")
    assert "cut short" in refusal(*command, "--out", out)
    (out / "progress.json").write_text('{"format_version": 3}')
    assert "has format 3" in refusal(*command, "--out", out)


def test_standard_input_is_recognised_by_its_content(model, tmp_path):
    command = "eval", model, "-", "--window", WINDOW, "--out", tmp_path / "out"
    assert result(*command, stdin=TEXT.encode())["nll"] == pytest.approx(oracle_nll(TEXT.encode()))
    assert result(*command, stdin=TEXT.encode())["resumed_windows"] == 5
    assert "not the same inputs" in refusal(*command, stdin=TEXT.encode()[1:])


@pytest.mark.parametrize("version", [1, 2])
def test_the_kept_folder_of_each_version_resumes(version, tmp_path):
    """It was stopped after three windows, in its second document."""
    out = shutil.copytree(SAMPLE.with_name(f"evaluation-{version}") / "out", tmp_path / "out")
    ids = [json.loads(line)["text"] for line in (SAMPLE / "ids.jsonl").read_text().splitlines()]
    summary = result("eval", tiny.CONFORMANCE / "llama", SAMPLE / "ids.jsonl", "--window", WINDOW, "--out", out)
    assert summary["resumed_windows"] == 3
    np.testing.assert_allclose(
        [each["nll"] for each in records_in(out)], list(map(oracle_nll, ids)), rtol=0, atol=1e-12
    )
    assert json.loads((SAMPLE / "summary.json").read_text()).keys() <= {"format_version", *summary}
