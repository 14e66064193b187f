"""Builds the tokenizer that a GGUF file describes. Its ids are llama.cpp's."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from jaxref.errors import UnsupportedError
from jaxref.text.gguf_vocabulary import (
    ADVICE,
    CONTROL,
    PREFIX,
    SPACE,
    UNKNOWN,
    USER_DEFINED,
    Vocabulary,
    malformed,
    merges_from_scores,
)
from jaxref.text.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

_BYTE_LEVEL, _SENTENCEPIECE, _CHARACTERS = "gpt2", "llama", "gemma4"
# llama.cpp's BOS and EOS ids for a file that states none.
_DEFAULT_IDS: dict[str, tuple[int | None, int | None]] = {
    _BYTE_LEVEL: (11, 11),
    _SENTENCEPIECE: (1, 2),
    _CHARACTERS: (None, None),
}


def build_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer of a GGUF file's key-value pairs. It adds no BOS of its own: see `special_ids`.

    Control tokens are its special tokens, so `encode_special_tokens = True` reads them as plain text, as llama.cpp's
    `parse_special = false` does. User-defined tokens are matched either way.
    """
    model = _model(metadata)
    rules = None if model == _SENTENCEPIECE else _pre_tokenizer(metadata)
    opens_with_space = _opens_with_space(metadata, rules)
    vocabulary = Vocabulary(metadata)
    types = vocabulary.types()
    if rules is None:
        tokenizer = _sentencepiece(vocabulary, types)
    elif rules.over_characters:
        tokenizer = _over_characters(vocabulary, rules, opens_with_space)
    else:
        tokenizer = _byte_level(vocabulary, rules)
    tokenizer.add_tokens(_added_tokens(vocabulary, types, model_name=str(metadata.get("general.name", ""))))
    return tokenizer


def special_ids(metadata: Mapping[str, Any]) -> tuple[int | None, frozenset[int]]:
    """The BOS id that llama.cpp puts before a text, or None if it puts none, and the ids that end generation."""
    model = _model(metadata)
    vocabulary = Vocabulary(metadata)
    default_bos, default_eos = _DEFAULT_IDS[model]
    is_gemma4 = model == _CHARACTERS or (model == _BYTE_LEVEL and metadata.get(PREFIX + "pre") == _CHARACTERS)
    adds_bos = is_gemma4 or vocabulary.flag("add_bos_token")  # llama.cpp overrules Gemma 4's files
    if adds_bos is None:
        adds_bos = model == _SENTENCEPIECE or _pre_tokenizer(metadata).adds_bos
    bos = vocabulary.token_id("bos", default_bos) if adds_bos else None
    if adds_bos and bos is None:
        raise malformed("bos_token_id", "is missing, though the model takes BOS")
    return bos, vocabulary.ends_of_generation(default_eos)


def bos_token(metadata: Mapping[str, Any]) -> int | None:
    """The BOS id that the file names, whether or not it is added."""
    if PREFIX + "bos_token_id" not in metadata:
        # llama.cpp's default for byte-level BPE is a comma in most vocabularies.
        return _DEFAULT_IDS[_SENTENCEPIECE][0] if _model(metadata) == _SENTENCEPIECE else None
    stated = metadata[PREFIX + "bos_token_id"]
    # Some converters write -1, as 32 bits, for none.
    return stated if type(stated) is int and 0 <= stated < len(metadata[PREFIX + "tokens"]) else None


def _model(metadata: Mapping[str, Any]) -> str:
    model = metadata.get(PREFIX + "model")
    if model is None:
        raise malformed("model", "is missing, so it has no tokenizer")
    if model in ("none", "no_vocab"):
        raise malformed("model", f"is {model!r}, so it has no tokenizer")
    if model not in (_BYTE_LEVEL, _SENTENCEPIECE, _CHARACTERS):
        raise UnsupportedError(
            f"the GGUF file's {PREFIX}model is {model!r}, and only {_BYTE_LEVEL!r} (byte-level BPE), "
            f"{_SENTENCEPIECE!r} (SentencePiece) and {_CHARACTERS!r} (BPE over characters) are supported; {ADVICE}"
        )
    return model


