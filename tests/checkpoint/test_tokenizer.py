"""A tokenizer's BOS, and the ids that it decodes."""

import json
import pickle

import gguf
import jax.numpy as jnp
import numpy as np
import pytest

import jaxref
from tests.evaluation.tiny import BOS, byte_tokenizer


def load(folder, adds_bos=False, **files):
    byte_tokenizer(adds_bos).save(str(folder / "tokenizer.json"))
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return jaxref.load_tokenizer(folder)


@pytest.mark.parametrize(
    ("files", "bos_token"),
    [
        # As DeepSeek-V3 has it. transformers adds no BOS here unless its caller asks for one.
        ({"tokenizer_config": {"add_bos_token": True, "bos_token": {"content": "<s>"}}}, BOS),
        ({"tokenizer_config": {"bos_token": "<s>"}, "config": {"bos_token_id": 9}}, BOS),
        ({"tokenizer_config": {"bos_token": None}, "config": {"bos_token_id": 9}}, None),
        ({"tokenizer_config": {"bos_token": "<absent>"}}, 256),  # transformers adds it to the vocabulary
        ({"tokenizer_config": {}, "special_tokens_map": {"bos_token": "<s>"}}, BOS),
        ({"config": {"bos_token_id": 0}}, 0),
        ({"config": {"text_config": {"bos_token_id": 9}}}, 9),
        ({}, None),
    ],
)
def test_a_bos_that_is_not_added_is_still_known(tmp_path, files, bos_token):
    tokenizer = pickle.loads(pickle.dumps(load(tmp_path, **files)))
    assert (tokenizer.bos, tokenizer.bos_token) == (None, bos_token)


def test_the_bos_that_is_added_wins(tmp_path):
    tokenizer = load(tmp_path, adds_bos=True, tokenizer_config={"bos_token": "</s>", "add_bos_token": False})
    assert tokenizer.bos == tokenizer.bos_token == BOS


@pytest.mark.parametrize(("stated", "bos_token"), [(2, 2), (None, None), (2**32 - 1, None)])
def test_a_gguf_names_its_bos_without_adding_it(tmp_path, stated, bos_token):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("deepseek-v3")
    writer.add_token_list([*"abcdefghijklmnop", "ab"])
    writer.add_token_merges(["a b"])
    if stated is not None:
        writer.add_bos_token_id(stated)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    tokenizer = jaxref.load_tokenizer(tmp_path / "model.gguf")
    assert (tokenizer.bos, tokenizer.bos_token) == (None, bos_token)


def test_any_whole_number_or_sequence_of_them_is_decoded(tmp_path):
    tokenizer, ids = load(tmp_path), np.array([104, 105])
    for one in (104, ids[0], np.uint8(104), np.array(104), jnp.int32(104)):
        assert tokenizer.decode(one) == tokenizer.continuation(one)(one) == "h"
    for several in (ids, list(ids), iter(ids), range(104, 106), jnp.asarray(ids), list(jnp.asarray(ids)), ids[:, None]):
        assert tokenizer.decode(several) == "hi"
    assert tokenizer.decode([]) == ""


@pytest.mark.parametrize("tokens", [-1, [1 << 32], 1.5, [float("nan")], "hi", None, np.ones((2, 2), int)], ids=repr)
def test_what_is_no_id_is_refused(tmp_path, tokens):
    with pytest.raises(jaxref.InputError, match="expected a token id"):
        load(tmp_path).decode(tokens)
