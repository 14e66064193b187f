import itertools
import random

import pytest
from gguf import TokenType
from tokenizers import pre_tokenizers
from tokenizers.decoders import DecodeStream

from jaxref.errors import CheckpointError, JaxrefError, UnsupportedError
from jaxref.text.gguf_tokenizer import build_tokenizer, special_ids
from jaxref.text.pre_tokenizers import PRE_TOKENIZERS
from tests.vocabularies import awkward_text, metadata

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
BYTE_LEVEL = [pre for pre, rules in PRE_TOKENIZERS.items() if not rules.over_characters]


def with_types(tokens, control, user_defined):
    types = [TokenType.NORMAL] * len(tokens) + [TokenType.CONTROL] * len(control)
    types += [TokenType.USER_DEFINED] * len(user_defined)
    return metadata(tokens=[*tokens, *control, *user_defined], token_type=list(map(int, types)))


def byte_level(pre="gpt-2", merges=(), extra=(), control=(), user_defined=(), without="", **keys):
    alphabet = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(without))
    tokens = [*alphabet, *dict.fromkeys(merge.replace(" ", "") for merge in merges), *extra]
    return with_types(tokens, control, user_defined) | metadata(model="gpt2", pre=pre, merges=list(merges), **keys)


def sentencepiece(scores, control=(), user_defined=(), **keys):
    pieces = dict.fromkeys([*BYTES, "▁", "a", "b", "c"], 0.0) | scores
    every_score = [*pieces.values()] + [0.0] * (len(control) + len(user_defined))
    return with_types(list(pieces), control, user_defined) | metadata(model="llama", scores=every_score, **keys)


def over_characters(pre, scheme="never", **keys):
    keys |= {"model": "gpt2", "pre": pre, "merges": ["▁ a"], "metaspace.prepend_scheme": scheme}
    return with_types([*BYTES, "▁", "a", "▁a"], ["<c>"], ()) | metadata(**keys)


def pieces(file, text, as_plain_text=False):
    tokenizer = build_tokenizer(file)
    tokenizer.encode_special_tokens = as_plain_text
    return [file["tokenizer.ggml.tokens"][i] for i in tokenizer.encode(text, add_special_tokens=False).ids]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "It|'|S| 12345| | camelCase|!|\r|\n|e|\u0301|x"),
        ("smollm", "It|'|S| |1|2|3|4|5| | camelCase|!|\r|\n|e|\u0301|x"),
        ("llama-bpe", "It|'S| |123|45| | camelCase|!\r\n|e|\u0301x"),
        ("qwen2", "It|'S| |1|2|3|4|5| | camelCase|!\r\n|e|\u0301x"),
        ("qwen35", "It|'S| |1|2|3|4|5| | camelCase|!\r\n|e\u0301x"),
        ("gpt-4o", "It'S| |123|45| | camel|Case|!\r\n|e\u0301x"),
        ("tekken", "It|'S| |1|2|3|4|5| | camel|Case|!\r\n|e\u0301x"),
        ("pixtral", "It|'S| |1|2|3|4|5| | camel|Case|!\r\n|e\u0301x"),
        ("tekken-num3", "It|'S| |12|345| |1|234|567| camel|Case|!\r\n"),
        ("cohere2moe", "It'S| |12|345|x|1|234| | camelCase|!\r\n/|e\u0301x"),
        ("afmoe", "It|'S| |12|345| | |6| camelCase|!\r\n|e\u0301x|中ꀀไ|ทย|~."),
        ("laguna", "It|'S| |1|2| camelCase|!\r|\n\n| |\n|e|\u0301x"),
        ("seed-coder", "It|'S| |1|2| camelCase|!|\r\n|e|\u0301x"),
        ("exaone-moe", "It|'S| |1|2| | camelCase e\u0301 x| | y|!\r|\n"),
        ("youtu", "It'S| |1|2| | camelCase|!\r\n|e\u0301x|中ひ|한|ㄅ|。…|."),
        ("gpt-4o", "1|\u0301|Z|2|\u0301Za"),
        ("llama4", "हिन्दी| भाषा"),
        ("kimi-k2", "It'S| |123|45| | camelCase|!\r\n|e|\u0301x|中文|ひら| |中|'s"),
        ("joyai-llm", "It|'S| |123|45| | camelCase|!\r\n|e\u0301x|中文|~."),
        ("deepseek-v3", "It|'S| |123|45| | camelCase|!\r\n|e\u0301x|中文|~."),
        ("deepseek-llm", "It|'|S| |12345| | camelCase|!|\r|\n|e|\u0301|x|中文"),
        ("deepseek-coder", "It|'|S| |1|2|3|4|5| | camelCase|!|\r|\n|e|\u0301|x|中文"),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_words(pre, words):
    text = words.replace("|", "")
    cuts = build_tokenizer(byte_level(pre)).pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cuts) == words


