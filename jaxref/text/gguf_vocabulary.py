"""A GGUF file's vocabulary, checked, with the roles that llama.cpp gives its tokens.

llama.cpp does not trust the file's token types: it recognises many control tokens by their text. Those rules change
which text becomes which ids, so they are followed here.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jaxref.errors import CheckpointError, UnsupportedError

PREFIX = "tokenizer.ggml."
ADVICE = "name a Hugging Face tokenizer with --tokenizer"

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4

_ENDS_OF_GENERATION = (
    "</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>",
    "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "<|return|>",
    "<|call|>", "<|calls|>", "<|flush|>", "<\uff5cend▁of▁sentence\uff5c>", "<|eot|>", "[e~[", "<|ifm|im_end|>",
)  # fmt: skip
# The roles of fill-in-the-middle: the metadata keys that may name each, and the spellings looked for otherwise.
_INFILL_MARKERS = {
    ("prefix", "fim_pre"): ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<\uff5cfim▁begin\uff5c>", "<PRE>",
                            "▁<PRE>", "<|code_prefix|>", "<|prefix|>", "<|plamo:fim_prefix|>"),
    ("suffix", "fim_suf"): ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<\uff5cfim▁hole\uff5c>", "<SUF>",
                            "▁<SUF>", "<|code_suffix|>", "<|suffix|>", "<|plamo:fim_suffix|>"),
    ("middle", "fim_mid"): ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<\uff5cfim▁end\uff5c>", "<MID>",
                            "▁<MID>", "<|code_middle|>", "<|middle|>", "<|plamo:fim_middle|>"),
}  # fmt: skip
_INFILL_ENDS = {
    ("fim_pad",): ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    ("fim_rep",): ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    ("fim_sep",): ("<|file_sep|>", "<|plamo:file_separator|>"),
}
# gpt-oss's chat format. llama.cpp reads these as tokens even where it reads control tokens as plain text.
_MESSAGE_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
# A vocabulary that has one of these means "</s>" as text.
_SIGNS_OF_A_PLAIN_S = ("<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="')
SPACE = "▁"

Merge = tuple[str, str]


def malformed(key: str, problem: str) -> CheckpointError:
    return CheckpointError(f"the GGUF file's {PREFIX}{key} {problem}; {ADVICE}")


class Vocabulary:
    """The `tokenizer.ggml.*` keys of a file. Methods take a key without that prefix."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(self.array("tokens", str))]
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        if not self.tokens:
            raise malformed("tokens", "is empty")
        if len(self.ids) < len(self.tokens):
            repeated = next(token for index, token in enumerate(self.tokens) if self.ids[token] != index)
            raise malformed("tokens", f"holds {repeated!r} twice")
        try:
            "".join(self.tokens).encode()
        except UnicodeEncodeError:
            raise malformed("tokens", "holds a token that is not UTF-8") from None

    def array(self, key: str, *kinds: type) -> list[Any]:
        values = self._metadata.get(PREFIX + key)
        if values is None:
            raise malformed(key, "is missing")
        if not isinstance(values, list | tuple) or not set(map(type, values)) <= set(kinds):
            raise malformed(key, f"must be an array of {kinds[0].__name__}")
        return list(values)

    def per_token(self, key: str, *kinds: type) -> list[Any]:
        values = self.array(key, *kinds)
        if len(values) != len(self.tokens):
            raise malformed(key, f"has {len(values)} entries for {len(self.tokens)} tokens")
        return values

    def flag(self, key: str) -> bool | None:
        value = self._metadata.get(PREFIX + key)
        if value is not None and not isinstance(value, bool):
            raise malformed(key, f"must be true or false, not {value!r}")
        return value

    def token_id(self, role: str, default: int | None = None) -> int | None:
        """The id under `<role>_token_id`, or else `default` if the vocabulary is large enough to have it."""
        key = f"{role}_token_id"
        value = self._metadata.get(PREFIX + key)
        if value is None:
            return default if default is not None and default < len(self.tokens) else None
        if type(value) is not int or not 0 <= value < len(self.tokens):
            raise malformed(key, f"must be an id below {len(self.tokens)}, not {value!r}")
        return value

    def types(self) -> list[int]:
        """Each token's type, after llama.cpp's corrections."""
        stated = PREFIX + "token_type" in self._metadata
        types = self.per_token("token_type", int) if stated else [NORMAL] * len(self.tokens)
        for index in self._ids_of(_ENDS_OF_GENERATION):
            types[index] = CONTROL
        for roles, spellings in (_INFILL_MARKERS | _INFILL_ENDS).items():
            if not self._stated_ids(roles):
                for index in self._ids_of(spellings)[:1]:
                    types[index] = CONTROL
        for index in self._ids_of(_MESSAGE_MARKERS):
            types[index] = USER_DEFINED
        for index, token_type in self._false_ends().items():
            types[index] = token_type
        return types

    def ends_of_generation(self, default_eos: int | None) -> frozenset[int]:
        ends = {self.token_id("eos", default_eos), *self._stated_ids(("eot", "eom"))}
        ends.update(self._ids_of(_ENDS_OF_GENERATION))
        for roles, spellings in _INFILL_ENDS.items():
            ends.update(self._stated_ids(roles) or self._ids_of(spellings)[:1])
        return frozenset(index for index in ends if index is not None).difference(self._false_ends())

    def _false_ends(self) -> dict[int, int]:
        """Tokens spelled like an end that are none in this vocabulary, with their types."""
        found, ids = {}, self.ids
        has_turn_ends = self._ids_of(("<|call|>", "<|calls|>")) and self._ids_of(("<|return|>", "<|flush|>"))
        if "<|end|>" in ids and has_turn_ends:
            found[ids["<|end|>"]] = USER_DEFINED  # it closes one message of several
        if "</s>" in ids and self._ids_of(_SIGNS_OF_A_PLAIN_S):
            found[ids["</s>"]] = NORMAL  # the HTML tag
        return found

    def _ids_of(self, spellings: tuple[str, ...]) -> list[int]:
        return [self.ids[spelling] for spelling in spellings if spelling in self.ids]

    def _stated_ids(self, roles: tuple[str, ...]) -> list[int]:
        return [index for role in roles if (index := self.token_id(role)) is not None]


