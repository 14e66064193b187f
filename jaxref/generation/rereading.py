"""A sequence that is prompted again and again, as in a chat. What a prompt shares with the last is not read twice."""

from collections.abc import Callable

import numpy as np

from jaxref.running.options import Options
from jaxref.running.reader import Reader
from jaxref.subject import Subject


class Rereading:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._reader: Reader | None = None
        self._read: list[int] = []
        self._is_long = False

    def stepper(self, prompt: np.ndarray, options: Options) -> Callable[[np.ndarray], np.ndarray]:
        """A function that takes the whole prompt, and then each new token, and gives the next logits."""
        is_long = options.context > (self._subject.spec.short_context or 0)
        # A template may rewrite earlier turns, and LongRope's factors may have changed.
        if self._reader is None or is_long != self._is_long or prompt[:-1].tolist()[: len(self._read)] != self._read:
            self._reader, self._read, self._is_long = Reader(self._subject.executor), [], is_long
        reader, known = self._reader, len(self._read)

        def step(tokens: np.ndarray) -> np.ndarray:
            nonlocal known
            new, known = tokens[known:], 0
            self._read += new.tolist()
            return reader.next_logits([new], options)[0]

        return step
