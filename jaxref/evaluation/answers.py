"""Whether what a model writes is exactly the answer. The token accuracy comes from `scoring`.

A greedy reply is an *exact match* if it is the answer, apart from white space around it. It ends at an end token. Where
the answer has none, a line break beyond the answer's own lines ends it too.
"""

import itertools
import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxref.corpus.encoder import Encoder
from jaxref.evaluation.documents import context_of
from jaxref.evaluation.prompts import Expected, ends_of
from jaxref.generation.choosing import Chooser
from jaxref.generation.continuation import LONGEST, Continuation
from jaxref.generation.scheduling import Scheduler
from jaxref.running.executor import Executor
from jaxref.running.options import Options

SPARE_TOKENS = 16  # beyond twice the answer's, since a model may spell the same text in more


class Reply(NamedTuple):
    """Without a tokenizer, `generated` and `expected` are token ids."""

    generated: str | list[int]
    expected: str | list[int]
    exact_match: bool


def share(name: str, count: int, total: int) -> dict[str, float]:
    """With its standard error."""
    value = count / total if total else math.nan
    return {name: value, f"{name}_stderr": math.sqrt(value * (1 - value) / (total - 1)) if total > 1 else math.nan}


def replies(
    executor: Executor,
    encoder: Encoder,
    records: Iterable[tuple[Any, Expected]],
    options: Options,
    batch: int | None = None,
    window: int | None = None,
) -> Iterator[list[tuple[Any, Reply]]]:
    """To each record, in order, a few at a time. What comes with a record comes back with its reply.

    A prompt loses its start if it does not fit a `window` with its answer. By default that is the model's context.
    """
    ends, short, judges = ends_of(encoder), executor.spec.short_context, deque[tuple[Any, _Judge]]()
    longest = min(window or context_of(encoder), executor.spec.learned_positions or LONGEST)

    def wanted() -> Iterator[Continuation]:
        for tag, expected in records:
            judges.append((tag, judge := _Judge(expected, encoder, ends)))
            prompt, room = expected.prompt, max(2, longest // 2, longest - len(expected.answer))
            if len(prompt) > room:
                kept = int(prompt[0] == encoder.bos)
                prompt = np.append(prompt[:kept], prompt[kept - room :])
            context = None
            if short and (options.declared or len(prompt) + len(expected.answer) > short):  # as when it is scored
                context = options.context if options.declared else len(prompt) + judge.most
            yield Continuation(prompt, judge.most, context=context, name="a record's prompt", ends_text=judge.is_over)

    for finished in Scheduler(executor, options, Chooser.of(ends=ends), batch).finished(wanted()):
        own = [judges.popleft() for _ in finished]
        yield [(tag, judge.reply(each.tokens)) for (tag, judge), each in zip(own, finished, strict=True)]


def exact_match(executor: Executor, encoder: Encoder, records: Sequence[Expected], options: Options) -> float:
    found = itertools.chain.from_iterable(replies(executor, encoder, enumerate(records), options))
    return sum(reply.exact_match for _, reply in found) / len(records)


class _Judge:
    """Says when a reply to one record is over, and whether it is right."""

    def __init__(self, expected: Expected, encoder: Encoder, ends: Collection[int]) -> None:
        self._tokenizer, self._ends = encoder.optional_tokenizer, ends
        self._ids = self._before_end(expected.answer.tolist())
        self._has_end = len(self._ids) < len(expected.answer)
        self._text = "" if self._tokenizer is None else self._written(self._ids)
        if expected.text is not None and not self._has_end:
            self._text = expected.text
        self._lines = math.inf if self._has_end else self._text.strip().count("\n") + 1
        self.most = 2 * len(self._ids) + SPARE_TOKENS if self._tokenizer else len(self._ids) + self._has_end

    def is_over(self, tokens: list[int]) -> bool:
        if self._tokenizer is None or "\n" not in self._tokenizer.decode(tokens[-1]):
            return False
        return self._written(tokens).lstrip().count("\n") >= self._lines

    def reply(self, tokens: list[int]) -> Reply:
        tokens = self._before_end(tokens)
        if self._tokenizer is None:
            return Reply(tokens, self._ids, tokens == self._ids)
        text = self._written(tokens)
        if (surplus := text.lstrip().count("\n") + 1 - self._lines) > 0:
            text = text.rsplit("\n", int(surplus))[0]
        return Reply(text, self._text, text.strip() == self._text.strip())

    def _before_end(self, tokens: list[int]) -> list[int]:
        return list(itertools.takewhile(lambda token: token not in self._ends, tokens))

    def _written(self, tokens: list[int]) -> str:
        assert self._tokenizer
        return self._tokenizer.decode(tokens)
