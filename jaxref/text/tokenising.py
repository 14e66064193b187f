"""Tokenises a text of any length in bounded memory, to the ids that tokenising it whole would give.

No place is safe to cut for every tokenizer: some add a space in front, and some count digits in threes. So each stretch
is tokenised from a little before the end of the last, and the two are spliced where they agree on every token and every
word boundary, far from both cuts. Where they do not agree, the stretch grows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxref.text.tokenizer import Tokenizer, encoding_of

STRETCH = 1 << 15  # characters tokenised at once
MARGIN = 512  # characters on which two stretches must agree, and between those and either cut
SHIFTS = 64  # how many starts are tried inside a word that has no end in sight

# Tokens are two rows: their ids, and how many bytes of UTF-8 each stands for.
Tokens = np.ndarray


def without_text(ids: np.ndarray) -> Tokens:
    return np.stack([ids, np.zeros_like(ids)])


def byte_sizes(text: str, ends: np.ndarray) -> np.ndarray:
    """The bytes of UTF-8 in each token, from the character at which each ends."""
    points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    widths = 1 + np.searchsorted([0x80, 0x800, 0x10000], points, side="right")
    return np.diff(np.concatenate([[0], widths.cumsum()])[ends], prepend=0)


@dataclass(frozen=True)
class _Stretch:
    text: str
    ids: np.ndarray
    ends: np.ndarray  # of each token, in characters
    opens_word: np.ndarray

    def tokens(self, first: int, stop: int | None = None) -> Tokens:
        return np.stack([self.ids, byte_sizes(self.text, self.ends)])[:, first:stop]

    def seam(self, start: int) -> tuple[int, np.ndarray]:
        """The tokens that end within a margin after the character `start`, and the index of the first."""
        first, stop = np.searchsorted(self.ends, [start, start + MARGIN])
        return int(first), np.stack([self.ids, self.ends - start, self.opens_word])[:, first:stop]


def tokenise(pieces: Iterable[str], tokenizer: Tokenizer, *, special: bool = True) -> Iterator[Tokens]:
    """Adds no token. Without `special`, markers such as <|im_start|> are read as plain text."""
    held, given, waiting = None, 0, ""
    for piece in pieces:
        waiting, start = waiting + piece, 0
        while (end := start + _growth(held)) <= len(waiting):
            settled, held, given = _extended(held, given, waiting[start:end], tokenizer, special)
            start = end
            yield settled
        waiting = waiting[start:]
    if waiting:
        settled, held, given = _extended(held, given, waiting, tokenizer, special)
        yield settled
    if held:
        yield held.tokens(given)


def _growth(held: _Stretch | None) -> int:
    """A stretch that could not be spliced grows by half, which keeps the work linear."""
    size = max(STRETCH, len(held.text) // 2 if held else 0)
    # Some count threes from a number's end. Two stretches that both stop inside it must not agree by chance.
    return size if size % 3 else size + 1


def _extended(
    held: _Stretch | None, given: int, more: str, tokenizer: Tokenizer, special: bool
) -> tuple[Tokens, _Stretch, int]:
    """The tokens that are now certain, the next stretch, and how many of its tokens have been given out."""
    if held and (start := len(held.text) - 2 * MARGIN) >= 2 * MARGIN:
        first, seam = held.seam(start)
        for restart in _restarts(held, start - MARGIN) if seam.size and first >= given else []:
            overlap = held.text[restart:]
            if not np.array_equal(seam, _encode(overlap, tokenizer, special).seam(start - restart)[1]):
                continue
            following = _encode(overlap + more, tokenizer, special)
            resumed, again = following.seam(start - restart)
            if np.array_equal(seam, again):
                return held.tokens(given, first + 1), following, resumed + 1
            break
    return np.zeros((2, 0), np.int64), _encode(held.text + more if held else more, tokenizer, special), given


def _restarts(held: _Stretch, latest: int) -> list[int]:
    """Where the next stretch may begin: best at the start of a word."""
    word_starts = held.ends[:-1][held.opens_word[1:]]
    near = word_starts[(word_starts <= latest) & (word_starts > latest - MARGIN)]
    return [*near[-1:].tolist(), *range(latest, latest - SHIFTS, -1)]


def _encode(text: str, tokenizer: Tokenizer, special: bool) -> _Stretch:
    encoding = encoding_of(tokenizer.backend, text, special)
    ends = np.maximum.accumulate(np.array([end for _, end in encoding.offsets], np.int64))
    words = np.array([-1 if word is None else word for word in encoding.word_ids], np.int64)
    return _Stretch(text, np.array(encoding.ids, np.int64), ends, np.diff(words, prepend=-1) != 0)
