"""`jaxref generate`."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from jaxref.cli import options, reports
from jaxref.cli.output import print_json, progress, say, warn
from jaxref.cli.process import computing
from jaxref.errors import InputError
from jaxref.hooks.modes import EXACT, Arithmetic

if TYPE_CHECKING:
    import numpy as np


def command(
    named: options.ModelFlags,
    prompt: Annotated[
        str | None,
        Argument(metavar="[PROMPT]", help="The text itself, token ids in a .npy file, or - for standard input."),
    ] = None,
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
    encoding: options.EncodingOption = None,
    raw: options.RawOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Continue a prompt or answer in a chat, until one of the model's end tokens.

    \b
    Example:
      jaxref generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" --margins
    """
    chat = chat or system is not None
    if prompt == "" or (prompt is None and not chat):
        raise InputError("the prompt is empty" if prompt == "" else "give a PROMPT, or --chat to type turns")
    with computing():
        from jaxref.corpus.files import STANDARD_INPUT, Text, read_text
        from jaxref.evaluation.documents import chat_prompt
        from jaxref.generation.rereading import Rereading
        from jaxref.generation.sampling import Sampler
        from jaxref.running.devices import choose_dtype, computing_in
        from jaxref.running.options import Options
        from jaxref.running.provenance import describe, model_notes
        from jaxref.state import require_positions, undeclared_room
        from jaxref.text.contents import Conversation

        sampler = Sampler(temperature, top_k, top_p, seed)
        is_file = prompt == STANDARD_INPUT or (
            prompt and not chat and prompt.endswith(".npy") and (" " not in prompt or os.path.exists(prompt))
        )
        document = read_text(prompt, encoding, raw=raw) if prompt and is_file else Text("the prompt", prompt or "")
        (executor, encoder), normalised = named.open(), document.normalised
        reports.show_notes(model_notes(executor.weights, arithmetic), as_json, aside=True)
        ends, sequence = encoder.end_tokens, functools.cache(lambda: Rereading(executor))

        def answer(tokens: "np.ndarray", bos: int | None) -> str:
            require_positions(executor.spec, len(tokens))
            limits = context or undeclared_room(executor.spec, len(tokens)), executor.spec.learned_positions
            room = min(filter(None, limits), default=None)
            if room is not None and len(tokens) > room:
                raise InputError(f"the prompt's {len(tokens)} tokens exceed --context {room}")
            # The last token chosen is never read, so it needs no room.
            most = max_tokens if room is None else min(max_tokens, room - len(tokens) + 1)
            run = Options(context or len(tokens), choose_dtype(dtype), arithmetic)
            words = encoder.optional_tokenizer
            text_of = words.continuation(tokens) if words else lambda token: f"{token} "

            choices, pieces = [], []
            # Without --json, the text itself shows the progress.
            bar = progress("generating", most) if as_json else contextlib.nullcontext(lambda done: None)
            with computing_in(run.dtype), bar as advance:
                for choice in sequence().continuation(tokens, run, sampler, most, ends):
                    choices.append(choice)
                    pieces.append("" if choice.token in ends else text_of(choice.token))
                    advance(1)
                    if margins and not as_json:
                        chosen = f"{choice.token:>7}  margin {choice.margin:<10.4g} over token {choice.runner_up!s:<7}"
                        say(f"{chosen} {pieces[-1]!r}")
                    elif not as_json:
                        say(pieces[-1], end="")

            stop = "end_token" if choices[-1].token in ends else "max_tokens" if most == max_tokens else "context"
            wanted, learned = len(tokens) + max_tokens, executor.spec.learned_positions
            notes = [_out_of_room(room, context, learned, wanted)] if room and stop == "context" else []
            if not as_json:
                say("".join(pieces) if margins else "")
            for note in notes:
                warn(note)
            if not as_json:
                return "".join(pieces)
            result = {
                "prompt_tokens": tokens.tolist(),
                "tokens": [choice.token for choice in choices],
                "text": "".join(pieces) if words else None,
                "stop": stop,
                "context": context,
                "bos": bos,
                **vars(sampler.rule),
                "seed": seed,
                "normalised": normalised,
            }
            if margins:
                result["margins"] = [choice.margin for choice in choices]
                result["runners_up"] = [choice.runner_up for choice in choices]
            described = describe(executor, arithmetic, run.dtype)
            print_json(result | described | {"notes": described["notes"] + notes})
            return "".join(pieces)

        if not chat:
            answer(encoder.sequence(document), encoder.bos_of(document))
            return
        if not isinstance(document.content, str):
            raise InputError("--chat takes text, not token ids")
        encoder.chat.template({})  # a model without one is refused before the first turn is typed
        ends |= {encoder.tokenizer.eos_token} if encoder.tokenizer.eos_token is not None else set()
        messages = [] if system is None else [{"role": "system", "content": system}]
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
