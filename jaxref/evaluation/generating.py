"""The whole of `generate --prompts`: a corpus of prompts, continued on some hosts, into a folder."""

import contextlib
import dataclasses
import hashlib
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from jaxref.corpus.corpus import Corpus, Document
from jaxref.corpus.encoder import Encoder
from jaxref.errors import InputError
from jaxref.evaluation import hosts
from jaxref.evaluation.prompts import ends_of, prompt_of
from jaxref.evaluation.records import GENERATION, GENERATIONS, ModelIdentity, Records, begun_on
from jaxref.generation.choosing import Chooser
from jaxref.generation.continuation import Continuation
from jaxref.generation.scheduling import Scheduler
from jaxref.loading.checkpoint import Checkpoint
from jaxref.running.devices import computing_in
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from jaxref.running.provenance import describe


@dataclass(frozen=True)
class Request:
    """What is asked for each prompt. `chat` holds the messages that come first, if plain text is a user's message."""

    max_tokens: int
    context: int | None
    temperature: float
    top_k: int | None
    top_p: float
    seed: int
    margins: bool
    chat: list[dict[str, str]] | None
    lines: bool  # whether each line of a text file is a prompt


@dataclass
class Counts:
    """Of the prompts that are finished. It is all that a run needs in order to resume."""

    prompts: int = 0
    tokens: int = 0
    stops: dict[str, int] = field(default_factory=dict)


def result_of(continuation: Continuation, encoder: Encoder, margins: bool) -> dict[str, Any]:
    """The keys of a continuation in JSON. Its text has no end token."""
    words, choices = encoder.optional_tokenizer, continuation.choices
    said = continuation.tokens[: -1 if continuation.stop == "end_token" else None]
    result = {
        "prompt_tokens": continuation.prompt.tolist(),
        "tokens": continuation.tokens,
        "log_probs": continuation.log_probs,
        "text": "".join(map(words.continuation(continuation.prompt), said)) if words else None,
        "stop": continuation.stop,
    }
    runners_up = [None if each.runner_up == -1 else each.runner_up for each in choices]
    return result | ({"margins": [each.margin for each in choices], "runners_up": runners_up} if margins else {})


def generate_into(
    out: Path,
    corpus: Corpus,
    executor: Executor,
    encoder: Encoder,
    options: Options,
    request: Request,
    batch: int | None,
    progress: Callable[[int], AbstractContextManager[Callable[[float], None]]],
) -> dict[str, Any]:
    """The summary. `progress(prompts)` opens a bar."""
    described, inputs = describe(executor, options.arithmetic, options.dtype), corpus.describe()
    begun_on(out, GENERATION, encoder)

    def wanted(done: int = 0) -> Iterator[tuple[Document, Continuation]]:
        for number, document in itertools.islice(enumerate(_prompts(corpus, request.lines)), done, None):
            prompt = prompt_of(document, encoder, request.chat)
            yield (
                document,
                Continuation(prompt, request.max_tokens, number, request.seed, request.context, document.name),
            )

    # A first pass refuses a bad prompt before any work is done. Its digest covers the chat template too.
    digest, total, several_lines = hashlib.sha256(), 0, False
    for document, each in wanted():
        digest.update(repr((each.most(executor.spec), each.prompt.tolist())).encode())
        total, several_lines = total + 1, document.line is None and _has_lines(each, encoder)
    if not total:
        raise InputError(f"{corpus.name} holds no prompts")
    summary = {"files": corpus.accounts, "normalised": sorted(corpus.normalised), "bos": encoder.bos}
    ends, model = ends_of(encoder), ModelIdentity(cast(Checkpoint, executor.weights))
    settings = vars(request) | vars(options.arithmetic) | encoder.origin.changes() | inputs
    settings |= model.settings(encoder, options) | {"dtype": options.dtype.name, "end_tokens": sorted(ends)}
    settings |= {"bos": encoder.bos, "prompt_tokens": digest.hexdigest()}
    hosts.require_agreement(settings | {"batch": batch, "devices": (described["devices"], described["shard_weights"])})

    with contextlib.ExitStack() as stack, computing_in(options.dtype):
        records = Records(out, GENERATION, [GENERATIONS]) if hosts.is_first() else None

        def earlier() -> dict[str, Any]:
            found = records and records.resume(stack, settings, _counts, today=str(encoder.today))
            return dataclasses.asdict(found or Counts())

        counts, documents = Counts(**hosts.from_first(earlier)), deque[Document]()
        resumed, advance = counts.prompts, stack.enter_context(progress(total - counts.prompts))
        chooser = Chooser.of(request.temperature, request.top_k, request.top_p, ends).replace(margins=request.margins)
        remaining = (documents.append(document) or each for document, each in wanted(resumed))  # type: ignore[func-returns-value]
        for finished in Scheduler(executor, options, chooser, batch).finished(remaining):
            for each in finished:
                document = documents.popleft()
                place = {"document": each.number, "file": document.file, "line": document.line, "id": document.id}
                if records:
                    records.keep(GENERATIONS, place | result_of(each, encoder, request.margins))
            stops = Counter(counts.stops) + Counter(str(each.stop) for each in finished)
            tokens = counts.tokens + sum(len(each.tokens) for each in finished)
            counts = Counts(counts.prompts + len(finished), tokens, dict(sorted(stops.items())))
            if records:
                records.save(counts)
            advance(len(finished))

        notes = list(described["notes"])
        if full := counts.stops.get("context"):
            notes.append(f"{full} of the replies stopped early, since their context was full. Their `stop` says which.")
        if total == 1 and several_lines:
            notes.append(f"{corpus.name} was read as one prompt. If each of its lines is one, add --lines.")
        summary = vars(counts) | {"resumed_prompts": resumed} | vars(request) | summary | described | {"notes": notes}
        if records:
            records.write_summary(summary)
        return summary


def _counts(stored: Mapping[str, Any]) -> Counts:
    stops = {stop: int(count) for stop, count in stored["stops"].items()}
    return Counts(int(stored["prompts"]), int(stored["tokens"]), stops)


def _prompts(corpus: Corpus, lines: bool) -> Iterator[Document]:
    for document in corpus:
        if not lines:
            yield document
            continue
        pieces = list(document.pieces)
        if document.line is not None or not all(isinstance(piece, str) for piece in pieces):
            raise InputError(f"--lines reads plain text, and {document.file} holds records or token ids")
        texts = enumerate("".join(pieces).split("\n"), 1)
        yield from (replace(document, line=line, pieces=[text]) for line, text in texts if text.strip())


def _has_lines(continuation: Continuation, encoder: Encoder) -> bool:
    words = encoder.optional_tokenizer
    return words is not None and "\n" in words.decode(continuation.prompt).strip()
