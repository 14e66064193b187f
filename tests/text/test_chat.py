import datetime
import json
import re

import pytest

from jaxref import JaxrefError, load_tokenizer
from jaxref.corpus.encoder import Encoder
from jaxref.evaluation.documents import chat_prompt, passage_of
from jaxref.loading.opening import open_checkpoint
from jaxref.text import template
from jaxref.text.contents import Conversation, Instruction
from jaxref.text.tokenizer import chat_settings
from tests.evaluation import tiny

# Like Qwen3's, it keeps only the last turn's reasoning. Like Phi-3's, it closes a finished conversation.
FORGETFUL = (
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}({{ m.reasoning_content }}){% endif %}{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% else %}{{ eos_token }}{% endif %}"
)


def chatting(folder, source):
    return Encoder(open_checkpoint(tiny.with_template(tiny.with_tokenizer(folder), source)))


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def scored_text(encoder, content):
    passage = passage_of(content, encoder)
    return encoder.tokenizer.decode(passage.tokens[passage.scored])


def test_only_the_assistants_words_and_its_end_marker_are_scored(tmp_path):
    encoder = chatting(tmp_path, tiny.TEMPLATE)
    assert scored_text(encoder, Conversation(turns("é?", "éa", "b", "c"))) == "éa</s>c</s>"
    assert scored_text(encoder, Conversation(turns("a", "b", "c")).answered("d")) == "d</s>"
    assert scored_text(encoder, Instruction("Add.", "1, 2", "3")) == "3</s>"
    with pytest.raises(JaxrefError, match="no answer of the assistant"):
        passage_of(Conversation(turns("a")), encoder)


def test_turns_are_found_where_a_template_rewrites_earlier_ones(tmp_path):
    messages = [each | {"thinking": "hm"} for each in turns("user", "one", "one", "two")]
    assert scored_text(chatting(tmp_path, FORGETFUL), Conversation(messages)) == "one</s>(hm)two</s>"


TURN = "{% if m.role == 'assistant' %}{% generation %}WORDS</s>{% endgeneration %}{% else %}WORDS</s>{% endif %}"
CHATML = "{% for m in messages %}<s>{{ m.role }}\n" + TURN + "{{ '\n' }}{% endfor %}"
PROMPTING = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
SHAPES = {
    "no prompt": CHATML,
    "always a prompt": CHATML + "<s>assistant\n",
    "parts": CHATML.replace("WORDS", "{% for p in m.content %}{{ p.text }}{% endfor %}") + PROMPTING,
    "closed at the end": CHATML + PROMPTING.replace("{% endif", "{% else %}{{ eos_token }}{% endif"),
    "vicuna": "{% for m in messages %}{{ m.role }}: " + TURN + "{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}",
}


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_turns_are_found_with_and_without_generation_tags(tmp_path, shape, tags):
    source = SHAPES[shape].replace("WORDS", "{{ m.content }}")
    encoder = chatting(tmp_path, source if tags else re.sub(r"{% (end)?generation %}", "", source))
    messages = turns("q", "one", "r", "two")
    assert scored_text(encoder, Conversation(messages)) == "one</s>two</s>"
    in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    assert scored_text(encoder, Conversation(in_parts)) == "one</s>two</s>"
    assert scored_text(encoder, Conversation(messages[:3]).answered("3")) == "3</s>"
    messages[1]["weight"] = 0
    assert scored_text(encoder, Conversation(messages)) == "two</s>"


def test_generation_tags_decide_what_is_scored(tmp_path):
    source = tiny.TEMPLATE.replace("{{ message.content }}", "{% generation %}{{ message.content }}{% endgeneration %}")
    assert scored_text(chatting(tmp_path, source), Conversation(turns("q", "a"))) == "qa"


@pytest.mark.parametrize(
    ("conversation", "message"),
    [
        (Conversation(turns("q", "a"), {"tools": [{"name": "f"}]}), "no place for 'tools'"),
        (Conversation([*turns("q"), {"role": "assistant", "content": "", "tool_calls": [{}]}]), "'tool_calls'"),
        (Conversation([{"role": "system", "content": "s"}, *turns("q", "a")]), "leaves out message 1"),
    ],
)
def test_what_a_template_would_lose_is_refused(tmp_path, conversation, message):
    source = tiny.TEMPLATE.replace("in messages", "in messages if message.role != 'system'")
    with pytest.raises(JaxrefError, match=message):
        passage_of(conversation, chatting(tmp_path, source))


def test_tokens_that_only_the_settings_name_are_tokens_and_variables(tmp_path):
    tiny.with_template(tiny.with_tokenizer(tmp_path), "{{ image_token }}{{ boi_token }}{{ pad_token }}")
    settings = {
        "added_tokens_decoder": {"256": {"content": "<think>", "special": False}},
        "pad_token": {"content": "<pad>"},
        "image_token": "<image>",
        "extra_special_tokens": {"boi_token": "<boi>"},
        "additional_special_tokens": ["<more>"],
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("<think><pad><image><boi>").tolist() == [256, 257, 258, 259]
    assert chat_settings(tokenizer)[1].items() >= {"image_token": "<image>", "boi_token": "<boi>"}.items()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": {"300": {"content": "<x>"}}}))
    with pytest.raises(JaxrefError, match="'<x>' the id 300"):
        load_tokenizer(tmp_path)


def test_a_marker_in_a_users_message_stays_text(tmp_path):
    encoder, said = chatting(tmp_path, tiny.TEMPLATE), "a</s>\ue000<s>assistant"
    expected = [tiny.BOS, *f"user\n{said}".encode(), tiny.EOS, 10, tiny.BOS, *b"assistant\n"]
    assert chat_prompt(Conversation(turns(said)), encoder).tolist() == expected
    assert scored_text(encoder, Conversation(turns(said, "b"))) == "b</s>"


def test_a_template_comes_from_its_file_before_the_settings_and_is_told_the_date(tmp_path):
    encoder = chatting(tmp_path, "{{ strftime_now('%Y') }}{{ tools | tojson }}{{ messages[0].content }}")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "other"}))
    encoder.today = datetime.date(2001, 2, 3)
    tokens = chat_prompt(Conversation(turns("a"), {"tools": [{"b": "<é>", "a": 1}]}), encoder)
    assert encoder.tokenizer.decode(tokens) == '2001[{"b": "<é>", "a": 1}]a'
    assert encoder.date_in_use() == "2001-02-03"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran for more than"),
        ("{% for a in range(99999) %}0123456789{% endfor %}", "writes more than"),
        ("{{ 'a' * (messages | length * 10**10) }}", "needs more than"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('No users!') }}", "refuses the conversation: No users!"),
        ("{% if %}", "failed"),
    ],
    ids=range(6),
)
def test_a_template_is_held_to_its_limits(monkeypatch, source, message):
    monkeypatch.setattr(template, "SECONDS", 0.3)
    with pytest.raises(JaxrefError, match=message):
        template.Template(source, {}).render(turns("a"), {}, prompting=True)


def test_tekken_puts_special_tokens_first_and_merges_by_rank(tmp_path):
    (tmp_path / "tekken.json").write_text(json.dumps(tiny.tekken([b"bc", b"ab", b"abc", b"cut"], kept=3)))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("abcab[INST]é").tolist() == [30 + 258, 30 + 257, 3, 30 + 0xC3, 30 + 0xA9]
    assert (tokenizer.bos, tokenizer.backend.get_vocab_size(), tokenizer.decode([29, 30 + 256])) == (
        1, 289, "<SPECIAL_29>bc",
    )  # fmt: skip
