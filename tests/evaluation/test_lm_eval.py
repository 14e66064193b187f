"""The adapter's own arguments. The peer tests hold its results to those of the harness's `hf` model."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import jaxref
from tests.evaluation import tiny

pytest.importorskip("lm_eval", reason="the adapter is an extra")

from jaxref.evaluation.lm_eval import JaxrefLM


def test_overrides_and_bos_are_applied_and_recorded(model):
    plain = JaxrefLM(model)
    changed = JaxrefLM(model, overrides={"rms_norm_eps": 0.5}, ignore_keys="use_cache", add_bos_token=True)
    stated = changed.get_model_info()["jaxref"]
    assert (stated["overrides"], stated["ignored_keys"]) == ({"rms_norm_eps": 0.5}, ["use_cache"])
    assert changed.tok_encode("a") == [stated["bos"], *plain.tok_encode("a")] == [tiny.BOS, 97]
    requests = [(("a", "b"), [97], [98])]
    assert plain._loglikelihood_tokens(requests, True) != changed._loglikelihood_tokens(requests, True)


def test_a_requests_neighbours_do_not_choose_its_longrope_factors(tmp_path):
    adapter = JaxrefLM(tiny.with_tokenizer(tmp_path, "phi3"))
    short, long = (SimpleNamespace(args=(tiny.TEXT[:size], {"until": [], "max_gen_toks": 8})) for size in (20, 30))
    assert adapter.generate_until([short, long], True)[0] == adapter.generate_until([short], True)[0]


@pytest.mark.parametrize("case", ["llama", "qwen3_5"])
def test_choices_that_share_a_context_score_as_each_does_alone(tmp_path, case):
    adapter = JaxrefLM(tiny.with_tokenizer(tmp_path, case), revision="v2", trust_remote_code=True, batch_size=2)
    text = list(tiny.TEXT.encode())
    pairs = [(text[:size], text[50 : 50 + more]) for more in (1, 3) for size in (34, 36)] + [(text[:34], [7, 8])]
    found = adapter._loglikelihood_tokens([(None, *pair) for pair in pairs], True)
    alone = [-tiny.oracle_losses(context + more, tmp_path)[-len(more) :].sum() for context, more in pairs]
    assert [score for score, _ in found] == pytest.approx(alone, rel=0, abs=1e-10)


def test_a_hook_and_the_edit_that_it_imitates_score_and_generate_alike(model):
    whole, text = jaxref.load(model), list(tiny.TEXT.encode())
    silent = whole.with_parameters({"1.down": np.zeros(whole.layout.blocks[1]["down"].shape)})
    adapters = JaxrefLM(silent, tokenizer=model), JaxrefLM(model, hooks={"1.ffn.out": lambda x: 0 * x}), JaxrefLM(model)
    requests = [(None, text[:34], [choice]) for choice in (97, 98)]
    edited, hooked, plain = ([score for score, _ in each._loglikelihood_tokens(requests, True)] for each in adapters)
    assert edited == pytest.approx(hooked, rel=0, abs=1e-12) and abs(edited[0] - plain[0]) > 1e-3
    prompts = [SimpleNamespace(args=(tiny.TEXT[at : at + 34], {"until": [], "max_gen_toks": 3})) for at in (0, 1)]
    assert adapters[0].generate_until(prompts, True) == adapters[1].generate_until(prompts, True)
    assert adapters[1].get_model_info()["jaxref"]["hooks"] == ["1.ffn.out"]
    with pytest.raises(jaxref.InputError, match="already loaded, so it takes no skill"):
        JaxrefLM(silent, tokenizer=model, skill="any")


def generated(folder, stored, **asked):
    (folder / "generation_config.json").write_text(json.dumps(stored))
    request = SimpleNamespace(args=(tiny.TEXT[:34], {"until": [], "max_gen_toks": 6} | asked))
    return JaxrefLM(folder).generate_until([request], True)[0]


def test_the_models_own_generation_settings_are_applied_unless_the_request_says_otherwise(tmp_path):
    folder, tokens = tiny.with_tokenizer(tmp_path), list(tiny.TEXT[:34].encode())
    ascii_only = {"suppress_tokens": [*range(32), *range(127, 256)]}
    for _ in range(4):
        logits = tiny.oracle_logits(tokens)[-1]
        logits[tokens] = np.where(logits[tokens] > 0, logits[tokens] / 0.2, logits[tokens] * 0.2)
        tokens.append(32 + int(logits[32:127].argmax()))
    stored = ascii_only | {"repetition_penalty": 0.2, "max_new_tokens": 4, "do_sample": True, "min_p": 0.1, "other": 1}
    plain = generated(folder, ascii_only)
    assert generated(folder, stored) == bytes(tokens[34:]).decode() != plain[:4]
    assert generated(folder, stored, repetition_penalty=1.0) == plain[:4]
    assert generated(folder, ascii_only | {"top_k": 1}, do_sample=True, temperature=9.0) == plain


@pytest.mark.parametrize("stored", [{"num_beams": 2}, {"no_repeat_ngram_size": 2}, {"min_p": 0.1}, {"top_k": "5"}])
def test_a_stored_generation_setting_that_is_not_applied_is_refused_by_name(tmp_path, stored):
    with pytest.raises(jaxref.JaxrefError, match=f"{next(iter(stored))}=.*generation_config.json"):
        generated(tiny.with_tokenizer(tmp_path), stored, do_sample=True, temperature=1.0)
