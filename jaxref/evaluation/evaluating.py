"""The whole of `eval`: a corpus, scored on some hosts, into a summary and perhaps a folder."""

import contextlib
import dataclasses
import datetime
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxref import migrations
from jaxref.corpus.corpus import Corpus
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.windows import Window, Windowing
from jaxref.evaluation import hosts
from jaxref.evaluation.audit import Sample, audit
from jaxref.evaluation.corpus_run import score_corpus
from jaxref.evaluation.documents import DocumentTokens
from jaxref.evaluation.identity import ModelIdentity
from jaxref.evaluation.measures import Scorers, costs
from jaxref.evaluation.passages import with_whole_records
from jaxref.evaluation.records import Records
from jaxref.evaluation.same_tokens import Scorer, require_same_tokens
from jaxref.evaluation.tally import Tally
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

    windowing = _as_begun(
        out, corpus, encoder, windowing if options.declared else with_whole_records(windowing, encoder)
    )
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
            found = stack.enter_context(records).resume(settings, model.is_that_of, **kept) if records else None
            return dataclasses.asdict(found) if found else None

        tally = Tally.from_json(stored) if (stored := hosts.from_first(earlier)) else Tally(Sample(audited))
        resumed = tally.windows

        def save(finished: list[dict[str, Any]]) -> None:
            hosts.require_agreement({"chat template": tally.records_digest})
            if records:
                records.save(tally, finished)

        def lines() -> list[dict[str, Any]]:
            return hosts.from_first(lambda: records and records.documents(tally.documents))

        keep_tokens = records.keep_tokens if records and per_token else None
        with computing_in(options.dtype):
            if out and resumed and tally.records_digest != "":
                readings = (DocumentTokens(document, encoder, windowing) for document in corpus)
                require_same_tokens(out, readings, tally, scorers.losses, lines)
            score_corpus(corpus, encoder, windowing, scorer, tally, save=save, advance=advance, keep_tokens=keep_tokens)

        summary = tally.summary() | {"resumed_windows": resumed} | windowing.describe() | described
        notes = [*described["notes"], *corpus.notes, *windowing.truncation_notes(tally.truncated)]
        summary |= {"files": corpus.accounts, "notes": notes}
        summary["audit"] = audit(executor, tally.sample, options) if audited else None
        if breakdown:
            summary["breakdown"] = costs(options.arithmetic, tally.means)
        if records:
            records.write_summary(summary)
        return summary


def _as_begun(out: Path | None, corpus: Corpus, encoder: Encoder, windowing: Windowing) -> Windowing:
    """A run keeps what it began with and nobody chose: how files are read, the date, and the tokenizer's BOS."""

    def first_day() -> tuple[dict[str, Any], str]:
        return Records(out).begun() if out else {}, str(datetime.date.today())

    begun, today = hosts.from_first(first_day)
    with contextlib.suppress(TypeError, ValueError):
        encoder.today = datetime.date.fromisoformat(begun.get("today", today))
    corpus.default_to(migrations.released_format(begun, corpus.paths))
    windowing = dataclasses.replace(windowing, record_window=migrations.record_window(begun, windowing.record_window))
    left_to_tokenizer = encoder.asked_bos is None and begun.get("asked_bos") is None
    if left_to_tokenizer and "bos" in begun and (begun["bos"] is None or type(begun["bos"]) is int):
        return dataclasses.replace(windowing, bos=begun["bos"])
    return windowing
