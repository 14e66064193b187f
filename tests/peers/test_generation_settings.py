"""The lm-eval adapter reads `generation_config.json` as the harness's `hf` model does."""

import json
from types import SimpleNamespace

import pytest
from lm_eval.models.huggingface import HFLM
from transformers import PreTrainedTokenizerFast

from jaxref.evaluation.lm_eval import JaxrefLM
from tests.evaluation import tiny

ASCII = {"suppress_tokens": [0, *range(3, 32), *range(127, 256)]}


@pytest.mark.parametrize(
    "stored",
    [
        {"repetition_penalty": 3.0, "do_sample": True, "temperature": 0.7, "min_p": 0.2, "presence_penalty": 2},
        {"repetition_penalty": 0.5, "max_new_tokens": 20},
        {"begin_suppress_tokens": list(range(64, 127)), "eos_token_id": list(range(97, 104))},
    ],
)
def test_the_same_text_is_generated(tmp_path, stored):
    folder = tiny.with_tokenizer(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps(ASCII | stored))
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="</s>")
    theirs = HFLM(str(folder), tokenizer=tokenizer, dtype="float64", device="cpu", max_length=128)
    requests = [SimpleNamespace(args=(tiny.TEXT[at : at + 34], {"until": [], "max_gen_toks": 12})) for at in (0, 9)]
    assert JaxrefLM(folder).generate_until(requests, True) == theirs.generate_until(requests, True)
