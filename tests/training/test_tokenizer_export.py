"""What a bake writes has the tokenizer and the chat template that it trained with."""

import json

import pytest

from jaxref import UnsupportedError
from jaxref.corpus.encoder import Encoder
from jaxref.loading.opening import open_checkpoint
from jaxref_training import bake
from jaxref_training.tokenizer_export import tokenizer_metadata
from tests.checkpoint.tiny import altered_gguf
from tests.evaluation import tiny
from tests.training.cases import LORA

pytestmark = pytest.mark.usefixtures("no_plot")
TEMPLATES = {"default": "new {{ eos_token }}", "tool_use": "tools"}


@pytest.fixture
def tokenizer(tmp_path):
    folder = tiny.with_tokenizer(tmp_path / "tokenizer", bos=True)
    stated = [{"name": name, "template": source} for name, source in TEMPLATES.items()]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": stated, "eos_token": "a"}))
    return folder


def gguf_base(path, spelling):
    tokens = [spelling.get(token) or tiny.byte_tokenizer().id_to_token(token) for token in range(256)]
    own = {"model": "llama", "tokens": tokens, "scores": [0.0] * 256, "unknown_token_id": 0, "eos_token_id": tiny.EOS}
    own["token_type"] = [2, 3, 3] + [1] * 253  # unknown, control and normal
    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return altered_gguf(path, keys=keys | {"tokenizer.chat_template": "old", "tokenizer.chat_template.rag": "old"})


def assert_has_the_tokenizer(encoder):
    templates, tokens = encoder.chat_settings
    assert (templates, tokens["eos_token"], tokens["bos_token"], encoder.bos) == (TEMPLATES, "a", "<s>", tiny.BOS)


def test_a_model_its_skill_and_its_adapter_have_the_named_tokenizer(tmp_path, corpus, tokenizer):
    base, out = tiny.with_template(tiny.with_tokenizer(tmp_path / "base"), "old"), tmp_path / "out"
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": "</s>"}))
    for _ in range(2):  # the second run must know these files for its own
        bake(base, corpus, out, tokenizer=tokenizer, **LORA)
    for encoder in (
        Encoder(open_checkpoint(out / "model")),
        Encoder(open_checkpoint(base, skill=out / "skill")),
        Encoder(open_checkpoint(out / "adapter")),
    ):
        assert_has_the_tokenizer(encoder)
    assert not (out / "model" / "special_tokens_map.json").exists()


def test_a_gguf_has_the_named_tokenizers_templates_and_added_tokens(tmp_path, corpus, tokenizer):
    base = gguf_base(tmp_path / "base.gguf", {tiny.BOS: "<spare>"})
    bake(base, corpus, tmp_path / "out", tokenizer=tokenizer, **LORA | {"polish_steps": 1})
    assert_has_the_tokenizer(Encoder(open_checkpoint(tmp_path / "out" / "model")))


def test_a_gguf_is_not_written_with_another_vocabulary(tmp_path, tokenizer):
    with pytest.raises(UnsupportedError, match="spells token 98 as 'b'"):
        tokenizer_metadata(Encoder(open_checkpoint(gguf_base(tmp_path / "base.gguf", {98: "other"})), tokenizer))
