"""How each `tokenizer.ggml.pre` cuts text into words before BPE.

A GGUF file only names its pre-tokenizer, so these follow llama.cpp (as of llama-cpp-python 0.3.38), also where it
departs from the publisher's tokenizer.json: it never normalises text, and it tells upper from lower case in ASCII only.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class PreTokenizer:
    # Oniguruma patterns. Each cuts the pieces that the one before left, at both ends of every match.
    patterns: tuple[str, ...]
    # A word that is a token is taken whole, whether or not the merges lead to it.
    takes_whole_words: bool = False
    # What holds when the file has no tokenizer.ggml.add_bos_token.
    adds_bos: bool = False
    # Tokens are spelled in characters, with a sign for the space, and not in bytes.
    over_characters: bool = False


_CONTRACTION = "(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_WORD_OPENER = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LINE_BREAKS = r"\n+"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*+(?!\p{N}))"  # threes, counted from a number's end
# llama.cpp cuts only after each group of digits, so the first group stays with the text before it.
_AFTER_THOUSANDS = rf"\P{{N}}*+{_THOUSANDS}|\P{{N}}+"


def _whole_words(digits: str, letters: str = r"\p{L}", word: str = "", after_signs: str = r"[\r\n]*") -> str:
    word = word or f"[{letters}]+"
    return rf"{_CONTRACTION}|{_WORD_OPENER}{word}|{digits}| ?[^\s{letters}\p{{N}}]+{after_signs}|{_SPACES}"


def _cased_words(digits: str, suffix: str = "", sees_case: bool = True) -> str:
    """Where its pattern names Unicode's classes of case, llama.cpp reads each as any letter, and so sees no case."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    shapes = (f"{upper}*{lower}+", f"{upper}+{lower}*") if sees_case else (r"[\p{L}\p{M}]+",)
    # Each shape has its own opener: an accent can open a word or be one, and the first shape is tried both ways.
    words = "|".join(_WORD_OPENER + shape + suffix for shape in shapes)
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT4O = _cased_words(_THREE_DIGITS, suffix=f"{_CONTRACTION}?")
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# DeepSeek lists its letters: those with case, as an older Unicode had them.
_DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_PUNCTUATION = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002"
_DEEPSEEK_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_DEEPSEEK_SIGNS = r"[\p{P}\p{S}]"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_V3_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+"
    rf"|[^\r\n\p{{L}}{_DEEPSEEK_SIGNS}]?[\p{{L}}\p{{M}}]+| ?{_DEEPSEEK_SIGNS}+[\r\n]*|{_SPACES}"
)

# The blocks that llama.cpp counts as Han. For Kimi it does not cut words at a change of case, as the publisher does.
_HAN = r"\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}\x{20000}-\x{2a6df}\x{2a700}-\x{2ebef}\x{2f800}-\x{2fa1f}"
_KIMI_WORDS = (
    rf"[{_HAN}]+|{_WORD_OPENER}[\p{{L}}&&[^{_HAN}]]+{_CONTRACTION}?|{_THREE_DIGITS}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
)

# Runs of Hangul, of wide punctuation, of Bopomofo, and of Han and kana.
_YOUTU_SCRIPTS = (
    "[\u3131-\u318e\uac00-\ud7a3]+"
    "|[\u2014\u2018\u2019\u201c\u201d\u2026\u3001-\u303f\ufe30-\ufe4f\uff01\uff0c\uff1a\uff1b]+"
    f"|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)
# The scripts of East and South-East Asia. In llama.cpp the block that should open at U+F900 opens at U+8C48, that
# character's normal form, and so takes in all that lies between. Its Thai lacks the consonants.
_AFMOE_SCRIPTS = (
    r"[\x{e40}-\x{eff}\x{1000}-\x{109f}\x{1100}-\x{11ff}\x{1780}-\x{17ff}\x{2f00}-\x{2fdf}\x{3040}-\x{30ff}"
    r"\x{3400}-\x{4dbf}\x{4e00}-\x{faff}\x{ff65}-\x{ff9f}]+"
)
_PHRASE = r"\p{L}(?:\p{M}| ?\p{L})*"  # words, with single spaces between them

_BY_NAMES = {
    ("default",): PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    (
        "gpt-2", "phi-2", "olmo", "mpt", "granite-docling", "exaone4", "mellum", "gigachat", "a.x-4.0", "jais",
        "trillion",
    ): PreTokenizer((_GPT2,)),
    ("smollm", "starcoder", "refact", "command-r", "exaone", "mellum2", "codeshell", "minerva-7b"): PreTokenizer(
        (_ONE_DIGIT, _GPT2)
    ),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2", "midm-2.0"): PreTokenizer(
        (_whole_words(_THREE_DIGITS),), takes_whole_words=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe", "chatglm-bpe"): PreTokenizer((_whole_words(_THREE_DIGITS),)),
    ("glm4", "glm5"): PreTokenizer((_whole_words(_THREE_DIGITS),), takes_whole_words=True),
    (
        "qwen2", "deepseek-r1-qwen", "stablelm2", "hunyuan", "solar-open", "kormo", "f2llmv2", "domyn-edge", "megrez",
        "grok-2", "bailingmoe", "bailingmoe2", "llada-moe",
    ): PreTokenizer((_whole_words(_ONE_DIGIT),)),
    ("qwen35",): PreTokenizer((_whole_words(_ONE_DIGIT, letters=r"\p{L}\p{M}"),)),
    ("laguna",): PreTokenizer((_LINE_BREAKS, _whole_words(_ONE_DIGIT))),
    ("seed-coder",): PreTokenizer((_whole_words(_ONE_DIGIT, after_signs=""),)),
    ("exaone-moe",): PreTokenizer((_whole_words(_ONE_DIGIT, word=_PHRASE, after_signs=r"[\r\n/]?"),)),
    ("gpt-4o", "llama4", "minimax-m2", "kanana2", "talkie"): PreTokenizer((_GPT4O,)),
    ("inkling2",): PreTokenizer((_GPT4O,), takes_whole_words=True),
    ("tekken", "pixtral"): PreTokenizer((_cased_words(_ONE_DIGIT),), takes_whole_words=True, adds_bos=True),
    ("tekken-num3",): PreTokenizer((_cased_words(_THOUSANDS),), takes_whole_words=True, adds_bos=True),
    ("tiny_aya", "cohere2moe"): PreTokenizer(
        (_AFTER_THOUSANDS, _cased_words(_THREE_DIGITS, suffix=f"{_CONTRACTION}?", sees_case=False))
    ),
    ("youtu",): PreTokenizer(
        (_YOUTU_SCRIPTS, _cased_words(_ONE_DIGIT, suffix=f"{_CONTRACTION}?", sees_case=False)), takes_whole_words=True
    ),
    ("deepseek-llm",): PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?[{_DEEPSEEK_LETTERS}]+",
            rf"\s?[{_DEEPSEEK_PUNCTUATION}]+",
            r"\s+\z",
            _DEEPSEEK_SCRIPTS,
            r"\p{N}+",
        )
    ),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _ONE_DIGIT)),
    ("deepseek-v3", "joyai-llm", "hunyuan-dense", "hy_v4"): PreTokenizer(
        (_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3_WORDS)
    ),
    ("afmoe",): PreTokenizer((_AFTER_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK_V3_WORDS)),
    ("kimi-k2",): PreTokenizer((_KIMI_WORDS,)),
    ("gemma4", "domyn-small", "sarvam-moe"): PreTokenizer((_LINE_BREAKS,), over_characters=True),
}  # fmt: skip

PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _BY_NAMES.items() for name in names}
