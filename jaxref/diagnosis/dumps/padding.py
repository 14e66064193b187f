"""Which of a dump's positions hold its sequence, and which of those its logits are of."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxref.boundary.arrays import as_numpy
from jaxref.boundary.tokens import whole_numbers
from jaxref.diagnosis.dumps.values import without_batch
from jaxref.errors import InputError, UnsupportedError
from jaxref.kernels.attention import UNLIMITED
from jaxref.kernels.span import Span
from jaxref.running.positions import positioned


@dataclass(frozen=True)
class Padding:
    """The sequence lies from `start` to `stop`, among `time` positions."""

    start: int
    stop: int
    time: int

    @classmethod
    def of(cls, attention_mask: Any, time: int) -> "Padding":
        if attention_mask is None:
            return cls(0, time, time)
        mask = without_batch("attention_mask", as_numpy("attention_mask", attention_mask), 1)
        if len(mask) != time or not ((mask == 0) | (mask == 1)).all() or not mask.any():
            raise InputError(f"attention_mask must have a 0 or a 1 for each of the {time} tokens, and at least one 1")
        kept = np.flatnonzero(mask)
        if kept[-1] - kept[0] >= len(kept):
            raise UnsupportedError("attention_mask has a 0 between two tokens: padding may lie only at the ends")
        return cls(int(kept[0]), int(kept[-1]) + 1, time)

    @property
    def length(self) -> int:
        return self.stop - self.start

    def removed(self, name: str, rows: np.ndarray) -> np.ndarray:
        """From rows that are of the last positions, or one for each token of the sequence."""
        if (first := self.time - len(rows)) < 0:
            raise InputError(f"{name} has {len(rows)} positions, but there are only {self.time} tokens")
        if len(rows) == self.length:
            return rows
        if first >= self.stop:
            raise InputError(f"{name} has only the last {len(rows)} positions, which attention_mask calls padding")
        return rows[max(self.start - first, 0) : self.stop - first]

    def counted(self, positions: Any) -> int:
        """How much of the padding the engine may have counted in its positions."""
        given = np.ravel(() if positions is None else whole_numbers("positions", positions))
        return int(given[self.start]) if len(given) == self.time else self.start

    def sequences_in(self, position_ids: Any) -> tuple[np.ndarray, Any]:
        """Where each sequence of a packed row starts, and the `position_ids` of the row if its first one went on."""
        given = np.zeros(0) if position_ids is None else whole_numbers("position_ids", position_ids)
        own = given.ravel()[self.start : self.stop]
        if given.shape not in ((self.time,), (1, self.time)) or own[1:].all() or own[0] < 0:
            return np.zeros(1, int), position_ids
        span = positioned(Span.of([np.zeros(self.length)], self.length), own[None])
        return np.unique(np.asarray(span.segment_starts)), np.arange(self.time) - self.start + int(own[0])

    def origin_of(self, position_ids: Any) -> int:
        """The position of the sequence's first token, if these are of all the tokens and start beyond the padding."""
        given = without_batch("position_ids", np.atleast_1d(whole_numbers("position_ids", position_ids)), 1)
        if len(given) != self.time or (own := given[self.start : self.stop].tolist())[0] in (0, self.start):
            return 0
        if own != list(range(own[0], own[0] + self.length)) or not 0 < own[0] <= own[-1] < UNLIMITED:
            raise UnsupportedError(
                f"position_ids must rise by 1 at each token, between 0 and {UNLIMITED:,}, "
                "or be 0 where a packed sequence starts"
            )
        return int(own[0])

    def rows_named_by(self, positions: Any, rows: int) -> np.ndarray | None:
        """Where each of so many rows of logits stands in the sequence. None if they are its last, as is usual."""
        given = without_batch("positions", np.atleast_1d(whole_numbers("positions", positions)), 1).astype(np.int64)
        if len(given) == self.time:
            own = given[self.start : self.stop]
            if own[0] in (0, self.start) and (np.diff(own) == 1).all():  # an engine may count the padding
                return None
        elif len(given) == rows and (np.diff(given) > 0).all() and self.start <= given[0] <= given[-1] < self.stop:
            return None if given[0] == self.time - rows else given - self.start
        raise UnsupportedError(
            "positions (or position_ids) must count the tokens from 0, or give each row of the logits the index of its "
            "token, in rising order. To start above 0, or to pack sequences, give position_ids for all the tokens"
        )