@pytest.mark.parametrize("file", [*map(byte_level, BYTE_LEVEL), sentencepiece({"▁a": -1.0}), over_characters("gemma4")])
def test_decoding_gives_the_text_back_whole_and_as_a_stream(file):
    tokenizer, text = build_tokenizer(file), " " + awkward_text(0, 200).replace("▁", "")
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    assert tokenizer.decode(ids) == text
    stream = DecodeStream(skip_special_tokens=False)
    assert "".join(stream.step(tokenizer, i) or "" for i in ids) == text
    assert tokenizer.encode("").ids == [] and tokenizer.decode([]) == ""


def test_a_merge_listed_twice_keeps_its_first_rank():
    assert pieces(byte_level(merges=["b c", "a b", "b c"]), "abc") == ["a", "bc"]


@pytest.mark.parametrize("pre", BYTE_LEVEL)
def test_only_some_families_take_a_word_that_no_merge_leads_to(pre):
    takes = pre in (
        "llama-bpe",
        "llama3",
        "llama-v3",
        "falcon3",
        "falcon-h1",
        "lfm2",
        "glm4",
        "glm5",
        "tekken",
        "pixtral",
        "tekken-num3",
        "midm-2.0",
        "inkling2",
        "youtu",
    )
    assert pieces(byte_level(pre, extra=["abc"]), "abc") == (["abc"] if takes else ["a", "b", "c"])


def test_a_byte_without_a_token_is_dropped_but_still_parts_its_neighbours():
    assert pieces(byte_level(merges=["a b"], without="x"), "axbab") == ["a", "b", "ab"]


def test_plain_text_hides_control_tokens_but_not_user_defined_ones():
    file = byte_level(control=["<c>"], user_defined=["<u>"])
    assert pieces(file, "<c>a<u>") == ["<c>", "a", "<u>"]
    assert pieces(file, "<c>a<u>", as_plain_text=True) == ["<", "c", ">", "a", "<u>"]


def test_some_tokens_get_their_type_from_their_text():
    file = byte_level(extra=["<eos>"], control=["<|start|>"])
    assert pieces(file, "<eos><|start|>") == ["<eos>", "<|start|>"]
    assert pieces(file, "<eos><|start|>", as_plain_text=True) == [*"<eos>", "<|start|>"]


def join_by_score(scores, text):
    """SentencePiece's definition: join the neighbours that make the best token, the leftmost of equals first."""
    symbols = list(text)
    while pairs := [(-scores[a + b], i) for i, (a, b) in enumerate(itertools.pairwise(symbols)) if a + b in scores]:
        _, i = min(pairs)
        symbols[i : i + 2] = [symbols[i] + symbols[i + 1]]
    return symbols


@pytest.mark.parametrize("seed", range(20))
def test_sentencepiece_joins_by_score(seed):
    rng = random.Random(seed)
    words = dict.fromkeys("".join(rng.choices("▁abc", k=rng.randint(2, 5))) for _ in range(150))
    scores = {word: -rng.random() for word in words if set(word) != {"▁"}}
    scores |= dict.fromkeys(["▁" * length for length in range(2, 17)], rng.choice([0.0, -1e9]))
    text = "".join(rng.choices(["a", "b", "c", " ", " " * 7], k=150))
    assert pieces(sentencepiece(scores), text) == join_by_score(scores, "▁" + text.replace(" ", "▁"))


def test_sentencepiece_spells_other_characters_in_bytes():
    assert pieces(sentencepiece({}), "aé\n") == ["▁", "a", "<0xC3>", "<0xA9>", "<0x0A>"]


def test_the_space_prefix_opens_the_text_and_follows_each_added_token():
    tokens = {"scores": {"▁a": -1.0}, "control": ["<c>"], "user_defined": ["<u>"]}
    assert pieces(sentencepiece(**tokens), "a<c>a<u><c> a") == ["▁a", "<c>", "▁a", "<u>", "<c>", "▁", "▁a"]
    assert pieces(sentencepiece(**tokens, add_space_prefix=False), "a<c>a a") == ["a", "<c>", "a", "▁a"]


@pytest.mark.parametrize("scheme", ["never", "first", "always"])
def test_a_prepend_scheme_changes_nothing_in_sentencepiece(scheme):
    file = sentencepiece({"▁a": -1.0}, control=["<c>"]) | metadata(**{"metaspace.prepend_scheme": scheme})
    assert pieces(file, "a<c>a") == ["▁a", "<c>", "▁a"]
    assert pieces(file | metadata(add_space_prefix=False), "a<c>a") == ["a", "<c>", "a"]


def test_byte_level_bpe_may_say_that_it_never_prepends():
    assert pieces(byte_level(**{"metaspace.prepend_scheme": "never"}), "a") == ["a"]


def test_bpe_over_characters_prepends_a_space_only_at_the_start_and_only_if_there_is_none():
    file = over_characters("domyn-small", "first")
    assert pieces(file, "a\na<c>a") == ["▁a", "<0x0A>", "a", "<c>", "a"]
    assert pieces(file, " a") == ["▁a"] and pieces(file, "<c>a") == ["<c>", "a"]
    tokenizer = build_tokenizer(file)
    assert tokenizer.decode(tokenizer.encode("a a").ids) == "a a"
    assert pieces(over_characters("domyn-small"), "a a") == ["a", "▁a"]


