"""A folder gives its result again only if a new run would."""

import json

import pytest

from tests.evaluation import tiny
from tests.evaluation.tiny import TEMPLATE, WINDOW, refusal, result

TURNS = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]


@pytest.fixture
def command(tmp_path):
    records = [{"text": "Some words."}, {"messages": TURNS}, {"messages": TURNS[:1] + TURNS[1:]}]
    (tmp_path / "a.jsonl").write_text(json.dumps(records[0]) + "\n")
    (tmp_path / "b.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records[1:]))
    model = tiny.with_template(tiny.with_tokenizer(tmp_path / "model"))
    return "eval", model, tmp_path / "a.jsonl", tmp_path / "b.jsonl", "--window", WINDOW, "--out", tmp_path / "out"


def as_earlier_releases_wrote(folder):
    progress = json.loads((folder / "progress.json").read_text())
    progress["tally"].pop("records_digest", None)
    (folder / "progress.json").write_text(json.dumps(progress))


@pytest.mark.parametrize("earlier_release", [False, True])
def test_another_chat_template_is_refused_and_the_first_still_resumes(command, earlier_release):
    model, out, first = command[1], command[-1], result(*command)
    if earlier_release:
        as_earlier_releases_wrote(out)
    tiny.with_template(model, "!" + TEMPLATE)
    assert "chat template" in refusal(*command)
    tiny.with_template(model, "{# It writes the same. #}" + TEMPLATE)
    assert result(*command) == first | {"resumed_windows": first["windows"]}


def test_running_text_does_not_depend_on_the_template(command):
    command = command[:3] + command[4:]
    first = result(*command)
    tiny.with_template(command[1], "{% broken")
    assert result(*command)["nll"] == first["nll"]


def test_a_declared_window_is_a_setting_where_it_chooses_longropes_factors(tmp_path):
    (tmp_path / "text.txt").write_text("Some words.")
    command = "eval", tiny.with_tokenizer(tmp_path / "model", "phi3"), tmp_path / "text.txt", "--out", tmp_path / "out"
    result(*command)
    assert "declared_window" in refusal(*command, "--window", 512)
