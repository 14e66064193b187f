"""Small tokenizers as GGUF metadata, trained on text that is awkward to tokenise."""

import functools
import json
import random

from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

FRAGMENTS = [
    *["the", " the", "The", "THE", "camelCase", "HTTPServer", "a", "b", "ab", "Z", "naïve", "ÉCOLE", "Straße", "ǅ"],
    *["'s", "'S", "'t", "'re", "'RE", "'Ve", "'m", "'ll", "'lL", "'d", "'", "'\u017f", "\u2019s"],
    *["1", "23", "4567", "1234567890", "3.14", "²", "½", "٣٤", "\uff11\uff12", "Ⅷ"],
    *[" ", " ", " ", "  ", "   ", " " * 19, "\t", "\n", "\n\n", "\r\n", "\r", "\v", "\f"],
    *["\x85", "\xa0", "\u2003", "\u2028", "\u3000", "\u200b", "\u180e", "\ufeff", "\x04", "\x1c", "\x7f"],
    *".,!?/\\-_~`^$+<=>|@#%&*()[]{}:;\"",
    *["...", "//", "—", "“", "。", "\uff01", "€", "©", "▁"],
    *["e\u0301", "\u0301", "A\u030a", "हिन्दी", "ไทย", "Привет", "МИР", "λόγος", "שלום", "\u02b0"],
    *["中文", "一", "龦", "ひらがな", "カタカナー", "・", "한국어", "𠀀", "𐐀"],
    *["ㄅ", "ㄱ", "\uff76", "ꀀ", "ក", "\uff0c", "…"],
    *["😀", "👩\u200d💻", "❤\ufe0f", "🇫🇷", "\ue000", "\u0378"],
]  # fmt: skip
CONTROL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
USER_DEFINED = ["<think>", "</think>", "\t\t", "\t\t\t"]


def awkward_text(seed, fragments, markers=()):
    return "".join(random.Random(seed).choices([*FRAGMENTS, *markers], k=fragments))


def metadata(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@functools.cache
def _train(byte_level):
    """Tokens and merges. The text is not cut into words, so merges span every boundary, and a wrong cut shows."""
    tokenizer = Tokenizer(models.BPE())
    lines = [first + second for first in FRAGMENTS for second in FRAGMENTS]
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        # Emoji and line feeds are left to the byte tokens.
        lines = [line.replace(" ", "▁") for line in lines if max(line) <= "\uffff" and "\n" not in line]
        alphabet = []
    trainer = trainers.BpeTrainer(vocab_size=20_000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(lines, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(merge) for merge in model["merges"]]


def _types(tokens):
    named = dict.fromkeys(CONTROL, TokenType.CONTROL) | dict.fromkeys(USER_DEFINED, TokenType.USER_DEFINED)
    named |= {"<unk>": TokenType.UNKNOWN} | {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    return [int(named.get(token, TokenType.NORMAL)) for token in tokens]


def byte_level(pre, extra_tokens=(), **keys):
    """No merge leads to the token "THEtheab": only a pre-tokenizer that takes whole words finds it."""
    trained, merges = _train(byte_level=True)
    tokens = list(dict.fromkeys([*CONTROL, *trained, "THEtheab", *USER_DEFINED, *extra_tokens]))
    return metadata(model="gpt2", pre=pre, tokens=tokens, token_type=_types(tokens), merges=merges) | metadata(**keys)


def over_characters(pre, **keys):
    trained, merges = _train(byte_level=False)
    tokens = list(dict.fromkeys([*CONTROL, *(f"<0x{byte:02X}>" for byte in range(256)), *trained, *USER_DEFINED]))
    return metadata(model="gpt2", pre=pre, tokens=tokens, token_type=_types(tokens), merges=merges) | metadata(**keys)


def sentencepiece(space_score=-1e9, **keys):
    """As in Llama 2, runs of up to 16 spaces are tokens that share one score."""
    runs = ["▁" * length for length in range(2, 17)]
    trained = [token for token in _train(byte_level=False)[0] if "▁" * 17 not in token]
    tokens = list(
        dict.fromkeys([*CONTROL, *(f"<0x{byte:02X}>" for byte in range(256)), *trained, *runs, *USER_DEFINED])
    )
    scores = [space_score if token in runs else -float(rank) for rank, token in enumerate(tokens)]
    return metadata(model="llama", tokens=tokens, token_type=_types(tokens), scores=scores) | metadata(**keys)
