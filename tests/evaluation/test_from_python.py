"""`jaxref.evaluate`."""

import json

import numpy as np
import pytest

import jaxref
from jaxref.corpus.encoder import Encoder
from tests.evaluation import tiny


def test_a_name_and_a_model_score_as_the_command_does(model, tmp_path):
    (path := tmp_path / "text.txt").write_text(tiny.TEXT)
    printed = tiny.result("eval", model, path, "--window", tiny.WINDOW)
    named = jaxref.evaluate(model, path, window=tiny.WINDOW)
    held = jaxref.evaluate(jaxref.load(model), [{"text": tiny.TEXT}], tokenizer=model, window=tiny.WINDOW)
    assert set(named) == set(held) == {*printed, "hooks"}
    assert [named["nll"], held["nll"]] == pytest.approx([printed["nll"]] * 2, rel=1e-13)


@pytest.mark.usefixtures("x64")
def test_a_hook_sees_each_window_alone_and_without_padding(model):
    held, texts = jaxref.load(model), [tiny.TEXT[:9], tiny.TEXT[:5]]
    hooks = {"0.out": lambda x: x - x.mean(axis=(0, 1))}
    found = jaxref.evaluate(held, [{"text": text} for text in texts], tokenizer=model, hooks=hooks)
    losses = []
    for tokens in (list(text.encode()) for text in texts):
        logits = jaxref.forward(held, jaxref.init_state(held.spec, capacity=8), [tokens[:-1]], hooks=hooks).logits[0]
        losses += list(-tiny.log_softmax(np.asarray(logits))[np.arange(len(logits)), tokens[1:]])
    assert (found["nll"], found["hooks"]) == (pytest.approx(np.mean(losses), rel=1e-12), ["0.out"])


@pytest.mark.parametrize(
    ("data", "message"), [([{"text": "ab"}], "has no tokenizer"), ([], "no data"), ([3], "must be paths, or records")]
)
def test_what_cannot_be_scored_is_refused(model, data, message):
    with pytest.raises(jaxref.JaxrefError, match=message):
        jaxref.evaluate(jaxref.Model.from_source(*jaxref.open(model)), data)


def test_a_model_keeps_its_end_tokens_though_its_config_needs_a_key_ignored(tmp_path):
    config = tiny.with_tokenizer(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": [2, 7], "unheard_of": 1}))
    model = jaxref.load(tmp_path, ignore_keys=["unheard_of"])
    bare = jaxref.Model.from_source(*jaxref.open(tmp_path, ignore_keys=["unheard_of"]))
    assert Encoder(model).end_tokens == Encoder(bare, tmp_path / "tokenizer.json").end_tokens == {2, 7}
