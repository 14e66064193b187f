"""Before a run resumes, checks that the records which it has scored still make the same tokens.

Running text depends only on the inputs and the tokenizer, whose digests a folder keeps. A record also depends on the
chat template, its variables and the rules for what is scored. One digest of the windows themselves covers all of those.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxref.errors import InputError
from jaxref.evaluation.documents import Reading
from jaxref.evaluation.tally import NLL, Tally
from jaxref.text.windows import Window

# For each window in turn, some measures of each scored token, NLL among them. It may take many windows at once.
Scorer = Callable[[Iterable[Window]], Iterable[Mapping[str, np.ndarray]]]
SAME_LOSS = 1e-4  # nats, which float32 on another device keeps to


def extended(digest: str | None, windows: Sequence[Window]) -> str:
    """The digest of some records, with one more."""
    hashed = hashlib.sha256((digest or "").encode())
    for window in windows:
        scored = window.kept(np.arange(window.first_scored, len(window.tokens)))
        hashed.update(
            np.concatenate([[len(window.tokens), len(scored)], window.tokens, scored]).astype("<i8").tobytes()
        )
    return hashed.hexdigest()


def require_same_tokens(
    folder: Path, readings: Iterable[Reading], tally: Tally, scorer: Scorer, kept: Callable[[int], Mapping[str, Any]]
) -> None:
    """`kept` gives a finished document's line. In a folder that has no digest, the first record is scored again."""
    digest, same = "", True
    for number, reading in enumerate(itertools.islice(readings, tally.documents + bool(tally.open_document.windows))):
        if reading.document.content is None or not (windows := list(reading.windows())):
            continue
        if tally.records_digest is None and not digest:
            begun = tally.open_document
            line: Mapping[str, Any]
            line = kept(number) if number < tally.documents else {**vars(begun), "nll": begun.loss / begun.tokens}
            same = _scores_as_before(windows[: line["windows"]], scorer, line)
        digest = extended(digest, windows)
    if not same or tally.records_digest not in (None, digest):
        raise InputError(
            f"{folder} holds a run whose records made other tokens: the chat template, or the way in which they are "
            "read, has changed. Give --out another folder"
        )
    tally.records_digest = digest


def _scores_as_before(windows: Sequence[Window], scorer: Scorer, line: Mapping[str, Any]) -> bool:
    if not windows:
        return False
    losses = np.concatenate([window.kept(each[NLL]) for window, each in zip(windows, scorer(windows), strict=True)])
    return len(losses) == line["tokens"] and math.isclose(losses.mean(), line["nll"], abs_tol=SAME_LOSS)
