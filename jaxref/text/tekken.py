"""Builds the tokenizer of Mistral's `tekken.json`: special tokens, and then strings of bytes in order of rank."""

import base64
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from jaxref.errors import CheckpointError

TEKKEN_FILE = "tekken.json"
MOST_SPECIAL_TOKENS = 1 << 16
LONGEST_TOKEN = 1 << 10
# Files before version 7 do not list theirs.
EARLY_SPECIAL_TOKENS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]",
    "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
)  # fmt: skip


def build_tekken(stored: Mapping[str, Any], name: str) -> Tokenizer:
    """It opens each text with <s>, as Mistral's library does."""
    try:
        config = stored["config"]
        special = _special_tokens(stored.get("special_tokens"), config["default_num_special_tokens"])
        entries = stored["vocab"][: config["default_vocab_size"] - len(special)]
        if [entry["rank"] for entry in entries] != list(range(len(entries))):
            raise ValueError("its ranks are not in order")
        spelling = byte_spelling()
        tokens = [base64.b64decode(entry["token_bytes"]).decode("latin-1").translate(spelling) for entry in entries]
        ranks = {token: rank for rank, token in enumerate(tokens)}
        if (
            len(ranks) < len(tokens)
            or not ranks.keys() >= {*spelling.values()}
            or max(map(len, tokens)) > LONGEST_TOKEN
        ):
            raise ValueError("a byte has no token, or a token is repeated or too long")
        ids = {token: number for number, token in enumerate([*special, *tokens])}
        tokenizer = Tokenizer(models.BPE(ids, _merges(ranks), ignore_merges=True))
        words = pre_tokenizers.Split(Regex(config["pattern"]), "isolated")
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", ids["<s>"])])
    except Exception as error:  # the library raises bare Exceptions
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{name} is not a usable tokenizer: {reason}") from None
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([words, as_bytes]), decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in special])
    return tokenizer


def _special_tokens(listed: list[dict[str, Any]] | None, count: int) -> list[str]:
    named = {each["rank"]: each["token_str"] for each in listed} if listed else dict(enumerate(EARLY_SPECIAL_TOKENS))
    if not max(named) < count <= MOST_SPECIAL_TOKENS:
        raise ValueError(f"it claims {count} special tokens, and names {len(named)}")
    return [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(count)]


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """Any two tokens that spell a third merge into it, as early as its rank says."""
    merges = []
    for token in ranks:
        halves = [(token[:cut], token[cut:]) for cut in range(1, len(token))]
        known = [(left, right) for left, right in halves if left in ranks and right in ranks]
        merges += sorted(known, key=lambda pair: ranks[pair[0]])
    return merges


def byte_spelling() -> dict[int, str]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    others = (character for character in alphabet if ord(character) > 255)
    return {byte: chr(byte) if chr(byte) in alphabet else next(others) for byte in range(256)}
