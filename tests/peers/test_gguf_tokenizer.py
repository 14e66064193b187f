"""Tokenizers built from GGUF metadata give llama-tokenize's ids."""

import re
import unicodedata

import gguf
import pytest
import regex
import tokenizers

import jaxref
from jaxref.checkpoint.gguf_file import open_gguf
from jaxref.checkpoint.locate import locate
from jaxref.text.gguf_tokenizer import build_tokenizer, special_ids
from jaxref.text.pre_tokenizers import PRE_TOKENIZERS
from tests import vocabularies
from tests.peers import smollm2
from tests.vocabularies import CONTROL, USER_DEFINED, awkward_text

MARKERS = [*CONTROL, *USER_DEFINED, "THEtheab"]
_MARKS = "[\u0301\u030a\u093e-\u094d\ufe0f]"
# conda-forge's build 9222 predates some names, and corrections that we follow, and tests/text holds. For each
# pre-tokenizer that they touch: the name under which that build has its rules, and the text that it cuts otherwise.
OUTDATED = {
    **{pre: (pre, _MARKS) for pre in ("gpt-4o", "llama4", "minimax-m2", "kanana2", "tekken")},
    **{pre: (pre, "~") for pre in ("deepseek-v3", "joyai-llm", "hunyuan-dense", "afmoe")},
    **dict.fromkeys(("glm4", "glm5"), ("llama-bpe", "(?!)")),
    "pixtral": ("tekken", _MARKS),
    "tekken-num3": ("tekken", rf"{_MARKS}|\p{{N}}(?=(?:{_MARKS})*\p{{N}})"),
    "talkie": ("gpt-4o", _MARKS),
    "inkling2": ("tekken", rf"{_MARKS}|['\p{{N}}]"),
    "mellum2": ("smollm", "(?!)"),
    "domyn-edge": ("qwen2", "(?!)"),
    "laguna": ("qwen2", "\n"),
    "cohere2moe": ("tiny_aya", "(?!)"),
    "hy_v4": ("hunyuan-dense", "~"),
}
BYTE_LEVEL = {pre: rules for pre, rules in PRE_TOKENIZERS.items() if not rules.over_characters}
# The other names of the same rules need only enough text to tell these from the rest.
FIRST_NAMES = {rules: pre for pre, rules in reversed(BYTE_LEVEL.items())}.values()


@pytest.fixture
def write(tmp_path):
    """Writes metadata as a GGUF file without tensors, which is all that llama-tokenize needs."""

    def written(metadata):
        writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
        adders = {bool: writer.add_bool, int: writer.add_uint32, str: writer.add_string, list: writer.add_array}
        for key, value in metadata.items():
            adders[type(value)](key, value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return tmp_path / "vocabulary.gguf"

    return written


def assert_same_ids(llama_cpp, path, metadata, text, readings=(True, False)):
    tokenizer, (bos, _) = build_tokenizer(metadata), special_ids(metadata)
    for parse_special in readings:
        tokenizer.encode_special_tokens = not parse_special
        ours = ([] if bos is None else [bos]) + tokenizer.encode(text, add_special_tokens=False).ids
        theirs = llama_cpp.tokenize(path, text, parse_special, add_bos=True)
        if ours != theirs:
            same = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(theirs))
            near = [[tokenizer.id_to_token(i) for i in ids[max(same - 3, 0) : same + 4]] for ids in (ours, theirs)]
            pytest.fail(f"{parse_special=}, at token {same}: we have {near[0]} and llama.cpp has {near[1]}")


@pytest.mark.parametrize("pre", BYTE_LEVEL)
def test_byte_level_ids_are_llama_cpps(llama_cpp, write, pre):
    keys = {"add_bos_token": False} if pre.startswith(("glm", "inkling")) else {}
    fragments, readings = (30_000, (True, False)) if pre in FIRST_NAMES else (5000, (True,))
    metadata, text = vocabularies.byte_level(pre, **keys), awkward_text(pre, fragments, MARKERS)
    name, mistaken = OUTDATED.get(pre, (pre, "(?!)"))
    path = write(metadata | vocabularies.metadata(pre=name))
    assert_same_ids(llama_cpp, path, metadata, regex.sub(mistaken, "", text), readings)


@pytest.mark.parametrize(
    ("pre", "name"), [("gemma4", "gemma4"), ("sarvam-moe", "sarvam-moe"), ("domyn-small", "sarvam-moe")]
)
def test_ids_over_characters_are_llama_cpps(llama_cpp, write, pre, name):
    metadata = vocabularies.over_characters(pre, bos_token_id=1, add_bos_token=False)
    path = write(metadata | vocabularies.metadata(pre=name))
    assert_same_ids(llama_cpp, path, metadata, awkward_text(pre, 5000, MARKERS))


