"""The whole of `eval`: a corpus, scored on some hosts, into a summary and perhaps a folder."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from jaxref import migrations
from jaxref.corpus.corpus import Corpus
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.windows import Window, Windowing
from jaxref.evaluation import hosts
from jaxref.evaluation.audit import Sample, audit
from jaxref.evaluation.documents import DocumentTokens, walk, with_whole_records
from jaxref.evaluation.measures import Scorers, costs
from jaxref.evaluation.records import ModelIdentity, Records
from jaxref.evaluation.same_tokens import Scorer, extended, require_same_tokens
from jaxref.evaluation.scoring import require_finite
from jaxref.evaluation.tally import NLL, Tally
from jaxref.loading.checkpoint import Checkpoint
from jaxref.running.compiling import host_device
from jaxref.running.devices import computing_in
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from jaxref.running.provenance import describe


def evaluate(
    corpus: Corpus,
    executor: Executor,
    encoder: Encoder,
    windowing: Windowing,
    options: Options,
    *,
    batch: int | None = None,
    audited: int = 0,
    breakdown: bool = False,
    base_file: Path | None = None,
    out: Path | None = None,
    per_token: bool = False,
    advance: Callable[[Window], None] = lambda window: None,
) -> dict[str, Any]:
    """The summary. `out` is a folder to keep records in, and to resume from."""
    described, scorers = describe(executor, options.arithmetic, options.dtype), Scorers(executor, options, batch)
    scorer: Scorer = scorers.breakdown if breakdown else scorers.losses
    if base_file is not None:
        scorer = functools.partial(scorers.recording, base_file)
    if audited:
        host_device("unless --audit is 0, the audit runs")

    windowing = windowing if options.declared else with_whole_records(windowing, encoder)
    windowing = _as_begun(out, corpus, encoder, windowing)
    settings = windowing.describe() | vars(options.arithmetic) | {"dtype": options.dtype.name}
    settings |= {"breakdown": breakdown, "audit": audited, "per_token": per_token} | encoder.origin.changes()
    if out is not None or jax.process_count() > 1:
        settings |= corpus.describe()
        if isinstance(executor.weights, Checkpoint):
            model = ModelIdentity(executor.weights)
            settings |= model.settings(encoder, options)
    layout = {"batch": batch, "devices": (described["devices"], described["shard_weights"])}
    hosts.require_agreement(settings | layout | {"kl_divergence_base": base_file is not None})

    with contextlib.ExitStack() as stack:
        records = Records(out, per_token=per_token) if out is not None and hosts.is_first() else None

        def earlier() -> dict[str, Any] | None:
            kept = {"asked_bos": encoder.asked_bos, "today": str(encoder.today)}
            found = records.resume(stack, settings, model, **kept) if records else None
            return dataclasses.asdict(found) if found else None

        tally = Tally.from_json(stored) if (stored := hosts.from_first(earlier)) else Tally(Sample(audited))
        resumed = tally.windows

        def lines() -> list[dict[str, Any]]:
            return hosts.from_first(lambda: records and records.documents(tally.documents))

        with computing_in(options.dtype):
            if out and resumed and tally.records_digest != "":
                readings = (DocumentTokens(document, encoder, windowing) for document in corpus)
                require_same_tokens(out, readings, tally, scorers.losses, lines)
            if tally.finished:
                deque(itertools.islice(corpus, tally.documents), 0)  # so that it can say how its files were read
            else:
                events = walk(corpus, encoder, windowing, tally.documents, tally.windows, tally.open_document.windows)
                _score_corpus(corpus, events, scorer, tally, records, advance)

        summary = tally.summary() | {"resumed_windows": resumed} | windowing.describe() | described
        notes = [*described["notes"], *windowing.truncation_notes(tally.truncated)]
        summary |= {"files": corpus.accounts, "notes": notes}
        summary["audit"] = audit(executor, tally.sample, options) if audited else None
        if breakdown:
            summary["breakdown"] = costs(options.arithmetic, tally.means)
        if records:
            records.write_summary(summary)
        return summary


def _score_corpus(
    corpus: Corpus,
    events: Iterable[tuple[DocumentTokens, Window | bool]],
    scorer: Scorer,
    tally: Tally,
    records: Records | None,
    advance: Callable[[Window], None],
) -> None:
    """Adds the `events` of a walk to `tally`, and saves it whenever no window is under way."""
    # What the scorer has taken and not yet answered: windows, and between them whether a document ended whole.
    taken: deque[tuple[DocumentTokens, Window | bool]] = deque()

    def windows() -> Iterator[Window]:
        for reading, event in events:
            taken.append((reading, event))
            if isinstance(event, Window):
                yield event

    def end_documents() -> None:
        while taken and isinstance(whole := taken[0][1], bool):
            record = tally.end_document(taken.popleft()[0], whole)
            if records:
                records.keep_document(record)

    def settle() -> None:
        tally.normalised = sorted({*tally.normalised, *corpus.normalised})
        hosts.require_agreement({"chat template": tally.records_digest})
        if records:
            records.save(tally)

    for measures in scorer(windows()):
        end_documents()
        reading, window = taken.popleft()
        assert isinstance(window, Window)
        for values in measures.values():
            require_finite(values, reading.document.name)
        if records:
            records.keep_tokens(tally.documents, reading.document.id, window, measures[NLL])
        if reading.document.content is not None and not tally.open_document.windows:
            tally.records_digest = extended(tally.records_digest, reading.windows())
        tally.add(window, measures)
        advance(window)
        if not any(isinstance(event, Window) for _, event in taken):
            settle()
    end_documents()
    tally.finished = True
    settle()


def _as_begun(out: Path | None, corpus: Corpus, encoder: Encoder, windowing: Windowing) -> Windowing:
    """A run keeps what it began with and nobody chose: how files are read, the date, and the tokenizer's BOS."""
    begun, today = hosts.from_first(lambda: (Records(out).begun() if out else {}, str(datetime.date.today())))
    with contextlib.suppress(TypeError, ValueError):
        encoder.today = datetime.date.fromisoformat(begun.get("today", today))
    corpus.default_to(migrations.released_format(begun, corpus.paths))
    windowing = dataclasses.replace(windowing, record_window=migrations.record_window(begun, windowing.record_window))
    left_to_tokenizer = encoder.asked_bos is None and begun.get("asked_bos") is None
    if left_to_tokenizer and "bos" in begun and (begun["bos"] is None or type(begun["bos"]) is int):
        return dataclasses.replace(windowing, bos=begun["bos"])
    return windowing