def test_phi3s_markers_swallow_the_white_space_after_them():
    file = sentencepiece({}, control=["<s>", "<|user|>"]) | {"general.name": "Phi3"}
    assert pieces(file, "<|user|>\n a<s>\n") == ["<|user|>", "▁", "a", "<s>", "▁", "<0x0A>"]


@pytest.mark.parametrize(
    ("file", "bos"),
    [
        (sentencepiece({}), 1),
        (sentencepiece({}, bos_token_id=0), 0),
        (sentencepiece({}, add_bos_token=False), None),
        (byte_level("llama-bpe", bos_token_id=7), 7),
        (byte_level("tekken", bos_token_id=7), 7),
        (byte_level("llama-bpe", bos_token_id=7, add_bos_token=False), None),
        (byte_level("pixtral", bos_token_id=7), 7),
        (byte_level("tekken-num3", bos_token_id=7), 7),
        (over_characters("gemma4", bos_token_id=7, add_bos_token=False), 7),
        (over_characters("domyn-small", bos_token_id=7), None),
        (byte_level("qwen2", bos_token_id=7), None),
        (byte_level("qwen2", bos_token_id=7, add_bos_token=True), 7),
    ],
)
def test_bos_follows_the_file_and_then_the_family(file, bos):
    assert special_ids(file)[0] == bos


def test_generation_ends_at_stated_ids_and_at_known_markers():
    file = byte_level(control=["<|im_start|>", "<|im_end|>", "<|end|>"], eos_token_id=5, eot_token_id=6)
    assert special_ids(file)[1] == {5, 6, 257, 258}


@pytest.mark.parametrize("marker", ["<|eot|>", "[e~[", "<|ifm|im_end|>"])
def test_a_marker_ends_generation_whatever_its_stated_type(marker):
    file = byte_level(extra=[marker], eos_token_id=5)
    assert special_ids(file)[1] == {5, 256} and pieces(file, f"a{marker}") == ["a", marker]


def test_the_end_of_one_gpt_oss_message_does_not_end_generation():
    file = byte_level(control=["<|end|>", "<|return|>", "<|call|>"], eos_token_id=257)
    assert special_ids(file)[1] == {257, 258}


@pytest.mark.parametrize(
    ("file", "error", "named"),
    [
        ({}, CheckpointError, "tokenizer.ggml.model is missing"),
        (metadata(model="none"), CheckpointError, "has no tokenizer"),
        (metadata(model="bert"), UnsupportedError, "'bert'"),
        (byte_level("novel"), UnsupportedError, "tokenizer.ggml.pre is 'novel'"),
        (byte_level(None), CheckpointError, "tokenizer.ggml.pre is missing"),
        (byte_level(extra=["a"]), CheckpointError, "'a' twice"),
        (byte_level(extra=["\udcff"]), CheckpointError, "not UTF-8"),
        (byte_level(merges=["ab c"]), CheckpointError, "'ab c'"),
        (byte_level(token_type=[1]), CheckpointError, "token_type has 1 entries for 256 tokens"),
        (byte_level(**{"metaspace.prepend_scheme": "first"}), UnsupportedError, "prepend_scheme"),
        (over_characters("domyn-small", "always"), UnsupportedError, "prepend_scheme is 'always'"),
        (sentencepiece({}, **{"metaspace.prepend_scheme": "last"}), CheckpointError, "prepend_scheme must be"),
        (sentencepiece({"ab": float("nan")}), CheckpointError, "scores holds NaN"),
        (sentencepiece({"ab": -1e3, "bc": -1e3}), UnsupportedError, "'ab' and 'bc' the same score"),
        (sentencepiece({"ax": -1.0}), UnsupportedError, "'ax' but not its character 'x'"),
        (metadata(model="llama", tokens=["a"], scores=[0.0]), CheckpointError, "every byte"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(file, error, named):
    with pytest.raises(error, match=f"{named}.*--tokenizer"):
        build_tokenizer(file)


@pytest.mark.parametrize("keys", [{"bos_token_id": 9999}, {"eos_token_id": -1}, {"add_bos_token": "yes"}], ids=str)
def test_bad_special_ids_are_refused_by_name(keys):
    with pytest.raises(CheckpointError, match=f"{next(iter(keys))}.*--tokenizer"):
        special_ids(sentencepiece({}, **keys))


@pytest.mark.parametrize("file", [byte_level("llama-bpe", ["a b"]), sentencepiece({"ab": -1.0})])
def test_a_value_of_the_wrong_kind_is_refused_under_any_key(file):
    keys = [*file, *metadata(add_bos_token=0, bos_token_id=0, eos_token_id=0)]
    for key, value in itertools.product(keys, [1.5, "x", [[]], [b"x"], ["x", 1]]):
        with pytest.raises(JaxrefError, match=f"{key}.*--tokenizer"):
            build_tokenizer(file | {key: value})
            special_ids(file | {key: value})
