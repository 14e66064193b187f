import numpy as np
import pytest

from jaxref.text import tokenising
from jaxref.text.gguf_tokenizer import build_tokenizer
from jaxref.text.tokenizer import Tokenizer
from tests import vocabularies

TEXTS = {
    "awkward": vocabularies.awkward_text(0, 6000, ["<|im_start|>", "<think>"]),
    "one word": "ab" * 3000 + "a" * 5001,
    "digits": "x" + "1234567890" * 1000,
    "spaces": "a" + " " * 9001 + "\nb",
    "no spaces": "中文ひらがな😀" * 1500,
}


@pytest.fixture(scope="module", params=["llama-bpe", "smollm", "sentencepiece"])
def tokenizer(request):
    name = request.param
    return Tokenizer(
        build_tokenizer(vocabularies.sentencepiece() if name == "sentencepiece" else vocabularies.byte_level(name)),
        None,
    )


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", TEXTS)
def test_stretches_give_the_ids_of_the_whole_text(tokenizer, name, special, monkeypatch):
    monkeypatch.setattr(tokenising, "STRETCH", 499)
    monkeypatch.setattr(tokenising, "MARGIN", 100)
    text = TEXTS[name]
    pieces = list(tokenising.tokenise([text[:777], "", text[777:]], tokenizer, special=special))
    ids, sizes = np.concatenate(pieces, axis=1)
    np.testing.assert_array_equal(ids, tokenizer.encode(text, special=special))
    assert sizes.sum() == len(text.encode())
    assert max(piece[1].sum() for piece in pieces) < sizes.sum() / 4


@pytest.mark.parametrize("length", range(3))
def test_a_long_number_is_still_grouped_from_its_end(length, monkeypatch):
    monkeypatch.setattr(tokenising, "STRETCH", 498)
    monkeypatch.setattr(tokenising, "MARGIN", 100)
    tokenizer = Tokenizer(build_tokenizer(vocabularies.byte_level("cohere2moe")), None)
    text = "x" + "1234567890" * 200 + "1" * length + " the end" * 200
    ids, _ = np.concatenate(list(tokenising.tokenise([text], tokenizer)), axis=1)
    np.testing.assert_array_equal(ids, tokenizer.encode(text))
