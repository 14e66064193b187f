"""A sequence that is prompted again and again, as in a chat. What a prompt shares with the last is not read twice."""

from collections.abc import Collection, Iterator

import numpy as np

from jaxref.generation import device_loop
from jaxref.generation.sampling import ChosenToken, Sampler
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from jaxref.running.reader import Reader


class Rereading:
    def __init__(self, executor: Executor) -> None:
        self._reader, self._is_long = Reader(executor), False
        self._read: list[int] = []

    def continuation(
        self, prompt: np.ndarray, options: Options, sampler: Sampler, most: int, ends: Collection[int]
    ) -> Iterator[ChosenToken]:
        """Up to `most` choices. An end token is the last."""
        executor = self._reader.executor
        is_long = options.context > (executor.spec.short_context or 0)
        # A template may rewrite earlier turns, and LongRope's factors may have changed.
        if is_long != self._is_long or prompt[:-1].tolist()[: len(self._read)] != self._read:
            self._reader, self._read, self._is_long = Reader(executor), [], is_long
        reader, unread = self._reader, prompt[len(self._read) :].tolist()
        while most:
            if len(unread) == 1 and (operands := device_loop.loop_operands(reader, sampler, options)):
                choices = device_loop.choices_after(operands, reader, unread[0], sampler, options.context, most, ends)
            else:
                choices = [sampler.choose(reader.next_logits([np.array(unread)], options)[0])]
            self._read += unread + [choice.token for choice in choices[:-1]]
            yield from choices
            unread, most = [choices[-1].token], 0 if choices[-1].token in ends else most - len(choices)