def merges_from_scores(vocabulary: Vocabulary, types: list[int]) -> list[Merge]:
    """SentencePiece joins, again and again, the two neighbours whose joined text is the token of highest score.

    That is BPE with a merge for every way to cut a token in two, ranked by score. Among equal scores it takes the
    leftmost pair, which ranks cannot say in general.
    """
    scores = vocabulary.per_token("scores", float, int)
    if any(map(math.isnan, scores)):
        raise malformed("scores", "holds NaN")
    # User-defined tokens are cut out of the text first. Only escaping its spaces can spell one afterwards.
    joinable = [
        index for index, token in enumerate(vocabulary.tokens) if types[index] != USER_DEFINED or SPACE in token
    ]
    joinable.sort(key=scores.__getitem__, reverse=True)

    merges: list[Merge] = []
    for _, indices in itertools.groupby(joinable, key=scores.__getitem__):
        tied = [merge for index in indices for merge in _cuts(vocabulary, index, types[index])]
        if len(tied) > 1:
            _refuse_rivals(tied)
            # Runs of spaces share one score. Taking the leftmost pair grows one run as far as it goes, and so does
            # taking the pair with the longest left side.
            tied.sort(key=lambda merge: (len(merge[0]), len(merge[1])), reverse=True)
        merges += tied
    return merges


def _cuts(vocabulary: Vocabulary, index: int, token_type: int) -> Iterator[Merge]:
    token, ids = vocabulary.tokens[index], vocabulary.ids
    for cut in range(1, len(token)):
        left, right = token[:cut], token[cut:]
        if left in ids and right in ids:
            yield left, right
        elif token_type == NORMAL and (cut == 1 or left in ids) and (len(right) == 1 or right in ids):
            # `tokenizers` turns such a character into bytes before it merges, and llama.cpp after.
            character = right if left in ids else left
            raise UnsupportedError(f"{PREFIX}tokens has {token!r} but not its character {character!r}; {ADVICE}")


def _refuse_rivals(tied: list[Merge]) -> None:
    """Refuses two tokens of one score that can claim the same piece of text, unless both repeat one character."""
    by_left: dict[str, set[str]] = {}
    for left, right in tied:
        by_left.setdefault(left, set()).add(left + right)
    for left, right in tied:
        token = left + right
        for rival in by_left.get(right, ()):
            if rival != token and len(set(token + rival)) > 1:
                raise UnsupportedError(
                    f"{PREFIX}scores gives the overlapping tokens {token!r} and {rival!r} the same score, "
                    f"so the file does not hold the order of its merges; {ADVICE}"
                )
