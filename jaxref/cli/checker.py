"""The verdict of `jaxref check` on each thing that it can be given."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from typer import Exit

from jaxref.cli.output import print_json, progress, say
from jaxref.cli.process import STATUS_OF_VERDICT
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.files import Text
from jaxref.diagnosis.backward.check import report_on, with_gradients
from jaxref.diagnosis.dumps.dump import Dump
from jaxref.diagnosis.dumps.reading import read_dump
from jaxref.diagnosis.forward.check import ForwardCheck
from jaxref.diagnosis.forward.mismatches import with_tokens_compared
from jaxref.diagnosis.precisions import Precision
from jaxref.diagnosis.reports.arrays import GradientReport
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.servers.apis import Server
from jaxref.diagnosis.servers.check import Judged, judge_evidence, precision_of, worst
from jaxref.diagnosis.servers.connection import Connection
from jaxref.diagnosis.servers.exercises import Evidence, exercise
from jaxref.diagnosis.servers.saved import read_saved
from jaxref.diagnosis.servers.spelling import Spelling
from jaxref.errors import InputError
from jaxref.evaluation.base_file import is_base_file
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.running.executor import Executor
from jaxref.running.provenance import assumptions


class Checker:
    """`stated` and `notes` are what the JSON and the report should add about how the model was read."""

    def __init__(
        self,
        executor: Executor,
        encoder: Encoder,
        text: Text | None,
        precision: Precision | None,
        arithmetic: Arithmetic,
        context: int | None,
        *,
        cause: bool,
    ) -> None:
        self._executor, self._encoder, self._text, self._cause = executor, encoder, text, cause
        self._precision, self._arithmetic, self._context = precision, arithmetic, context
        self._expected: list[int] | None = None if text is None else encoder.sequence(text).tolist()
        self._spelling = Spelling(lambda: encoder.optional_tokenizer)
        self.stated: dict[str, Any] = {name: change for name, change in encoder.origin.changes().items() if change}
        self.notes = [f"Of the model: {note}." for note in assumptions(executor.spec)]
        if text and text.normalised:
            self.notes.append(
                f"The text was read with these changes, which --raw avoids: {'; '.join(text.normalised)}."
            )

    def of_dump(self, path: str, as_json: bool, *, needs_logits: bool) -> Judged:
        """A dump of gradients alone has a report of another kind, which is printed here, and ends the command."""
        executor, encoder, precision = self._executor, self._encoder, self._precision
        if precision is None:
            raise InputError(f"a dump needs --precision: one of {', '.join(Precision)}")
        dumps, gradients = read_dump(path, executor.spec, lambda: encoder.bos)

        def of_gradients(routes: Any = ()) -> GradientReport:
            assert gradients
            model = executor.in_memory()
            return report_on(model, gradients, precision, self._cause, advance, routes)

        if gradients and not dumps:
            if needs_logits or self._text or self._context or self._arithmetic != EXACT:
                flags = "--html, --text, --context and declared roundings"
                raise InputError(f"{flags} need logits, and the dump has only gradients")
            with progress("forward passes", None) as advance:
                found = of_gradients()
            found = replace(found, notes=(*found.notes, *self.notes))
            print_json(found.as_dict() | self.stated) if as_json else say(str(found))
            raise Exit(STATUS_OF_VERDICT[found.verdict])
        if is_base_file(path):  # no other dump leaves its first token to the reader
            self.stated["bos"] = encoder.bos

        def judged(number: int, dump: Dump) -> Judged:
            check = ForwardCheck(executor, dump, precision, self._arithmetic, self._context)
            report = check.verdict(advance)
            report = with_gradients(report, of_gradients) if gradients else report
            return Judged(report if number else self._compared(report, dump.tokens.tolist()), dump.tokens, check)

        with progress("forward passes", None) as advance:
            return worst(itertools.starmap(judged, enumerate(dumps)))

    def of_server(self, connection: Connection, name: str | None) -> Judged:
        assert self._text and self._expected
        server, words = Server(connection, self._spelling, name), self._text.content
        with progress("asking the server", None):
            evidence = exercise(server, self._expected, int(self._expected[0] == self._encoder.bos))
            own_ids = server.tokenise(words) if isinstance(words, str) else None
        if own_ids is None:
            self.notes.append("The server was given ids, and its own tokenizer was not checked.")
        return self._of_evidence(replace(evidence, own_ids=own_ids), whole=True)

    def of_saved_reply(self, path: str) -> Judged:
        def encode(words: str) -> list[int]:
            return self._encoder.sequence(Text(path, words)).tolist()

        return self._of_evidence(read_saved(path, self._spelling, self._expected, encode), whole=False)

    def _of_evidence(self, evidence: Evidence, *, whole: bool) -> Judged:
        precision, notes = precision_of(evidence, self._precision)
        self.notes += notes
        # Even where a prompt went through BLAS, its last position and all that are decoded did not.
        judged_as = Precision.LLAMA_CPP_NO_BLAS if precision == Precision.LLAMA_CPP else precision

        def check_of(dump: Dump) -> ForwardCheck:
            return ForwardCheck(self._executor, dump, judged_as, self._arithmetic, self._context)

        with progress("forward passes", None) as advance:
            judged = judge_evidence(evidence, self._executor.spec, self._spelling.excused(), check_of, advance)
        report = replace(judged.report, precision=str(precision))
        return replace(judged, report=self._compared(report, evidence.own_ids, whole=whole))

    def _compared(self, report: Report, engine: list[int] | None, *, whole: bool = False) -> Report:
        if self._expected is None or engine is None:
            return report
        return with_tokens_compared(
            report, engine, self._expected, lambda token: self._encoder.labels(np.array([token]))[0], whole=whole
        )