def _opens_with_space(metadata: Mapping[str, Any], rules: PreTokenizer | None) -> bool:
    """The converter copies the publisher's scheme. For SentencePiece, llama.cpp goes by `add_space_prefix` alone."""
    opens = False
    for key, scheme in metadata.items():
        if not (key.startswith(PREFIX) and key.endswith("prepend_scheme")):
            continue
        if scheme not in ("never", "first", "always"):
            raise malformed(key.removeprefix(PREFIX), f"must be 'never', 'first' or 'always', not {scheme!r}")
        if rules is None or scheme == "never":
            continue
        # In byte-level BPE it would put three stray bytes before the text. llama.cpp refuses "always" in any BPE.
        if not rules.over_characters or scheme == "always":
            kind = "BPE over characters" if rules.over_characters else "byte-level BPE"
            raise UnsupportedError(f"the GGUF file's {key} is {scheme!r}, which {kind} cannot follow; {ADVICE}")
        opens = True
    return opens


def _pre_tokenizer(metadata: Mapping[str, Any]) -> PreTokenizer:
    name = _CHARACTERS if _model(metadata) == _CHARACTERS else metadata.get(PREFIX + "pre")
    if name is None and metadata.get("general.architecture") == "gptneox":
        name = "gpt-2"  # its files are older than the key, and its publisher cuts words as GPT-2 does
    if name is None:
        # llama.cpp guesses here, and warns that the guess is usually wrong.
        raise malformed("pre", "is missing, so it does not say how text is cut into words")
    if not isinstance(name, str) or name not in PRE_TOKENIZERS:
        known = ", ".join(sorted(PRE_TOKENIZERS))
        raise UnsupportedError(f"the GGUF file's {PREFIX}pre is {name!r}, which is not one of {known}; {ADVICE}")
    return PRE_TOKENIZERS[name]


def _cutting(rules: PreTokenizer) -> list[Any]:
    return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]


def _byte_level(vocabulary: Vocabulary, rules: PreTokenizer) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, _listed_merges(vocabulary), ignore_merges=rules.takes_whole_words))
    steps = [*_cutting(rules), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    # A byte that has no token is dropped. In llama.cpp it still keeps its neighbours from merging.
    if missing := sorted(set(pre_tokenizers.ByteLevel.alphabet()).difference(vocabulary.ids)):
        escaped = "".join(rf"\x{{{ord(character):x}}}" for character in missing)
        steps.append(pre_tokenizers.Split(Regex(f"[{escaped}]"), "removed"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _over_characters(vocabulary: Vocabulary, rules: PreTokenizer, opens_with_space: bool) -> Tokenizer:
    """A character that has no token becomes the tokens of its bytes."""
    if any(f"<0x{byte:02X}>" not in vocabulary.ids for byte in range(256)):
        raise malformed("tokens", "lacks the token of some byte")
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, _listed_merges(vocabulary), byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    # Unlike SentencePiece's, this space comes only at the very start, and only if the text has none there.
    opening = [pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)] if opens_with_space else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*opening, *_cutting(rules)])
    tokenizer.decoder = _unescaping(opens_with_space)
    return tokenizer


def _unescaping(opens_with_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if opens_with_space else steps)


def _listed_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    merges, ids = [], vocabulary.ids
    # A merge that is listed twice keeps its first rank in llama.cpp, and would take its last in `tokenizers`.
    for merge in dict.fromkeys(vocabulary.array("merges", str)):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise malformed("merges", f"holds {merge!r}, which does not join two tokens into a third")
        merges.append((left, right))
    return merges


def _sentencepiece(vocabulary: Vocabulary, types: list[int]) -> Tokenizer:
    unknown = vocabulary.tokens[types.index(UNKNOWN)] if UNKNOWN in types else None
    if unknown is None and any(f"<0x{byte:02X}>" not in vocabulary.ids for byte in range(256)):
        raise malformed("tokens", "has neither a token for every byte nor an unknown token")
    merges = merges_from_scores(vocabulary, types)
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    escaping: list[Any] = [normalizers.Replace(" ", SPACE)]
    if opens_with_space := vocabulary.flag("add_space_prefix") is not False:
        # The normaliser sees each stretch between added tokens, and llama.cpp too gives each a space.
        escaping.append(normalizers.Prepend(SPACE))
    tokenizer.normalizer = normalizers.Sequence(escaping)
    tokenizer.decoder = _unescaping(opens_with_space)
    return tokenizer


def _added_tokens(vocabulary: Vocabulary, types: list[int], model_name: str) -> list[AddedToken]:
    """The tokens that are matched in the raw text, before it is cut into words."""
    # Phi-3's markers swallow the white space after them. GGUF has no key for that: llama.cpp goes by the model's name.
    is_phi3 = "phi-3" in model_name.lower() or "phi3" in model_name.lower()
    return [
        AddedToken(
            token,
            special=token_type != USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, token_type in zip(vocabulary.tokens, types, strict=True)
        if token_type in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
