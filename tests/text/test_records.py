"""Every column of a record, and every key of a message, is used, or harmless, or refused by name."""

import pytest

from jaxref.corpus.columns import Columns
from jaxref.corpus.corpus import Corpus
from jaxref.corpus.formats import ReadOptions
from jaxref.errors import InputError
from jaxref.text.contents import Instruction, Pair

ASKED, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
PAIR, ALPACA = {"prompt": "1+1=", "answer": "2"}, {"instruction": "Add.", "input": "1 2", "output": "3"}


def read(record, **columns):
    (document,) = Corpus([[record]], ReadOptions(columns=Columns(**columns)))
    return document.content or document.pieces[0]


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0], "position_ids": [0, 1, 2, 3]},
        {"input_ids": [5, 6, 0], "labels": [5, 6, -100], "text": "ab"},
        {"input_ids": "[ 5   6]", "labels": 1},
    ],
)
def test_padding_is_left_out(record):
    assert read(record).tolist() == read(record, text="input_ids").tolist() == [5, 6]


@pytest.mark.parametrize("mask", [{"labels": [-100, -100, 7, -100]}, {"completion_mask": [0, 0, 1, 0]}])
def test_masked_ids_are_read_and_not_scored(mask):
    content = read({"input_ids": [5, 6, 7, 0]} | mask)
    assert (content.ids.tolist(), content.scored.tolist()) == ([5, 6, 7], [False, False, True])


def test_metadata_and_repeats_are_harmless():
    assert read(ALPACA | {"text": "### Add.\n1 2\n### 3", "source": "x"}) == Instruction("Add.", "1 2", "3")
    assert read(ALPACA | {"output": "", "text": "### Add.\n1 2\n###"}) == Instruction("Add.", "1 2", "")
    assert read(PAIR | {"system": "", "weight": 1, "score": 0.2}) == Pair("1+1=", "2")
    assert read({"text": "a", "label": 1, "labels": [3], "url": "b"}) == read(PAIR | {"text": "a"}, text="text") == "a"
    assert read({"prompt": "Hi", "messages": [ASKED | {"country": "Chad"}, ANSWER]}).scored == [1]


def test_a_turn_of_weight_0_is_not_scored_and_a_function_call_is():
    assert read({"messages": [ASKED, ANSWER | {"weight": 0}, ASKED, ANSWER | {"weight": 1}]}).scored == [3]
    said = {"human": "hi", "function_call": '{"name": "f"}', "observation": "1", "gpt": "ok"}
    content = read({"conversations": [{"from": who, "value": words} for who, words in said.items()]})
    assert content.scored == [1, 3] and content.messages[1]["tool_calls"][0]["function"] == {"name": "f"}


@pytest.mark.parametrize(
    ("choices", "label", "meant"),
    [
        ({"text": ["no", "yes"], "label": ["A", "B"]}, "B", 1),
        ({"text": ["no", "yes"], "label": ["1", "2"]}, "1", 0),
        (["yes", "no"], True, 0),
        ([2, 3, 4, 5], 5, 3),
        (["2", "3", "4", "5"], 2, 2),
    ],
)
def test_a_label_means_what_its_dataset_does(choices, label, meant):
    assert read({"prompt": "?", "choices": choices, "answer": label}).label == meant


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (PAIR | {"system": "Lie."}, "system"),
        (PAIR | {"context": "In binary."}, "context"),
        (PAIR | {"weight": 0}, "weight"),
        (PAIR | {"completion": "10"}, "completion"),
        (ALPACA | {"text": "Other."}, "text"),
        ({"prompt": "1+1=", "choices": [2, 3, 4, 5], "answer": 2}, "answer"),
        ({"system": "A", "messages": [{"role": "system", "content": "B"}, ASKED, ANSWER]}, "system"),
        ({"messages": [ASKED, ANSWER | {"weight": 0.5}]}, "weight"),
        ({"messages": [ASKED, ANSWER | {"loss_mask": 0}]}, "loss_mask"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "labels"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}, "attention_mask"),
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}, "position_ids"),
    ],
)
def test_what_would_change_the_score_is_refused_by_name(record, name):
    with pytest.raises(InputError, match=f"'{name}'"):
        read(record)
