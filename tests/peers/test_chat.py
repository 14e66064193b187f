"""Chat templates and tekken.json against transformers, and records against the datasets library."""

import json

import datasets
import pytest
import transformers
from transformers.integrations.mistral.tokenizer import MistralConverter

from jaxref import load_tokenizer
from jaxref.corpus.corpus import Corpus
from jaxref.text.chat import Chat
from jaxref.text.contents import Conversation
from jaxref.text.tokenizer import chat_settings
from tests.evaluation import tiny
from tests.text.test_formats import MEANT, NAMES, RECORDS, meanings

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolLM3-3B",
]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where <é>"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": PARAMETERS}}]
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
PLAIN = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Héllo,\n\nyou "},
    {"role": "assistant", "content": "First answer.", "reasoning_content": "Early thought."},
    {"role": "user", "content": "And then?"},
    {"role": "assistant", "content": "Second answer.", "reasoning_content": "Late thought."},
]
CALLING = [
    *PLAIN[1:4],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Rainy", "tool_call_id": "abcdefghi", "name": "weather"},
    PLAIN[-1],
]
CONVERSATIONS = [
    Conversation(PLAIN),
    Conversation(PLAIN[1:], {"enable_thinking": False}),
    Conversation(CALLING, {"tools": TOOLS}),
]


def chat_of(model):
    return Chat(tokenizer := load_tokenizer(model), *chat_settings(tokenizer), None), tokenizer


def without_unwritten(conversation, chat):
    """transformers drops what a template has no place for, and we refuse it."""

    def kept(holder, keys):
        return {key: value for key, value in holder.items() if key not in keys or key in chat.template({}).source}

    messages = [kept(each, ("reasoning_content", "tool_calls")) for each in conversation.messages]
    return Conversation(messages, kept(conversation.variables, ("tools",)))


@pytest.mark.parametrize("model", MODELS)
def test_ids_are_those_of_transformers(model):
    (chat, tokenizer), peer = chat_of(model), transformers.AutoTokenizer.from_pretrained(model)
    for each in CONVERSATIONS:
        each, source = without_unwritten(each, chat), chat.template({}).source
        ids, _, scored = chat.transcript(each)
        if "endgeneration" in source:
            marked = peer.apply_chat_template(each.messages, return_assistant_tokens_mask=True, **each.variables)
            assert scored.tolist() == list(map(bool, marked["assistant_masks"]))
        assert ids.tolist() == peer.apply_chat_template(each.messages, **each.variables)["input_ids"]
        words = tokenizer.decode(ids[scored])
        assert "First answer." in words and "Second answer." in words and "then" not in words and "Rainy" not in words
        theirs = peer.apply_chat_template(each.messages[:-1], add_generation_prompt=True, **each.variables)
        assert chat.prompt(Conversation(each.messages[:-1], each.variables)).tolist() == theirs["input_ids"]
    going_on = peer.apply_chat_template(PLAIN, continue_final_message=True, tokenize=False)
    assert chat.template({}).continued(PLAIN, {}) == going_on


@pytest.mark.parametrize("model", MODELS)
def test_a_users_marker_is_the_text_that_transformers_makes_a_token(model):
    chat, tokenizer = chat_of(model)
    peer = transformers.AutoTokenizer.from_pretrained(model)
    messages = [{"role": "user", "content": f"Say {peer.eos_token} twice"}]
    ours = chat.prompt(Conversation(messages)).tolist()
    theirs = peer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(ours) == tokenizer.decode(theirs)
    assert ours.count(peer.eos_token_id) == theirs.count(peer.eos_token_id) - 1


def test_tekken_gives_the_ids_of_transformers(tmp_path):
    words = [b"ou", b"th", b"he", b"the", b"oun", b"nt", b"ount", b"bo", b"bour", b"\xc3\xa9", b"cut"]
    special = [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>", "[THINK]"])]
    (path := tmp_path / "tekken.json").write_text(json.dumps(tiny.tekken(words, 10) | {"special_tokens": special}))
    text = f"{tiny.TEXT}[THINK]cut"
    assert load_tokenizer(path).encode(text).tolist() == MistralConverter(str(path)).converted().encode(text).ids


def test_what_the_datasets_library_holds_and_writes_is_read(tmp_path):
    dataset = datasets.Dataset.from_list([dict.fromkeys(NAMES) | record for record in RECORDS])
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.to_json(tmp_path / "a.json")
    for source in (dataset, dataset.to_iterable_dataset(), *map(str, tmp_path.iterdir())):
        assert meanings(Corpus([source])) == MEANT
