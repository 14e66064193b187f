"""Before a run resumes, checks that the records which it has scored still make the same tokens.

Running text depends only on the inputs and the tokenizer, whose digests a folder keeps. A record also depends on the
chat template, its variables and the rules for what is scored. One digest of the windows themselves covers all of those.
"""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from jaxref.corpus.windows import Window
from jaxref.errors import InputError
from jaxref.evaluation.documents import DocumentTokens
from jaxref.evaluation.tally import NLL, Tally
from jaxref.text.contents import Content, Conversation, Question

# For each window in turn, some measures of each scored token, NLL among them. It may take many windows at once.
Scorer = Callable[[Iterable[Window]], Iterable[Mapping[str, np.ndarray]]]
SAME_LOSS = 1e-4  # nats, which float32 on another device keeps to


def extended(digest: str | None, windows: Iterable[Window]) -> str:
    """The digest of some records, with one more."""
    hashed = hashlib.sha256((digest or "").encode())
    for window in windows:
        numbers = np.concatenate([[len(window.tokens), len(window.places)], window.tokens, window.places])
        hashed.update(numbers.astype("<i8").tobytes())
    return hashed.hexdigest()


def require_same_tokens(
    folder: Path,
    readings: Iterable[DocumentTokens],
    tally: Tally,
    scorer: Scorer,
    kept: Callable[[], list[dict[str, Any]]],
) -> None:
    """`kept` gives the finished documents' lines, which stand in where a folder has no digest.

    Then each document must have the counts that it had, and the first of each form is scored again.
    """
    digest, same, begun = "", True, tally.open_document
    lines = kept() if tally.records_digest is None else []
    forms: set[object] = set()
    if tally.records_digest is None and begun.windows:
        lines.append({**vars(begun), "nll": begun.loss / begun.tokens})
    for number, reading in enumerate(itertools.islice(readings, tally.documents + bool(begun.windows))):
        content = reading.document.content
        if content is None and not lines:
            continue
        windows: Any = reading.windows()
        if lines:
            line = lines[number]
            # Only the last can have been left unfinished, or cut short by --max-windows.
            most = line["windows"] if number == len(lines) - 1 and line.get("bytes") is None else None
            same &= _counts_as_before(itertools.islice(windows, most), reading, line)
            same &= line.get("label") in (None, getattr(content, "label", None))
            if same and content is not None and (scored := windows[:most]) and (form := _form(content)) not in forms:
                forms.add(form)
                same = _scores_as_before(scored, scorer, line)
        if content is not None and windows:
            digest = extended(digest, windows)
    if not same or tally.records_digest not in (None, digest):
        raise InputError(
            f"{folder} holds a run whose records made other tokens: the chat template, or the way in which they are "
            "read, has changed. Give --out another folder"
        )
    tally.records_digest = digest


def _counts_as_before(windows: Iterable[Window], reading: DocumentTokens, line: Mapping[str, Any]) -> bool:
    counts = Counter[str]()
    for window in windows:
        sizes = window.kept(cast(np.ndarray, window.sizes))
        counts.update(windows=1, tokens=len(sizes), scored_bytes=int(sizes.sum()))
    counts["bytes"] = reading.bytes or 0
    return all(line.get(name) in (None, counts[name]) for name in ("windows", "tokens", "scored_bytes", "bytes"))


def _form(content: Content) -> object:
    """Records of one form take the same ways through a reader and a template."""
    inner = content.prompt if isinstance(content, Question) else content
    if not isinstance(inner, Conversation):
        return type(content)
    turns = frozenset((each["role"], type(each["content"]), *sorted(each)) for each in inner.messages)
    return type(content), turns, frozenset(inner.variables)


def _scores_as_before(windows: Sequence[Window], scorer: Scorer, line: Mapping[str, Any]) -> bool:
    losses = np.concatenate([window.kept(each[NLL]) for window, each in zip(windows, scorer(windows), strict=True)])
    return len(losses) == line["tokens"] and math.isclose(losses.mean(), line["nll"], abs_tol=SAME_LOSS)
