"""The whole of `eval`: a corpus, scored on some hosts, into a summary and perhaps a folder."""

import contextlib
import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from jaxref import migrations
from jaxref.corpus.corpus import Corpus, Document
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.windows import Window, Windowing
from jaxref.errors import InputError
from jaxref.evaluation import hosts
from jaxref.evaluation.answers import replies, share
from jaxref.evaluation.audit import Sample, audit
from jaxref.evaluation.documents import DocumentTokens, walk, with_whole_records
from jaxref.evaluation.estimates import Mean
from jaxref.evaluation.measures import Scorers, costs
from jaxref.evaluation.prompts import Expected, expected_of
from jaxref.evaluation.records import DOCUMENTS, EVALUATION, GENERATIONS, TOKENS, ModelIdentity, Records, begun_on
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
    generate: bool = False,
    draft: bool = False,
    advance: Callable[[Window], None] = lambda window: None,
) -> dict[str, Any]:
    """The summary. `out` is a folder to keep records in, and to resume from."""
    described, scorers = describe(executor, options.arithmetic, options.dtype), Scorers(executor, options, batch)
    scorer: Scorer = scorers.breakdown if breakdown else scorers.drafts if draft else scorers.losses
    if draft and (breakdown or base_file or options.watch):
        raise InputError("--draft is a run of its own, without --breakdown, --kl-divergence-base or hooks")
    if base_file is not None:
        scorer = functools.partial(scorers.recording, base_file)
    if audited:
        host_device("unless --audit is 0, the audit runs")

    windowing = windowing if options.declared else with_whole_records(windowing, encoder)
    windowing = _as_begun(out, corpus, encoder, windowing)
    settings = windowing.describe() | vars(options.arithmetic) | {"dtype": options.dtype.name}
    settings |= {"breakdown": breakdown, "audit": audited, "per_token": per_token} | encoder.origin.changes()
    settings |= {"generate": generate or None, "draft": draft or None}  # which a folder need not state
    if generate:
        corpus.copy_pipes()
        if not next(_with_answers(corpus, encoder), None):
            raise InputError(f"{corpus.name} has no record with a prompt and its answer, so there is none to generate")
    if out is not None or jax.process_count() > 1:
        settings |= corpus.describe()
        if isinstance(executor.weights, Checkpoint):
            model = ModelIdentity(executor.weights)
            settings |= model.settings(encoder, options)
    layout = {"batch": batch, "devices": (described["devices"], described["shard_weights"])}
    hosts.require_agreement(settings | layout | {"kl_divergence_base": base_file is not None})

    with contextlib.ExitStack() as stack:
        files = [DOCUMENTS] + [TOKENS] * per_token + [GENERATIONS] * generate
        records = Records(out, EVALUATION, files) if out is not None and hosts.is_first() else None

        def earlier() -> dict[str, Any] | None:
            kept = {"asked_bos": encoder.asked_bos, "today": str(encoder.today)}
            found = records and records.resume(
                stack,
                settings,
                lambda stored: Tally.from_json(migrations.UNSTATED_IN_TALLY | stored),
                lambda run: migrations.run_settings(run, settings, model.is_that_of),
                **kept,
            )
            return dataclasses.asdict(found) if found else None

        tally = Tally.from_json(stored) if (stored := hosts.from_first(earlier)) else Tally(Sample(audited))
        resumed = tally.windows

        def lines() -> list[dict[str, Any]]:
            return hosts.from_first(lambda: records and records.documents(tally.documents))

        with computing_in(options.dtype):
            if out and resumed and tally.records_digest != "":
                readings = (DocumentTokens(document, encoder, windowing) for document in corpus)
                require_same_tokens(out, readings, tally, scorers.losses, lines)
            if tally.token_accuracy is None and not tally.records_digest:
                tally.token_accuracy = Mean()
            if tally.finished:
                deque(itertools.islice(corpus, tally.documents), 0)  # so that it can say how its files were read
            else:
                events = walk(corpus, encoder, windowing, tally.documents, tally.windows, tally.open_document.windows)
                _score_corpus(corpus, events, scorer, tally, records, advance)

        summary = tally.summary() | {"resumed_windows": resumed} | windowing.describe() | described
        notes = [*described["notes"], *windowing.truncation_notes(tally.truncated)]
        summary |= {"files": corpus.accounts, "notes": notes}
        if tally.token_accuracy is None:
            notes.append(f"{out} was begun without counting the token accuracy. For that, score into a new folder.")
        if generate:
            with computing_in(options.dtype):
                summary |= _exact_match(corpus, encoder, scorers, windowing, tally, records)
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
                records.keep(DOCUMENTS, record)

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
        content = reading.document.content
        tally.add(
            window,
            measures,
            content is not None and (window.choice is None or window.choice == getattr(content, "label", None)),
        )
        advance(window)
        if not any(isinstance(event, Window) for _, event in taken):
            settle()
    end_documents()
    tally.finished = True
    settle()


def _with_answers(
    corpus: Corpus, encoder: Encoder, first: int = 0, end: int | None = None
) -> Iterator[tuple[tuple[int, Document], Expected]]:
    for number, document in itertools.islice(enumerate(corpus), first, end):
        with document.blamed():
            expected = expected_of(document.content, encoder)
        if expected:
            yield (number, document), expected


def _exact_match(
    corpus: Corpus, encoder: Encoder, scorers: Scorers, windowing: Windowing, tally: Tally, records: Records | None
) -> dict[str, Any]:
    """Answers the records that were scored, and saves the tally as it goes."""
    matches, window = tally.matches, windowing.record_window or windowing.window
    remaining = _with_answers(corpus, encoder, matches.documents, tally.documents)
    for finished in replies(scorers.executor, encoder, remaining, scorers.options, scorers.batch, window):
        for (number, document), reply in finished:
            matches.documents = number + 1
            matches.replies, matches.exact = matches.replies + 1, matches.exact + reply.exact_match
            if records:
                place = {"document": number, "file": document.file, "line": document.line, "id": document.id}
                records.keep(GENERATIONS, place | reply._asdict())
        if records:
            records.save(tally)
    return {"replies": matches.replies} | share("exact_match", matches.exact, matches.replies)


def _as_begun(out: Path | None, corpus: Corpus, encoder: Encoder, windowing: Windowing) -> Windowing:
    """A run keeps what it began with and nobody chose: how files are read, the date, and the tokenizer's BOS."""
    begun = begun_on(out, EVALUATION, encoder)
    corpus.default_to(migrations.released_format(begun, corpus.paths))
    windowing = dataclasses.replace(windowing, record_window=migrations.record_window(begun, windowing.record_window))
    left_to_tokenizer = encoder.asked_bos is None and begun.get("asked_bos") is None
    if left_to_tokenizer and "bos" in begun and (begun["bos"] is None or type(begun["bos"]) is int):
        return dataclasses.replace(windowing, bos=begun["bos"])
    return windowing
