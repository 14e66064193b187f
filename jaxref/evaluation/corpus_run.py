"""Takes a corpus through a scorer, from wherever a tally left off."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxref.corpus.corpus import Corpus
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.windows import Window, Windowing
from jaxref.evaluation.documents import DocumentTokens
from jaxref.evaluation.same_tokens import Scorer, extended
from jaxref.evaluation.scoring import require_finite
from jaxref.evaluation.tally import NLL, Tally


def score_corpus(
    corpus: Corpus,
    encoder: Encoder,
    windowing: Windowing,
    scorer: Scorer,
    tally: Tally,
    *,
    save: Callable[[list[dict[str, Any]]], None] = lambda records: None,
    advance: Callable[[Window], None] = lambda window: None,
    keep_tokens: Callable[[dict[str, Any]], None] | None = None,
) -> None:
    """Adds to `tally`. Whenever no window is under way, `save` gets the records of the documents newly finished.

    `keep_tokens` gets each window's tokens with their log-probabilities.
    """
    if tally.finished:
        deque(itertools.islice(corpus, tally.documents), 0)  # so that it can say how its files were read
        return
    # What the scorer has taken and not yet answered: windows, and between them whether a document ended whole.
    taken: deque[tuple[DocumentTokens, Window | bool]] = deque()
    digests = deque[str | None]()  # for each of those windows, the records' digest once it is scored
    records: list[dict[str, Any]] = []
    under_way, tokens_read = 0, 0

    def windows() -> Iterator[Window]:
        nonlocal under_way, tokens_read
        for reading, event, digest in _events(corpus, encoder, windowing, tally):
            taken.append((reading, event))
            if isinstance(event, Window):
                under_way += 1
                digests.append(digest)
                yield event
            else:
                tokens_read += reading.tokens

    def end_documents() -> None:
        while taken and isinstance(whole := taken[0][1], bool):
            records.append(tally.end_document(taken.popleft()[0], whole))

    def settle() -> None:
        tally.normalised = sorted({*tally.normalised, *corpus.normalised})
        save(records)
        records.clear()

    for measures in scorer(windows()):
        end_documents()
        reading, window = taken.popleft()
        assert isinstance(window, Window)
        for values in measures.values():
            require_finite(values, reading.document.name)
        if keep_tokens:
            keep_tokens(_token_record(tally.documents, reading, window, measures[NLL]))
        tally.add(window, measures)
        tally.records_digest = digests.popleft()
        advance(window)
        if not (under_way := under_way - 1):
            settle()
    if not tally.windows:
        raise windowing.too_short(corpus.name, tokens_read)
    end_documents()
    tally.finished = True
    settle()


def _token_record(number: int, reading: DocumentTokens, window: Window, losses: np.ndarray) -> dict[str, Any]:
    places = window.kept(np.arange(window.first_scored, len(window.tokens)))
    return {
        "document": number,
        "id": reading.document.id,
        "choice": window.choice,
        "positions": (places + window.offset).tolist(),
        "tokens": window.tokens[places].tolist(),
        "log_probs": (-window.kept(losses)).tolist(),
    }


def _events(
    corpus: Corpus, encoder: Encoder, windowing: Windowing, tally: Tally
) -> Iterator[tuple[DocumentTokens, Window | bool, str | None]]:
    count, skipped, digest = tally.windows, tally.open_document.windows, tally.records_digest
    for document in itertools.islice(corpus, tally.documents, None):
        reading, whole = DocumentTokens(document, encoder, windowing), True
        windows: Iterable[Window] = reading.windows()
        if document.content is not None and not skipped and (windows := list(windows)):
            digest = extended(digest, windows)
        for window in itertools.islice(windows, skipped, None):
            if count == windowing.max_windows:
                whole = False
                break
            yield reading, window, digest
            count += 1
        yield reading, whole, digest
        if count == windowing.max_windows:
            return
        skipped = 0
