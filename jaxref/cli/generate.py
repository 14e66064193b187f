"""`jaxref generate`."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from jaxref.cli import options, reports
from jaxref.cli.output import print_json, print_table, progress, say, warn
from jaxref.cli.process import computing
from jaxref.cli.run_flags import DataFlags, DeviceFlags
from jaxref.errors import InputError
from jaxref.hooks.modes import EXACT, Arithmetic

if TYPE_CHECKING:
    import numpy as np

    from jaxref.evaluation.generating import Request

STOPS = {"end_token": "an end token", "max_tokens": "--max-tokens", "context": "the end of the context"}


def command(
    named: options.ModelFlags,
    prompt: Annotated[
        str | None,
        Argument(metavar="[PROMPT]", help="The text itself, token ids in a .npy file, or - for standard input."),
    ] = None,
    prompts: Annotated[
        list[str] | None,
        Option("--prompts", metavar="FILE", help=f"Continue every prompt here. {options.CORPUS_HELP} May be repeated."),
    ] = None,
    out: Annotated[
        Path | None, Option("--out", metavar="DIR", help="With --prompts: write the replies here, and resume from it.")
    ] = None,
    lines: Annotated[bool, Option("--lines", help="With --prompts: each line of a text file is a prompt.")] = False,
    chat: Annotated[
        bool, Option("--chat", help="Answer in the model's chat template. Without PROMPT, each line typed is a turn.")
    ] = False,
    system: Annotated[str | None, Option("--system", metavar="TEXT", help="A system message. Implies --chat.")] = None,
    max_tokens: Annotated[int, Option("--max-tokens", min=1, help="Stop after so many new tokens.")] = 64,
    context: Annotated[
        int | None,
        Option("--context", min=1, help="The most tokens that the run may read. LongRope chooses its factors by it."),
    ] = None,
    temperature: Annotated[float, Option("--temperature", help="0 is greedy.")] = 0.0,
    top_k: Annotated[int | None, Option("--top-k", help="Sample among the likeliest so many tokens.")] = None,
    top_p: Annotated[float, Option("--top-p", help="Sample among the likeliest tokens that sum to this.")] = 1.0,
    seed: Annotated[int, Option("--seed", help="The same seed gives the same text.")] = 0,
    margins: Annotated[bool, Option("--margins", help="Show by how much each choice beat its runner-up.")] = False,
    arithmetic: Arithmetic = EXACT,
    dtype: options.DtypeOption = None,
    *,
    data: DataFlags,
    where: DeviceFlags,
    as_json: options.JsonOption = False,
) -> None:
    """Continue a prompt or a file of them, or answer in a chat, until one of the model's end tokens.

    \b
    Examples:
      jaxref generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" --margins
      jaxref generate model.gguf --prompts questions.jsonl --out replies/
    """
    chat = chat or system is not None
    if prompts and (prompt is not None or out is None):
        raise InputError("give a PROMPT or --prompts, not both" if out else "--prompts writes to a folder: give --out")
    if not prompts:
        usual = vars(DataFlags(encoding=data.encoding, raw=data.raw)) | vars(DeviceFlags()) | {"lines": False}
        given = vars(data) | vars(where) | {"out": out, "lines": lines}
        if unused := [name for name, value in given.items() if value != usual.get(name)]:
            raise InputError(f"--{unused[0].replace('_', '-')} goes with --prompts")
        if prompt == "" or (prompt is None and not chat):
            raise InputError(
                "the prompt is empty" if prompt == "" else "give a PROMPT, --prompts, or --chat to type turns"
            )
    if seed < 0:
        raise InputError(f"--seed must be 0 or more, not {seed}")
    with computing():
        from jaxref.evaluation.generating import Request
        from jaxref.generation.choosing import Chooser

        try:
            Chooser.of(temperature, top_k, top_p)
        except InputError as error:  # which begins with the argument's name
            raise InputError(f"--{str(error).replace('_', '-')}") from None
        opening = None if not chat else [] if system is None else [{"role": "system", "content": system}]
        request = Request(max_tokens, context, temperature, top_k, top_p, seed, margins, opening, lines)
        if prompts and out:
            _continue_all(named, prompts, out, request, data, where, dtype, arithmetic, as_json)
        else:
            _continue_one(named, prompt, request, data, dtype, arithmetic, as_json)


def _continue_all(
    named: options.ModelFlags,
    prompts: list[str],
    out: Path,
    request: "Request",
    data: DataFlags,
    where: DeviceFlags,
    dtype: Any,
    arithmetic: Arithmetic,
    as_json: bool,
) -> None:
    from jaxref.corpus.corpus import Corpus
    from jaxref.evaluation.generating import generate_into
    from jaxref.evaluation.records import FILES, GENERATIONS
    from jaxref.running.devices import choose_dtype
    from jaxref.running.options import Options
    from jaxref.running.provenance import model_notes

    corpus = Corpus(prompts, data.reading(prompts=True), skipped=out)
    named.protect([out / name for name in FILES], texts=corpus.paths)
    with corpus, where.joined():
        run, (executor, encoder) = Options(0, choose_dtype(dtype), arithmetic), named.open(devices=where.chosen())
        result = generate_into(
            out, corpus, executor, encoder, run, request, where.batch, lambda total: progress("prompts", total)
        )
    if as_json:
        print_json(result)
    else:
        rows = [
            ("wrote", out / GENERATIONS),
            ("tokens", f"{result['tokens']}, after {reports.counted(result['prompts'], 'prompt')}"),
            ("stopped", ", ".join(f"{count} at {STOPS[stop]}" for stop, count in result["stops"].items())),
            ("resumed", result["resumed_prompts"] and f"after {reports.counted(result['resumed_prompts'], 'prompt')}"),
            *reports.files_of(result),
            ("model", reports.model_of(result)),
            ("computed", reports.hardware_of(result)),
            ("normalised", ", ".join(result["normalised"])),
        ]
        print_table(row for row in rows if row[1])
    reports.show_notes(model_notes(executor.weights, arithmetic), as_json, result["notes"])


def _continue_one(
    named: options.ModelFlags,
    prompt: str | None,
    request: "Request",
    data: DataFlags,
    dtype: Any,
    arithmetic: Arithmetic,
    as_json: bool,
) -> None:
    """Prints the text as it comes. In a chat without a `prompt`, there is one for each line that is typed."""
    from jaxref.corpus.files import STANDARD_INPUT, Text, read_text
    from jaxref.evaluation.documents import chat_prompt
    from jaxref.evaluation.generating import result_of
    from jaxref.evaluation.prompts import ends_of
    from jaxref.generation.choosing import Chooser
    from jaxref.generation.continuation import Continuation
    from jaxref.generation.scheduling import Scheduler
    from jaxref.running.devices import choose_dtype, computing_in
    from jaxref.running.options import Options
    from jaxref.running.provenance import describe, model_notes
    from jaxref.text.contents import Conversation

    chat, context, margins = request.chat is not None, request.context, request.margins
    is_file = prompt == STANDARD_INPUT or (
        prompt and not chat and prompt.endswith(".npy") and (" " not in prompt or os.path.exists(prompt))
    )
    document = (
        read_text(prompt, data.encoding, raw=data.raw) if prompt and is_file else Text("the prompt", prompt or "")
    )
    (executor, encoder), run = named.open(), Options(0, choose_dtype(dtype), arithmetic)
    reports.show_notes(model_notes(executor.weights, arithmetic), as_json, aside=True)
    ends = ends_of(encoder) if chat else encoder.end_tokens
    chooser = Chooser.of(request.temperature, request.top_k, request.top_p, ends).replace(margins=margins)
    scheduler, words, turns = Scheduler(executor, run, chooser, 1), encoder.optional_tokenizer, itertools.count()

    def answer(tokens: "np.ndarray", bos: int | None) -> str:
        if context is not None and len(tokens) > context:
            raise InputError(f"the prompt's {len(tokens)} tokens exceed --context {context}")
        reply, pieces = Continuation(tokens, request.max_tokens, next(turns), request.seed, context), list[str]()
        most, text_of = reply.most(executor.spec), words.continuation(tokens) if words else lambda token: f"{token} "
        # Without --json, the text itself shows the progress.
        bar = progress("generating", most) if as_json else contextlib.nullcontext(lambda done: None)
        with computing_in(run.dtype), bar as advance:
            for _ in scheduler.advances([reply]):
                for token, _, margin, runner_up in reply.choices[len(pieces) :]:
                    pieces.append("" if token in ends else text_of(token))
                    advance(1)
                    if margins and not as_json:
                        over = None if runner_up == -1 else runner_up
                        say(f"{token:>7}  margin {margin:<10.4g} over token {over!s:<7} {pieces[-1]!r}")
                    elif not as_json:
                        say(pieces[-1], end="")

        room, wanted, learned = (
            len(tokens) + most - 1,
            len(tokens) + request.max_tokens,
            executor.spec.learned_positions,
        )
        notes = [_out_of_room(room, context, learned, wanted)] if reply.stop == "context" else []
        if not as_json:
            say("".join(pieces) if margins else "")
        for note in notes:
            warn(note)
        if as_json:
            result = result_of(reply, encoder, margins) | {"bos": bos, "normalised": document.normalised}
            result |= {key: getattr(request, key) for key in ("context", "temperature", "top_k", "top_p", "seed")}
            described = describe(executor, arithmetic, run.dtype)
            print_json(result | described | {"notes": described["notes"] + notes})
        return "".join(pieces)

    if request.chat is None:
        answer(encoder.sequence(document), encoder.bos_of(document))
        return
    if not isinstance(document.content, str):
        raise InputError("--chat takes text, not token ids")
    encoder.chat.template({})  # a model without one is refused before the first turn is typed
    messages = list(request.chat)
    for turn in [document.content] if prompt else _typed_turns():
        messages.append({"role": "user", "content": turn})
        tokens = chat_prompt(Conversation(messages), encoder)
        bos = encoder.tokenizer.bos_token if tokens[0] == encoder.tokenizer.bos_token else None
        messages.append({"role": "assistant", "content": answer(tokens, bos)})


def _typed_turns() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            say("> ", end="", aside=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        try:
            turn = line.decode(sys.stdin.encoding).removeprefix("\ufeff").rstrip("\r\n")
        except UnicodeDecodeError as error:
            raise InputError(f"a turn is not valid {error.encoding}, at its byte {error.start}") from None
        if turn.strip():
            yield turn


def _out_of_room(room: int, context: int | None, learned: int | None, wanted: int) -> str:
    if room == learned:
        return f"stopped early, since the model has learned only {room} positions"
    if context is not None:
        return f"stopped early, since the context of {room} tokens is full. To go on, pass --context {wanted}"
    return (
        f"stopped early: the prompt chose LongRope's short factors, which hold for {room} tokens. "
        f"Pass --context {wanted} to use the long factors from the start, which may change the text"
    )
