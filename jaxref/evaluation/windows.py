"""The perplexity protocols: which tokens each window holds, and which of them are scored."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxref.errors import InputError
from jaxref.evaluation.protocols import DEFAULT_WINDOW, Protocol


@dataclass(frozen=True)
class Window:
    """Tokens from `first_scored` on are scored, each given all before it. Token i is the text's token `offset + i`."""

    tokens: np.ndarray
    first_scored: int
    offset: int = 0

    @property
    def scored(self) -> int:
        return len(self.tokens) - self.first_scored


@dataclass(frozen=True)
class Windowing:
    protocol: Protocol = Protocol.WINDOWS
    window: int = DEFAULT_WINDOW
    stride: int | None = None
    max_windows: int | None = None
    bos: int | None = None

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
        return self.stride or self.window - opened

    def describe(self) -> dict[str, object]:
        """What a reader needs to get the same number from another tool."""
        llama_cpp = self.protocol == Protocol.LLAMA_CPP
        with_bos = "replaces each window's first token" if llama_cpp else "opens each window"
        return {
            "protocol": str(self.protocol),
            "window": self.window,
            "stride": self.step,
            "max_windows": self.max_windows,
            "bos": self.bos,
            "bos_rule": "none" if self.bos is None else with_bos,
            "special_tokens": "read as text" if llama_cpp else "read as tokens",
        }

    def tokenise(self, text: str, encode: Callable[..., np.ndarray]) -> np.ndarray:
        if self.protocol == Protocol.LLAMA_CPP:
            return encode(text.removesuffix("\n"), special=False)
        return encode(text)

    def cut(self, tokens: np.ndarray) -> Iterator[Window]:
        """`tokens` may already begin with BOS, which is then not doubled."""
        if self.bos is not None and len(tokens) and tokens[0] == self.bos:
            tokens = tokens[1:]
        windows = self._whole_windows(tokens) if self.protocol == Protocol.LLAMA_CPP else self._sliding_windows(tokens)
        return itertools.islice(windows, self.max_windows)

    def _opening(self) -> np.ndarray:
        return np.array([] if self.bos is None else [self.bos], np.int32)

    def _sliding_windows(self, tokens: np.ndarray) -> Iterator[Window]:
        opening, scored_until = self._opening(), 0
        for start in range(0, len(tokens), self.step):
            end = min(start + self.window - len(opening), len(tokens))
            offset = start - len(opening)
            window = Window(np.concatenate([opening, tokens[start:end]]), max(1, scored_until - offset), offset)
            if window.scored > 0:
                yield window
            if (scored_until := end) == len(tokens):
                return

    def _whole_windows(self, tokens: np.ndarray) -> Iterator[Window]:
        # llama.cpp tokenises with BOS, so the first window's replacement changes nothing.
        opening = self._opening()
        tokens = np.concatenate([opening, tokens])
        for start in range(0, len(tokens) - self.window + 1, self.window):
            replaced = np.concatenate([opening, tokens[start + len(opening) : start + self.window]])
            yield Window(replaced, self.window // 2 + 1, start - len(opening))
