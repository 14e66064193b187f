"""Text that a model in memory writes: the report's samples, and the wider text that pruning reads."""

import contextlib
import itertools

import numpy as np

from jaxref.corpus.encoder import Encoder
from jaxref.errors import JaxrefError
from jaxref.generation.sampling import Sampler
from jaxref.kernels.span import Span
from jaxref.model import Model
from jaxref.running.advancing import advanced, empty_state
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from jaxref_training.chunk_file import Chunks
from jaxref_training.settings import BakeSettings

SHOWN_PROMPT, SHOWN_SAMPLE = 24, 32  # tokens


def continued(model: Model, prompts: np.ndarray, length: int, dtype: np.dtype, sampler: Sampler) -> np.ndarray:
    """Each row of `prompts`, continued to `length` tokens. An end token does not stop it."""
    executor, options = Executor(model), Options(length, dtype)
    state, tokens, unread = empty_state(executor, len(prompts), length, dtype), prompts, prompts.shape[1]
    while (known := tokens.shape[1]) < length:
        finished = executor.run(Span.of(list(tokens[:, -unread:]), unread, known - unread, length), state, options)
        logits = executor.logits(*executor.window(finished.stream, finished.span, unread - 1, 1), options)
        state, unread = advanced(finished, in_place=True), 1
        chosen = [[sampler.choose(row).token] for row in np.asarray(logits)[:, 0]]
        tokens = np.concatenate([tokens, chosen], axis=1, dtype=np.int32)
    return tokens


class Prompt:
    """The opening of the first held-out chunk, or of a record all that comes before its answer."""

    def __init__(self, encoder: Encoder, held_out: Chunks, settings: BakeSettings) -> None:
        scored: list[int] = np.flatnonzero(held_out.scored[0]).tolist()
        size = scored[0] if scored[0] > 1 else min(SHOWN_PROMPT, (scored[-1] + 1) // 2)
        self._tokens, self._length = held_out.tokens[:1, :size], min(size + SHOWN_SAMPLE, held_out[:1].tokens.shape[1])
        self._dtype, self._tokenizer, self._ends = np.dtype(settings.dtype), None, frozenset[int]()
        with contextlib.suppress(JaxrefError):  # token ids need no tokenizer that can be read
            self._tokenizer, self._ends = encoder.optional_tokenizer, encoder.end_tokens

    def continuation(self, model: Model) -> str | None:
        """The likeliest token each time. None without a tokenizer, or if the logits are not finite."""
        with contextlib.suppress(JaxrefError):
            if self._tokenizer:
                tokens = continued(model, self._tokens, self._length, self._dtype, Sampler())[0, self._tokens.size :]
                said = itertools.takewhile(lambda token: token not in self._ends, tokens.tolist())
                return "".join(map(self._tokenizer.continuation(self._tokens[0]), said))
        return None

    def sample(self, before: str | None, after: str | None) -> dict[str, str | None] | None:
        if self._tokenizer is None:
            return None
        return {"prompt": self._tokenizer.decode(self._tokens[0]), "before": before, "after": after}
