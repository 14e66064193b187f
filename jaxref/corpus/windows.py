"""The perplexity protocols: which tokens each window holds, and which of them are scored."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxref.corpus.protocols import DEFAULT_WINDOW, Protocol
from jaxref.errors import InputError
from jaxref.text.tokenising import Tokens, without_text


@dataclass(frozen=True)
class Window:
    """Tokens from `first_scored` on are scored, each given all before it. Token i is the text's token `offset + i`."""

    tokens: np.ndarray
    first_scored: int
    offset: int = 0
    sizes: np.ndarray | None = None  # the bytes of text that each scored token stands for
    displaced: int | None = None  # the token whose place BOS took
    counted: np.ndarray | None = None  # which scored tokens count, if not all do, as between the assistant's turns
    choice: int | None = None  # the choice of a question that it scores
    followers: int = 0  # how many of the next windows are its question's too, and so begin as it does

    @property
    def places(self) -> np.ndarray:
        """The indices of the scored tokens that count."""
        return self.kept(np.arange(self.first_scored, len(self.tokens)))

    def read(self) -> int:
        """How many tokens a model reads: the last is only predicted."""
        return len(self.tokens) - 1

    @property
    def predicting(self) -> slice:
        """The positions whose logits predict the scored tokens."""
        return slice(self.first_scored - 1, len(self.tokens) - 1)

    def kept(self, values: np.ndarray) -> np.ndarray:
        """Of values for each scored token, along the last axis, those that count."""
        return values if self.counted is None else values[..., self.counted]


@dataclass(frozen=True)
class Passage:
    """A record's tokens, of which only some are `scored`. `bos` goes before them, and before any part of them."""

    tokens: np.ndarray
    sizes: np.ndarray
    scored: np.ndarray
    bos: int | None

    @property
    def opening(self) -> np.ndarray:
        return _opening(self.bos)


@dataclass(frozen=True)
class Windowing:
    protocol: Protocol = Protocol.WINDOWS
    window: int = DEFAULT_WINDOW
    stride: int | None = None
    max_windows: int | None = None
    bos: int | None = None
    record_window: int | None = None  # for records with a prompt, if theirs is longer

    def __post_init__(self) -> None:
        shortest = 3 if self.protocol == Protocol.LLAMA_CPP else 2
        if self.window < shortest:
            raise InputError(f"--window must be at least {shortest}, not {self.window}")
        if self.stride is not None and self.protocol == Protocol.LLAMA_CPP:
            raise InputError("--stride does not go with the llama.cpp protocol, whose windows do not overlap")
        if self.stride is not None and not 1 <= self.stride <= self.window:
            raise InputError(f"--stride must be from 1 to the window's {self.window}, not {self.stride}")
        if self.max_windows is not None and self.max_windows < 1:
            raise InputError(f"--max-windows must be at least 1, not {self.max_windows}")

    @property
    def step(self) -> int:
        """How far apart windows start in the text."""
        opened = self.bos is not None and self.protocol == Protocol.WINDOWS
        return min(self.stride or self.window, self.window - opened)

    def describe(self) -> dict[str, object]:
        """What a reader needs to get the same number from another tool."""
        llama_cpp = self.protocol == Protocol.LLAMA_CPP
        with_bos = "replaces each window's first token" if llama_cpp else "opens each window"
        return {
            "protocol": str(self.protocol),
            "window": self.window,
            "record_window": self.record_window,
            "stride": self.step,
            "max_windows": self.max_windows,
            "bos": self.bos,
            "bos_rule": "none" if self.bos is None else with_bos,
            "special_tokens": "read as text" if llama_cpp else "read as tokens",
        }

    def truncation_notes(self, records: int) -> list[str]:
        limit = f"the model's context of {self.record_window}" if self.record_window else f"--window {self.window}"
        return [f"{records} records exceed {limit}, so their answers see only part of them."] if records else []

    def too_short(self, name: str, tokens: int) -> InputError:
        return InputError(
            f"{name} is too short: its {tokens} tokens leave none to score "
            f"under the {self.protocol} protocol with --window {self.window}"
            if tokens
            else f"{name} is empty"
        )

    def cut_stream(self, pieces: Iterable[Tokens]) -> Iterator[Window]:
        """All the windows of one document, whatever `max_windows` is. A BOS that it begins with is not doubled."""
        pieces = self._without_bos(pieces)
        return self._whole_windows(pieces) if self.protocol == Protocol.LLAMA_CPP else self._sliding_windows(pieces)

    def cut_passage(self, passage: Passage) -> Iterator[Window]:
        """One window, if it fits. Otherwise windows overlap, so that each scored token sees much of its prompt."""
        if self.protocol == Protocol.LLAMA_CPP:
            raise InputError("the llama.cpp protocol scores running text, not answers")
        opening, window = passage.opening, self.record_window or self.window
        room, waiting = window - len(opening), np.flatnonzero(passage.scored)
        step = min(self.stride or window // 2, window - 1)
        waiting = waiting[waiting + len(opening) > 0]  # a first token has nothing to be predicted from
        while len(waiting):
            taken = waiting[waiting < (room if waiting[0] < room else waiting[0] + step)]
            first, end, waiting = int(taken[0]), int(taken[-1]) + 1, waiting[len(taken) :]
            offset = max(0, end - room) - len(opening)
            tokens = np.concatenate([opening, passage.tokens[offset + len(opening) : end]], dtype=np.int32)
            yield Window(tokens, first - offset, offset, passage.sizes[first:end], counted=passage.scored[first:end])

    def _without_bos(self, pieces: Iterable[Tokens]) -> Iterator[Tokens]:
        for index, piece in enumerate(piece for piece in pieces if piece.size):
            yield piece[:, 1:] if index == 0 and piece[0, 0] == self.bos else piece

    def _sliding_windows(self, pieces: Iterable[Tokens]) -> Iterator[Window]:
        opening, scored_until = _opening(self.bos), 0
        for start, (ids, sizes) in _runs(pieces, self.window - len(opening), self.step):
            offset = start - len(opening)
            tokens, first = np.concatenate([opening, ids], dtype=np.int32), max(1, scored_until - offset)
            if first < len(tokens):
                yield Window(tokens, first, offset, sizes[first - len(opening) :].copy())
            scored_until = start + len(ids)

    def _whole_windows(self, pieces: Iterable[Tokens]) -> Iterator[Window]:
        # llama.cpp tokenises with BOS, so the first window's replacement changes nothing.
        opening, first = _opening(self.bos), self.window // 2 + 1
        for start, (ids, sizes) in _runs(itertools.chain([without_text(opening)], pieces), self.window, self.window):
            if len(ids) == self.window:
                tokens = np.concatenate([opening, ids[len(opening) :]], dtype=np.int32)
                displaced = None if self.bos is None else int(ids[0])
                yield Window(tokens, first, start - len(opening), sizes[first:].copy(), displaced)


def _opening(bos: int | None) -> np.ndarray:
    return np.array([] if bos is None else [bos], np.int32)


def _runs(pieces: Iterable[Tokens], length: int, step: int) -> Iterator[tuple[int, Tokens]]:
    """`length` tokens from every `step`-th on, with their place, and then what is left."""
    held, start = np.zeros((2, 0), np.int32), 0
    for piece in pieces:
        held = np.concatenate([held, piece], axis=1, dtype=np.int32)
        while held.shape[1] >= length:
            yield start, held[:, :length]
            held, start = held[:, step:], start + step
    if held.size:
        yield start, held
