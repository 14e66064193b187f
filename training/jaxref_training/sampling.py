"""Text that a model writes: the base's own, to rehearse and to measure forgetting on, and the report's samples."""

import contextlib
import itertools
import math
from typing import Any

import jax
import numpy as np

import jaxref
from jaxref.corpus.encoder import Encoder
from jaxref.errors import JaxrefError
from jaxref.evaluation.prompts import Expected
from jaxref.model import Model
from jaxref_training.chunk_file import Chunks
from jaxref_training.settings import BakeSettings

SHOWN_PROMPT, SHOWN_SAMPLE = 24, 32  # tokens
HELD_OUT_TEXTS, MOST_TEXTS = 16, 4096
COMMON = 0.4  # of a vocabulary, from its start: the later tokens are mostly rare, or reserved


def continued(model: Model, prompts: np.ndarray, length: int, dtype: Any, **sampling: Any) -> np.ndarray:
    """Each row of `prompts`, continued to `length` tokens. An end token does not stop it."""
    made = jaxref.generate(model, prompts, length - prompts.shape[1], stop=(), dtype=dtype, context=length, **sampling)
    return np.concatenate([prompts, made.tokens], axis=1, dtype=np.int32)


def own_texts(base: Model, bos: int | None, settings: BakeSettings, steps: int) -> np.ndarray:
    """What the base writes after single random tokens: those to hold out, then enough to rehearse each twice."""
    count = HELD_OUT_TEXTS + min(math.ceil(steps / 2) * settings.batch, MOST_TEXTS)
    starts = np.random.default_rng(settings.seed).integers(math.ceil(COMMON * base.spec.vocab), size=(count, 1))
    prompts = starts if bos is None else np.column_stack([np.full(count, bos), starts])
    length, key = settings.rehearsal or max(min(settings.chunk, 64), 4), jax.random.key(settings.seed)
    return continued(base, prompts, length, settings.dtype, temperature=1.0, key=key)


def as_chunks(texts: np.ndarray) -> Chunks:
    """BOS and the random token are not the base's choices."""
    return Chunks(texts, np.broadcast_to(np.arange(texts.shape[1]) > 1, texts.shape))


class Prompt:
    """The opening of the first held-out chunk, or of a record all that comes before its last answer."""

    def __init__(self, encoder: Encoder, held_out: Chunks, settings: BakeSettings) -> None:
        tokens = held_out[:1].tokens[0]
        last = Expected.of_scored(tokens, held_out.scored[0])
        assert last  # a chunk's first token is never scored
        end = len(last.prompt) + len(last.answer)
        size = len(last.prompt) if len(last.prompt) > 1 else min(SHOWN_PROMPT, end // 2)
        self._tokens, self._length = tokens[:size], min(size + SHOWN_SAMPLE, len(tokens))
        self._expected = tokens[size : min(self._length, end)]
        self._dtype, self._tokenizer, self._ends = settings.dtype, None, frozenset[int]()
        with contextlib.suppress(JaxrefError):  # token ids need no tokenizer that can be read
            self._tokenizer, self._ends = encoder.optional_tokenizer, encoder.end_tokens

    def _text(self, tokens: np.ndarray) -> str:
        assert self._tokenizer
        said = itertools.takewhile(lambda token: token not in self._ends, tokens.tolist())
        return "".join(map(self._tokenizer.continuation(self._tokens), said))

    def continuation(self, model: Model) -> str | None:
        """The likeliest token each time. None without a tokenizer, or if the logits are not finite."""
        with contextlib.suppress(JaxrefError):
            if self._tokenizer:
                (tokens,) = continued(model, self._tokens[None], self._length, self._dtype)
                return self._text(tokens[len(self._tokens) :])
        return None

    def sample(self, before: str | None, after: str | None) -> dict[str, str | None] | None:
        if self._tokenizer is None:
            return None
        prompt = self._tokenizer.decode(self._tokens)
        return {"prompt": prompt, "before": before, "after": after, "expected": self._text(self._expected)}
