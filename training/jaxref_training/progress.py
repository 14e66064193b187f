"""Shows the phase, the loss and the time left, on standard error."""

import sys
import time
from contextlib import AbstractContextManager
from datetime import timedelta

from jaxref.evaluation.scoring import perplexity
from jaxref_training.checkpoints import Score

SECONDS_BETWEEN_LINES = 30  # in a log


class Display(AbstractContextManager):
    """A terminal's last line follows every step. Scorings, and work that has no steps, keep a line of their own."""

    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._first: dict[str, tuple[int, float]] = {}  # of each phase: the first step that was shown, and when
        self._printed = time.monotonic()

    def __call__(
        self, phase: str, step: int = 0, steps: int = 0, loss: float | None = None, held_out: Score | None = None
    ) -> None:
        if not self._shown:
            return
        parts = [f"{phase} {step}/{steps}" if steps else phase]
        parts += [] if loss is None else [f"loss {loss:.3f}"]
        if held_out:
            parts.append(f"held-out {perplexity(held_out.loss):.2f}")
            parts += [f"{held_out.masked:.1%} masked"] if held_out.masked else []
        # The pace is taken from the end of a phase's first step, which spends its time compiling.
        first, began = self._first.setdefault(phase, (step, now := time.monotonic()))
        if step > first:
            parts.append(f"{timedelta(seconds=round((now - began) / (step - first) * (steps - step)))} left")
        line, stays = "  ".join(parts), held_out or not steps
        if sys.stderr.isatty():
            # The cursor goes back to the line's start, where the next line or an error writes over it.
            print(f"\x1b[K{line}", end="\n" if stays else "\r", file=sys.stderr, flush=True)
        elif stays or now - self._printed > SECONDS_BETWEEN_LINES:
            print(line, file=sys.stderr, flush=True)
            self._printed = now

    def __exit__(self, *_: object) -> None:
        if self._shown and sys.stderr.isatty():
            print("\x1b[K", end="", file=sys.stderr, flush=True)
