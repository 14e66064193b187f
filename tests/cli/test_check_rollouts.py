"""`jaxref check` on many sequences: a batch, several files and JSON Lines."""

import gzip
import json

import numpy as np
import pytest

from tests.cases import DATA
from tests.diagnosis.test_rollouts import BATCH, PROMPT, rolled
from tests.evaluation.tiny import refusal, run

MODEL = DATA / "conformance" / "llama"


def checked(*arguments):
    return json.loads(run("check", MODEL, *arguments, "--precision", "bf16", "--no-cause", "--json").out)


def as_lines(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def test_every_form_gives_one_result(tmp_path):
    tokens, values = rolled()
    np.savez(tmp_path / "batch.npz", tokens=tokens, log_probs=values, temperature=0.7)
    for number in range(BATCH):
        np.savez(tmp_path / f"{number}.npz", input_ids=tokens[number], logprobs=values[number])
    pairs = list(zip(tokens.tolist(), values.tolist(), strict=True))
    whole = as_lines(
        tmp_path / "a.jsonl", ({"tokens": ids, "log_probs": own, "temperature": 0.7} for ids, own in pairs)
    )
    apart = [
        {"prompt_ids": ids[:PROMPT], "completion_ids": ids[PROMPT:], "logprobs": own, "reward": 1} for ids, own in pairs
    ]
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(as_lines(tmp_path / "b.jsonl", apart).read_bytes()))
    reports = [
        checked(tmp_path / "batch.npz"),
        checked(*(tmp_path / f"{number}.npz" for number in range(BATCH)), "--temperature", "0.7"),
        checked(whole),
        checked(tmp_path / "b.jsonl.gz", "--temperature", "0.7"),
    ]
    assert {(each["verdict"], each["pool"]["sequences"], each["pool"]["gap"]) for each in reports} == {
        ("rounding", BATCH, reports[0]["pool"]["gap"])
    }
    assert "These keys were not read: 'reward'." in reports[-1]["notes"]
    assert checked(tmp_path / "b.jsonl", "--html", tmp_path / "page.html")["verdict"] == "fault"
    assert "rounding alone would make" in (tmp_path / "page.html").read_text()


def test_a_dump_of_tokens_alone(tmp_path):
    np.savez(tmp_path / "greedy.npz", tokens=rolled(0)[0], greedy_from=PROMPT)
    np.savez(tmp_path / "sampled.npz", tokens=rolled()[0])
    assert checked(tmp_path / "greedy.npz")["verdict"] == "rounding"
    assert checked(tmp_path / "sampled.npz", "--greedy-from", PROMPT)["verdict"] == "fault"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"tokens": [1, 2], "log_probs": [-1], "temperature": 1}, "line 2: the file's temperature is not the 0.7"),
        ({"tokens": [1, 2], "log_probs": [-1, -1, -1]}, "3 log-probabilities for 2 tokens"),
        ({"prompt_ids": [1], "completion_ids": [2, 3], "log_probs": [-1]}, "1 log-probabilities for 2 tokens"),
        ({"completion_ids": [1, 2], "log_probs": [-1]}, "or prompt_ids and completion_ids"),
        ({"tokens": [1, 2], "log_probs": [{"1": -1}]}, "must be a list of numbers"),
        ({"tokens": [1, 2], "log_probs": [2.5]}, "may be losses"),
        ({"tokens": [1, 2]}, "nothing to judge"),
        ([1, 2], "must be a JSON object"),
    ],
)
def test_a_bad_line_is_refused_by_number(tmp_path, record, message):
    path = as_lines(tmp_path / "bad.jsonl", [{"tokens": [1, 2], "log_probs": [-1]}, record])
    assert message in refusal("check", MODEL, path, "--precision", "bf16", "--temperature", "0.7")
