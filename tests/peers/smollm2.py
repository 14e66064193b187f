"""SmolLM2-135M-Instruct, the released model that the peer tests run: as a folder, and as GGUF with its tokenizer."""

import json
from pathlib import Path

import gguf
import tokenizers
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from tests.peers import to_gguf

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def folder():
    """The model's folder in the Hugging Face cache. Files that are missing are downloaded."""
    for file in FILES:
        cached = try_to_load_from_cache(REPOSITORY, file)
        path = cached if isinstance(cached, str) else hf_hub_download(REPOSITORY, file)
    return Path(path).parent


def add_tokenizer(writer):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder() / "tokenizer.json"))
    ids, added = range(tokenizer.get_vocab_size()), tokenizer.get_added_tokens_decoder()
    writer.add_name("SmolLM2 135M Instruct")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([tokenizer.id_to_token(i) for i in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if i in added else gguf.TokenType.NORMAL for i in ids])
    gguf.SpecialVocab(folder(), load_merges=True).add_to_gguf(writer)
    writer.add_add_space_prefix(False)
    writer.add_add_bos_token(False)


def write_gguf(path, matrices, source=None):
    """`matrices` is "F32", "F16" or "BF16". llama-quantize makes the other types from the result."""
    config = json.loads((folder() / "config.json").read_text())
    to_gguf.write(path, config, to_gguf.read_tensors(source or folder()), matrices, add_tokenizer)
