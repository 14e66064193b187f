"""The verdict of `jaxref check` on each thing that it can be given."""

import functools
import itertools
from dataclasses import replace
from typing import Any

from typer import Exit

from jaxref.cli.output import print_json, progress, say
from jaxref.cli.process import STATUS_OF_VERDICT
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.files import Text
from jaxref.diagnosis.backward.check import report_on, with_gradients
from jaxref.diagnosis.drafts.check import CheckWithDrafts
from jaxref.diagnosis.dumps.dump import Dump
from jaxref.diagnosis.dumps.reading import read_dumps
from jaxref.diagnosis.precisions import Precision
from jaxref.diagnosis.reports.arrays import GradientReport
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.servers.apis import Server
from jaxref.diagnosis.servers.check import judge_server, worst
from jaxref.diagnosis.servers.connection import Connection
from jaxref.diagnosis.servers.exercises import Answers, exercise
from jaxref.diagnosis.servers.observed import Observer
from jaxref.diagnosis.servers.prompts import Prompt, note_on_template, prompt_of, with_prompt_compared
from jaxref.diagnosis.servers.saved import read_saved
from jaxref.diagnosis.servers.segmenting import likeliest_tokens
from jaxref.diagnosis.servers.sequences import Judged
from jaxref.errors import InputError
from jaxref.evaluation.base_file import is_base_file
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.running.executor import Executor
from jaxref.running.provenance import assumptions

MESSAGE = 32  # tokens of the text, with which a server's chat template is tried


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
        self._observer = Observer(encoder, functools.partial(likeliest_tokens, executor, context))
        self.stated: dict[str, Any] = {name: change for name, change in encoder.origin.changes().items() if change}
        self.notes = [f"Of the model: {note}." for note in assumptions(executor.spec)]
        if text and text.normalised:
            self.notes.append(
                f"The text was read with these changes, which --raw avoids: {'; '.join(text.normalised)}."
            )

    def of_dumps(self, paths: list[str], settings: dict[str, Any], as_json: bool, *, needs_logits: bool) -> Judged:
        """A dump of gradients alone has a report of another kind, which is printed here, and ends the command."""
        executor, encoder, precision = self._executor, self._encoder, self._precision
        if precision is None:
            raise InputError(f"a dump needs --precision: one of {', '.join(Precision)}")
        dumps, gradients = read_dumps(paths, executor.spec, lambda: encoder.bos, settings)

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
        if windows := is_base_file(paths[0]):  # no other dump leaves its first token to the reader
            self.stated["bos"] = encoder.bos

        def judged(number: int, together: list[Dump]) -> Judged:
            check = CheckWithDrafts(executor, together, precision, self._arithmetic, self._context)
            report = check.verdict(advance)
            report = with_gradients(report, of_gradients) if gradients else report
            return Judged(
                report if number else self._compared(report, together[0].tokens.tolist()), check.tokens, check
            )

        with progress("forward passes", None) as advance:
            # A base file's windows are large, so each is read only when its turn comes.
            return worst(itertools.starmap(judged, enumerate(([each] for each in dumps) if windows else [[*dumps]])))

    def of_server(self, connection: Connection, name: str | None) -> Judged:
        assert self._text and self._expected
        encoder, prompt, words = self._encoder, self._expected, self._text.content
        server, context = Server(connection, encoder, name), self._context or encoder.spec.trained_context
        with progress("asking the server", None):
            answers = exercise(server, self._observer, prompt, int(prompt[0] == encoder.bos), context)
            own_ids = server.tokenise(words) if isinstance(words, str) else None
            chat = server.chat(prompt[:MESSAGE])
        judged, compared = self._of_answers(answers), answers.prompt
        if server.dialect.takes != "messages" and own_ids and not compared.differs:
            compared = Prompt(own_ids, prompt, len(own_ids), stated=True)
        elif server.dialect.takes == "ids":
            self.notes.append("The server was given ids, and its own tokenizer was not checked.")
            compared = replace(compared, stated=False)
        elif not compared.stated:
            self.notes.append("The server was given text, and only the count of its tokens could be checked.")
        if chat:
            self.notes.append(note_on_template(judged.report, prompt_of(chat[1], chat[0], encoder), encoder))
        return replace(judged, report=with_prompt_compared(judged.report, compared, encoder))

    def of_saved_reply(self, path: str) -> Judged:
        answers, rendered = read_saved(path, self._encoder, self._observer, self._expected)
        judged = self._of_answers(answers)
        if not (rendered or self._text or answers.prompt.differs):
            return judged
        whole = not (self._text and answers.prompt.stated)
        return replace(judged, report=with_prompt_compared(judged.report, answers.prompt, self._encoder, whole=whole))

    def _of_answers(self, answers: Answers) -> Judged:
        with progress("forward passes", None) as advance:
            return judge_server(answers, self._executor, self._precision, self._arithmetic, self._context, advance)

    def _compared(self, report: Report, engine: list[int]) -> Report:
        if self._expected is None:
            return report
        prompt = Prompt(engine, self._expected, len(engine), stated=True)
        return with_prompt_compared(report, prompt, self._encoder, whole=False)
