"""Answers, conversations and choices, through the commands."""

import json

import numpy as np
import pytest

from jaxref.cli import reports
from jaxref.corpus.columns import KINDS
from jaxref.corpus.corpus import Corpus
from jaxref.corpus.encoder import Encoder
from jaxref.evaluation import records
from jaxref.loading.opening import open_checkpoint
from jaxref.running.executor import Executor
from jaxref_training.corpus import read_corpus
from jaxref_training.settings import BakeSettings
from tests.evaluation import tiny
from tests.release.stored import documents
from tests.text import test_formats

AS_GIVEN = {"mix_records": False, "add_end_token": False, "pack": 0, "shuffle": False}
PROMPT, CHOICES = "Nobody counted the boats at night:", [" two", " no", "!"]
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
RECORDS = [
    {"id": "pair", "prompt": PROMPT, "completion": " six"},
    {"id": 7, "messages": [*TURNS, TURNS[0]]},
    {"id": "asked", "prompt": PROMPT, "choices": CHOICES, "label": 2},
    {"prompt": PROMPT.upper(), "choices": CHOICES[:2]},
]


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return tiny.with_template(tiny.with_tokenizer(tmp_path_factory.mktemp("chatty")))


def lines(path, listed):
    path.write_text("".join(json.dumps(each) + "\n" for each in listed))
    return path


def log_probs(prompt, answer):
    prompt, answer = (each.replace("</s>", "\2").replace("<s>", "\1").encode() for each in (prompt, answer))
    return -tiny.oracle_losses(prompt + answer)[-len(answer) :]


def test_the_report_names_the_kinds_of_record_in_plain_words(chatty, tmp_path):
    done = tiny.run("eval", chatty, lines(tmp_path / "a.jsonl", RECORDS), "--window", tiny.WINDOW, "--batch", 1)
    assert "of prompts with answers and conversations and questions with choices" in " ".join(done.out.split())
    assert reports.RECORDS_IN_WORDS.keys() == {kind for kind, _, _ in KINDS}


