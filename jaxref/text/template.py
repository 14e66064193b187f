"""A chat template as transformers renders it, within limits of time, memory and length."""

import contextlib
import datetime
import json
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from jaxref.errors import InputError
from jaxref.text.contents import Message, text_of

SECONDS = 5  # of processor time, for one conversation
MEMORY = 1 << 30
ADDED_CHARACTERS = 1 << 18  # what a template may write beyond four times its input
LONGEST_INPUT = 1 << 22
# Templates read a turn's reasoning under either of the first two names.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
PROBE = "Probe0of0content"


class TemplateRefusal(InputError):
    """The template itself rejected the conversation."""


class Template:
    """`tokens` holds such variables as `bos_token`. `now` is the time that it is told; None is the clock's."""

    def __init__(self, source: str, tokens: Mapping[str, str], now: datetime.datetime | None = None) -> None:
        self.source, self._tokens, self._now = source, dict(tokens), now
        self._worker: subprocess.Popen[str] | None = None
        self._readable: dict[tuple[str, bool], bool] = {}

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], *, prompting: bool) -> str:
        """With `prompting`, the text ends in the opening of the assistant's next turn."""
        return self._written(list(map(self._in_its_form, messages)), variables, prompting)

    def _in_its_form(self, message: Message) -> Message:
        """Some templates read a content only as a text, and some only as a list of parts."""
        role, in_parts = message["role"], isinstance(message.get("content"), list)
        role = role if role in ("system", "assistant") else "user"
        if "content" not in message or self._reads(role, in_parts):
            return message
        if in_parts:
            return message | {"content": text_of(message)}
        return message | {"content": _parts(message["content"])} if self._reads(role, True) else message

    def _reads(self, role: str, in_parts: bool) -> bool:
        if (role, in_parts) not in self._readable:
            own = {"role": role, "content": _parts(PROBE) if in_parts else PROBE}
            user = [] if role == "user" else [self._in_its_form({"role": "user", "content": "a"})]
            try:
                text = self._written([own, *user] if role == "system" else [*user, own], {}, False)
            except InputError:
                text = ""
            self._readable[role, in_parts] = PROBE in text and f"{PROBE}'}}" not in text and f'{PROBE}"}}' not in text
        return self._readable[role, in_parts]

    def _written(self, messages: Sequence[Message], variables: Mapping[str, Any], prompting: bool) -> str:
        given = {"tools": None, "documents": None, **self._tokens, **variables}
        given |= {"messages": list(map(_with_reasoning, messages)), "add_generation_prompt": prompting}
        try:
            size = len(json.dumps(given, ensure_ascii=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"a conversation must be plain data, as JSON is: {error}") from None
        if size > LONGEST_INPUT:
            raise InputError(f"a conversation can have at most {LONGEST_INPUT} characters, and this one has {size}")
        now = (self._now or datetime.datetime.now()).isoformat()
        reply = self._ask({"variables": given, "now": now, "longest": 4 * size + ADDED_CHARACTERS})
        if "refusal" in reply:
            raise TemplateRefusal(f"the chat template refuses the conversation: {reply['refusal']}")
        if "error" in reply:
            raise InputError(f"the chat template failed: {reply['error']}")
        return reply["text"]

    def continued(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The text up to the end of the last message's content, for the model to go on from."""
        mark, last = "\ue000", messages[-1]
        # A space after the mark shows whether the template trims the content.
        marked = last | {"content": f"{last['content']}{mark} "}
        text = self.render([*messages[:-1], marked], variables, prompting=False)
        before, found, after = text.rpartition(mark)
        if not found:
            raise InputError("the chat template leaves out the last message, so it cannot be continued")
        return before if after.startswith(" ") else before.rstrip()

    def _ask(self, request: dict[str, Any]) -> dict[str, str]:
        lines = [request] if self._worker else [self.source, request]
        worker = self._worker or self._start()
        assert worker.stdin and worker.stdout
        self._worker = None  # one that is interrupted would answer the next request with this one's text
        with contextlib.suppress(BrokenPipeError):
            worker.stdin.writelines(json.dumps(line) + "\n" for line in lines)
            worker.stdin.flush()
        if not (reply := worker.stdout.readline()).endswith("\n"):
            slow = worker.wait() == -signal.SIGPROF
            reason = f"it ran for more than {SECONDS} seconds" if slow else f"it ended with status {worker.returncode}"
            return {"error": reason}
        self._worker = worker
        return json.loads(reply)

    def _start(self) -> "subprocess.Popen[str]":
        command = [sys.executable, "-P", str(Path(__file__).with_name("template_worker.py")), str(SECONDS), str(MEMORY)]
        worker = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True)
        weakref.finalize(self, _stop, worker)
        return worker


def _stop(worker: "subprocess.Popen[str]") -> None:
    worker.kill()
    with contextlib.suppress(OSError), worker:
        pass  # leaving it closes the pipes, and waits


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _with_reasoning(message: Message) -> Message:
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key) is not None), None)
    return message if reasoning is None else {"thinking": reasoning} | message | {"reasoning_content": reasoning}
