"""Turns SentencePiece's scores into BPE merges.

SentencePiece joins, again and again, the two neighbours whose joined text is the token of highest score. That is BPE
with a merge for every way to cut a token in two, ranked by score. Among equal scores it takes the leftmost pair, which
ranks cannot say in general.
"""

import itertools
import math
from collections.abc import Iterator

from jaxref.errors import UnsupportedError
from jaxref.text.gguf_vocabulary import ADVICE, NORMAL, PREFIX, USER_DEFINED, Vocabulary, malformed

SPACE = "▁"

Merge = tuple[str, str]


def merges_from_scores(vocabulary: Vocabulary, types: list[int]) -> list[Merge]:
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