@pytest.mark.parametrize("space_score", [-1e9, 0.0], ids=["spaces last", "spaces first"])
@pytest.mark.parametrize("keys", [{}, {"add_space_prefix": False}, {"add_bos_token": False}], ids=str)
def test_sentencepiece_ids_are_llama_cpps(llama_cpp, write, space_score, keys):
    metadata = vocabularies.sentencepiece(space_score, **keys)
    runs = "".join(" " * length + "a" for length in range(70))
    assert_same_ids(llama_cpp, write(metadata), metadata, runs + awkward_text(str(keys), 30_000, MARKERS))


def test_phi3_markers_swallow_white_space_as_in_llama_cpp(llama_cpp, write):
    metadata = vocabularies.sentencepiece() | {"general.name": "Phi 3 Mini (Phi-3)"}
    text = "".join(f"a {marker}{space}b" for marker in [*CONTROL, "<think>"] for space in ["", " ", "\n", " \r\n  "])
    assert_same_ids(llama_cpp, write(metadata), metadata, text)


@pytest.mark.parametrize(
    ("markers", "keys"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<end_of_turn>", "<eos>", "<|end|>"], {"eos_token_id": 2}),
        (["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"], {}),
        (["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], {}),
        (["<fim_prefix>", "<fim_pad>", "<reponame>"], {"fim_pre_token_id": 3, "fim_pad_token_id": 1}),
        (["<\uff5cend▁of▁sentence\uff5c>", "<\uff5cfim▁hole\uff5c>"], {"eot_token_id": 40, "eom_token_id": 41}),
        (["<|tool_response>", "<turn|>", "<|end|>", "<|calls|>", "<|flush|>"], {}),
    ],
)
def test_tokens_known_by_their_text_have_llama_cpps_roles(llama_cpp, write, markers, keys):
    metadata = vocabularies.byte_level("gpt-4o", markers, **keys)
    path = write(metadata)
    assert_same_ids(llama_cpp, path, metadata, " and ".join([*markers, *CONTROL]))
    log = llama_cpp.tool("llama-tokenize", "-m", path, "-p", "a", "--ids").stderr
    assert special_ids(metadata)[1] == {int(found) for found in re.findall(r"EOG token += (\d+)", log)}


def metadata_of(path):
    return open_gguf(locate(path).folder, path.name)[0]


@pytest.mark.parametrize("name", ["command-r", "mpt", "gpt-2", "starcoder"])
def test_llama_cpps_own_cases_have_their_ids(llama_cpp_source, name):
    path = llama_cpp_source / "models" / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    tokenizer = build_tokenizer(metadata_of(path))
    assert [tokenizer.encode(text).ids for text in texts] == expected


def test_gpt_neox_ids_are_its_publishers_although_the_file_names_no_pre_tokenizer(llama_cpp_source):
    tokenizer = build_tokenizer(metadata_of(llama_cpp_source / "models" / "ggml-vocab-gpt-neox.gguf"))
    text = unicodedata.normalize("NFC", awkward_text(0, 5000, ["<|endoftext|>"]))
    assert tokenizer.encode(text).ids == jaxref.load_tokenizer("EleutherAI/pythia-70m").encode(text).tolist()


@pytest.fixture(scope="module")
def smollm2_metadata(smollm2_gguf):
    return metadata_of(smollm2_gguf("Q8_0"))


def test_smollm2_ids_are_llama_cpps(llama_cpp, smollm2_gguf, smollm2_metadata):
    assert_same_ids(llama_cpp, smollm2_gguf("Q8_0"), smollm2_metadata, awkward_text(0, 30_000, MARKERS))


def test_smollm2_ids_are_its_publishers(smollm2_metadata):
    # SmolLM2 has no token for this byte. Both programs drop it, but only `tokenizers` merges across the gap.
    text = awkward_text(1, 30_000, ["<|im_start|>", "<|im_end|>"]).replace("\x04", "")
    published = tokenizers.Tokenizer.from_file(str(smollm2.folder() / "tokenizer.json"))
    assert build_tokenizer(smollm2_metadata).encode(text).ids == published.encode(text).ids


def test_gemma_4s_ids_are_llama_cpps(llama_cpp, llama_cpp_source):
    path = llama_cpp_source / "models" / "ggml-vocab-gemma-4.gguf"
    metadata = open_gguf(locate(path).folder, path.name)[0]
    runs = "".join(f"{' ' * length}a{chr(10) * length}" for length in range(70))
    markers = ["<bos>", "<|turn>", "<turn|>", "<|channel>", "<|tool_response>", "</s>"]
    assert_same_ids(llama_cpp, path, metadata, runs + awkward_text(4, 30_000, markers))
