"""Which tokens a server's reply means."""

from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import jaxref
from jaxref.diagnosis.servers.observed import Observer
from jaxref.diagnosis.servers.prompts import _known_variants
from jaxref.diagnosis.servers.replies import read_reply

MERGES = [("Ġ", ","), ("Ġ", "a"), ("b", "c"), ("a", "b"), ("Ġ", "Ġ"), ("ä", "»")]


@pytest.fixture
def encoder(tmp_path):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, MERGES))
    rules = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(rules), decoders.ByteLevel()
    return encoder_of(backend, tmp_path)


def encoder_of(backend, folder):
    backend.save(str(folder / "tokenizer.json"))
    return SimpleNamespace(optional_tokenizer=jaxref.load_tokenizer(folder / "tokenizer.json"))


def pieces_of(encoder, choice, count, best=None):
    """`best` gives the model's likeliest piece at each generated position."""
    backend = encoder.optional_tokenizer.backend

    def likeliest(tokens, count):
        return [backend.token_to_id(best[at]) for at in range(count)]

    reply = read_reply({"choices": [choice], "usage": {"completion_tokens": count}})
    tokens = Observer(encoder, likeliest).observed(reply, [0], greedy=bool(best))[1].tokens[1:]
    return [*map(backend.id_to_token, tokens)]


def named(names, text):
    return {"text": text, "logprobs": {"tokens": names, "token_logprobs": [-1.0] * len(names)}}


@pytest.mark.parametrize(
    ("names", "text", "pieces"),
    [
        (["a", ",", ",", "b"], "a,,b", ["a", ",", ",", "b"]),
        (["a", ",", ",", "b"], "a, ,b", ["a", ",", "Ġ,", "b"]),
        (["a", ",", "b"], None, ["a"]),
        (["ä»", "\x8a", "b"], "今b", ["ä»", "Ĭ", "b"]),
        (["\ufffd\ufffd", "\ufffd", "b"], "今b", ["ä»", "Ĭ", "b"]),
        (["", "", "", "b"], "今b", ["ä", "»", "Ĭ", "b"]),
        (["bytes:\\xe4\\xbb", "bytes:\\x8a"], None, ["ä»", "Ĭ"]),
        (["", "", "", "", "", "b"], "今今b", []),
    ],
)
def test_a_name_is_a_token_only_if_the_text_leaves_no_doubt(encoder, names, text, pieces):
    assert pieces_of(encoder, named(names, text), len(names)) == pieces


@pytest.mark.parametrize(
    ("count", "best", "pieces"),
    [(2, ["x", "x"], ["a", "bc"]), (2, ["ab", "c"], ["ab", "c"]), (3, "abc", [*"abc"]), (3, "xxx", [])],
)
def test_a_text_alone_is_cut_as_the_model_would_and_held_to_its_count(encoder, count, best, pieces):
    assert pieces_of(encoder, {"text": "abc"}, count, best) == pieces


def test_the_space_that_a_tokenizer_drops_is_put_back(tmp_path):
    pieces = ["▁", "a", "b", "\n", "▁a", "▁b"]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    encoder = encoder_of(backend, tmp_path)
    assert pieces_of(encoder, named(["a", "b", "b"], " ab b"), 3) == ["▁a", "b", "▁b"]
    for first in ("▁a", "a"):
        assert pieces_of(encoder, {"text": "a b"}, 2, [first, "▁b"]) == [first, "▁b"]


def test_transformers_rule_for_digits_is_a_known_difference(encoder):
    backend = encoder.optional_tokenizer.backend
    (ids, sentence), *_ = _known_variants(backend.encode("a  1").ids, encoder)
    assert [*map(backend.id_to_token, ids)] == ["a", "Ġ", "Ġ", "1"] and "digits" in sentence


def test_entries_that_llama_server_leaves_out_shift_no_other(encoder):
    def rows(**more):
        entries = [
            {"id": token, "bytes": [token], "top_logprobs": [{"id": token, "logprob": -1.0}]}
            for token in (97, 169, 195, 98)
        ]
        reply = read_reply({"completion_probabilities": entries, "tokens_predicted": 6} | more)
        return Observer(encoder, None).observed(reply, [0])[1].rows

    assert rows(tokens=[97, 195, 169, 195, 195, 98]) == {0: {97: -1}, 2: {169: -1}, 5: {98: -1}}
    assert rows() == {0: {97: -1}}