def test_answers_turns_and_choices_are_scored_given_their_prompts_and_resume(chatty, tmp_path, monkeypatch):
    command = "eval", chatty, lines(tmp_path / "a.jsonl", RECORDS), "--window", tiny.WINDOW, "--batch", 1, "--per-token"
    result = tiny.result(*command, "--out", tmp_path / "whole")
    expected = [log_probs(PROMPT, " six"), log_probs("<s>user\nHi</s>\n<s>assistant\n", "Yo</s>")]
    expected += [log_probs(each["prompt"], choice) for each in RECORDS[2:] for choice in each["choices"]]
    windows = [json.loads(line) for line in (tmp_path / "whole" / "tokens.jsonl").read_text().splitlines()]
    for window, wanted in zip(windows, expected, strict=True):
        np.testing.assert_allclose(window["log_probs"], wanted, rtol=0, atol=1e-10)
    assert (windows[0]["tokens"], windows[0]["positions"]) == (list(b" six"), [34, 35, 36, 37])
    assert result["nll"] == pytest.approx(-np.concatenate(expected).mean(), abs=1e-10)
    kept, scores = documents(tmp_path / "whole"), [each.sum() for each in expected[2:5]]
    assert [each["id"] for each in kept] == ["pair", 7, "asked", None]
    assert kept[2]["scores"] == pytest.approx(scores, abs=1e-10) and np.argmax(scores) == kept[2]["predicted"] == 2
    assert (result["questions"], result["labelled"], result["accuracy"], kept[3]["correct"]) == (2, 1, 1, None)

    write, saves = records.Records._write, iter(range(4))

    def dying(self, name, content):
        if next(saves, None) is None:
            raise KeyboardInterrupt
        write(self, name, content)

    with monkeypatch.context() as patched:
        patched.setattr(records.Records, "_write", dying)
        assert tiny.run(*command, "--out", tmp_path / "cut").status == 130
    assert tiny.result(*command, "--out", tmp_path / "cut") == result | {"resumed_windows": 5}
    for name in ("documents.jsonl", "tokens.jsonl"):
        assert (tmp_path / "cut" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_every_form_gives_the_same_score_and_the_same_first_batch(chatty, tmp_path, monkeypatch):
    monkeypatch.setattr(test_formats, "RECORDS", test_formats.RECORDS[:4])  # a bake takes no choices
    forms = {"a.csv": test_formats.as_csv(";"), "a.json": json.dumps(test_formats.RECORDS, indent=1).encode()}
    forms["a.parquet"] = test_formats.as_arrow(test_formats.pyarrow.parquet.ParquetWriter)
    paths = [lines(tmp_path / "a.jsonl", test_formats.RECORDS), *(tmp_path / name for name in forms)]
    for name, data in forms.items():
        (tmp_path / name).write_bytes(data)
    assert len({tiny.result("eval", chatty, path, "--window", 64, "--batch", 1)["nll"] for path in paths}) == 1
    settings = BakeSettings(chunk=40, held_out=1, batch=2, **AS_GIVEN)  # the text fills no chunk; the pair is held out
    for source in [test_formats.RECORDS, *map(str, paths)]:
        batch = read_corpus(Corpus([source], training=True), Encoder(open_checkpoint(chatty)), settings, {})[1].batch(0)
        learnt = [bytes(row[scored].tolist()) for row, scored in zip(batch.tokens, batch.scored, strict=True)]
        assert learnt == ['Say "é"\n\2'.encode(), b"3\2"]


def test_a_context_is_read_once_for_all_its_choices(chatty, tmp_path, monkeypatch):
    run, read = Executor.run, []
    monkeypatch.setattr(
        Executor, "run", lambda self, span, *rest: read.append(span.lengths.sum()) or run(self, span, *rest)
    )
    tiny.result("eval", chatty, lines(tmp_path / "a.jsonl", RECORDS[2:3]), "--window", tiny.WINDOW, "--batch", 1)
    assert sum(read) == len(PROMPT) - 1 + len("".join(CHOICES))


def test_compare_counts_the_tokens_that_eval_does_and_long_records_lose_none(chatty, tmp_path):
    path = lines(tmp_path / "a.jsonl", [{"messages": TURNS * 3}])
    done = tiny.run("eval", chatty, path, "--window", tiny.WINDOW, "--batch", 1, "--json")
    both = tiny.run("compare", chatty, chatty, path, "--window", tiny.WINDOW, "--json")
    scored, compared = json.loads(done.out), json.loads(both.out)
    assert "1 records exceed --window" in both.err
    assert scored["tokens"] == compared["tokens"] == 9 and scored["truncated"] == 1 and "--window" in done.err
    assert compared["a"]["nll"] == pytest.approx(scored["nll"], abs=1e-10)


def test_a_run_that_the_first_release_began_goes_on_reading_a_table_as_prose(chatty, tmp_path):
    (tmp_path / "a.csv").write_text("number,text\n1,The harbour lights went out.\n")
    command = "eval", chatty, tmp_path / "a.csv", "--window", tiny.WINDOW, "--batch", 1, "--out", tmp_path / "out"
    as_prose = tiny.result(*command, "--format", "text")
    assert "format was" in tiny.refusal(*command)
    run = json.loads((tmp_path / "out" / "run.json").read_text())
    kept = run.keys() - {"format", "columns", "per_token", "today"}
    (tmp_path / "out" / "run.json").write_text(json.dumps({key: run[key] for key in kept}))
    assert tiny.result(*command) == as_prose | {"resumed_windows": as_prose["windows"]}


def test_a_chat_remembers_its_earlier_turns(chatty):
    done = tiny.run("generate", chatty, "--chat", "--system", "S", "--max-tokens", 2, "--json", stdin=b"a</s>\n\nb\n")
    decoder = json.JSONDecoder()
    first, end = decoder.raw_decode(done.out)
    second = decoder.decode(done.out[end:])
    assert first["prompt_tokens"] == list(b"\1system\nS\2\n\1user\na</s>\2\n\1assistant\n")
    assert second["prompt_tokens"] == [
        *first["prompt_tokens"],
        *first["text"].encode(),
        *b"\2\n\1user\nb\2\n\1assistant\n",
    ]
    for turn in (first, second):
        assert turn["tokens"][0] == tiny.oracle_logits(turn["prompt_tokens"])[-1].argmax()
    assert "--chat" in tiny.refusal("generate", chatty)


def test_the_default_window_and_chunk_keep_a_prompt_that_the_context_holds(tmp_path):
    model, prompt = tiny.with_tokenizer(tmp_path / "model"), PROMPT * 16
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1024}))
    path = lines(tmp_path / "a.jsonl", [{"prompt": prompt, "answer": " six"}])
    expected = pytest.approx(-log_probs(prompt, " six").mean(), abs=1e-10)
    assert tiny.result("eval", model, path)["nll"] == expected
    assert tiny.result("compare", model, model, path)["a"]["nll"] == expected
    data = [{"prompt": each, "answer": " six"} for each in ("a", prompt, "b")]
    corpus = read_corpus(
        Corpus([data], training=True), Encoder(open_checkpoint(model)), BakeSettings(held_out=1, **AS_GIVEN), {}
    )[1]
    assert bytes(corpus.training[:1].tokens[0].tolist()).rstrip(b"\0") == f"{prompt} six".encode()
    assert corpus.training[:1].scored.sum() == 4 and corpus.training[:][1:].tokens.shape == (1, 256)


def test_masked_ids_score_as_their_answer_and_an_older_run_that_scored_padding_is_refused(chatty, tmp_path):
    ids = list(f"{PROMPT} six".encode())
    masked = {"input_ids": [*ids, 0], "labels": [-100] * len(PROMPT) + [*ids[-4:], -100]}
    path, out = (
        lines(tmp_path / "a.jsonl", [masked, {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}]),
        tmp_path / "o",
    )
    command = "eval", chatty, path, "--window", tiny.WINDOW, "--batch", 1, "--out", out
    assert tiny.result(*command)["tokens"] == 5
    first, second = documents(out)
    assert first["nll"] == pytest.approx(-log_probs(PROMPT, " six").mean(), abs=1e-10)
    progress = json.loads((out / "progress.json").read_text())
    del progress["tally"]["records_digest"]
    (out / "progress.json").write_text(json.dumps(progress))
    with lines(out / "documents.jsonl", [first, second | {"tokens": 2}]).open("a") as file:
        file.write('{"cut')
    before = {each: each.read_bytes() for each in out.iterdir()}
    assert "other tokens" in tiny.refusal(*command)
    assert before == {each: each.read_bytes() for each in out.iterdir()}
