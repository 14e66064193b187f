"""Which tokens a server made of a prompt, beside those of the model's own tokenizer and chat template."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tokenizers

from jaxref.corpus.encoder import Encoder
from jaxref.corpus.files import Text
from jaxref.corpus.records import Record
from jaxref.diagnosis.forward.mismatches import with_tokens_compared
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.reports.parts import TokenMismatch
from jaxref.diagnosis.servers.replies import Reply
from jaxref.errors import InputError
from jaxref.text.contents import Conversation

# A request's fields that go to the template, and those that change the rendering in ways of the server's own.
RENDERED = ("messages", "tools", "documents", "chat_template_kwargs")
NOT_RENDERED = {"add_generation_prompt": True, "continue_final_message": False, "chat_template": None}
REBUILT = (
    "transformers may rebuild a tokenizer with GPT-2's rule for splitting words, in place of tokenizer.json's own, "
    "such as its rule for digits. That gives these ids"
)
SAME_LENGTH = (
    "transformers may rebuild this tokenizer, and cut the text into as many other tokens. The server gave only their "
    "count, so try a text with no digits."
)


@dataclass(frozen=True)
class Prompt:
    ran: list[int]  # as far as can be told
    expected: list[int]
    length: int  # by the server's count
    stated: bool = False  # whether the server gave more than that count, and what it gave has that count

    @property
    def differs(self) -> bool:
        return self.ran != self.expected or self.length != len(self.expected)

    @property
    def guessed(self) -> bool:
        """Whether the server ran other tokens than the model would, and did not say which."""
        return self.differs and not self.stated


def ids_of_text(encoder: Encoder, text: str) -> list[int]:
    ids: list[int] = encoder.sequence(Text("the prompt", text)).tolist()
    return ids


def ids_of_chat(encoder: Encoder, request: Mapping[str, Any]) -> list[int]:
    for key, usual in NOT_RENDERED.items():
        if request.get(key) not in (None, usual):
            raise InputError(f"the request sets {key}, so its prompt cannot be rendered: give the prompt with --text")
    given = Record(request, {key: key for key in RENDERED if key in request}).content("messages")
    assert isinstance(given, Conversation)
    thinking = {"reasoning_effort": request.get("reasoning_effort"), "enable_thinking": request.get("think")}
    variables = {name: value for name, value in thinking.items() if value is not None} | given.variables
    ids: list[int] = encoder.chat.prompt(Conversation(given.messages, variables)).tolist()
    return ids


def prompt_of(reply: Reply, expected: list[int], encoder: Encoder) -> Prompt:
    """From the reply's ids of its prompt, or else its text, or else its length alone."""
    if reply.prompt_ids:
        return Prompt(reply.prompt_ids, expected, len(reply.prompt_ids), stated=True)
    written = encoder.encode(reply.prompt_text).tolist() if reply.prompt_text else expected
    if (length := reply.prompt_length or len(written)) == len(written):
        return Prompt(written, expected, length, stated=bool(reply.prompt_text))
    ran = next((ids for ids, _ in _known_variants(written, encoder) if len(ids) == length), written)
    return Prompt(ran, expected, length)


def with_prompt_compared(report: Report, prompt: Prompt, encoder: Encoder, *, whole: bool = True) -> Report:
    """Names the first token that differs, and the reason if it is a known one."""
    ran, expected = prompt.ran, prompt.expected
    if not (prompt.stated or prompt.differs):
        rivals = _known_variants(expected, encoder) if report.verdict == "fault" else ()
        doubt = any(ids != expected and len(ids) == len(expected) for ids, _ in rivals)
        return replace(report, notes=(*report.notes, *[SAME_LENGTH] * doubt))
    counts = f"the server's prompt has {prompt.length} tokens, and the model's own {len(expected)}"
    if ran == expected and prompt.differs:
        mismatch = TokenMismatch(None, None, None, None, None, report.verdict, f"{counts}. It does not say which")
        return replace(report, verdict="fault", token_mismatch=mismatch)
    report = with_tokens_compared(
        report, ran, expected, lambda token: encoder.labels(np.array([token]))[0], whole=whole
    )
    if not report.token_mismatch:
        return report
    known = next((clause for ids, clause in _known_variants(expected, encoder) if ids == ran), None)
    known = known if prompt.stated else f"That is a guess, since {counts}" + f". {known}" * bool(known)
    return replace(report, token_mismatch=replace(report.token_mismatch, explanation=known))


def note_on_template(report: Report, prompt: Prompt, encoder: Encoder) -> str:
    """For a report on completions of text, which a template has no part in."""
    if mismatch := with_prompt_compared(report, prompt, encoder).token_mismatch:
        return (
            f"The server renders a chat otherwise than the model's template: {mismatch}. The verdict is on text alone."
        )
    return f"The server renders a chat {'as' if prompt.stated else 'in as many tokens as'} the model's template does."


def _known_variants(ids: list[int], encoder: Encoder) -> Iterator[tuple[list[int], str]]:
    """What other tokenizers are known to make of the same text, each with a sentence that says so."""
    if (tokenizer := encoder.optional_tokenizer) is None:
        return
    backend, bos = tokenizer.backend, tokenizer.bos_token
    if isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
        rebuilt = tokenizers.Tokenizer.from_str(backend.to_str())
        rebuilt.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        yield rebuilt.encode(tokenizer.decode(ids), add_special_tokens=False).ids, REBUILT
    if bos is not None:
        which = "a second BOS token, where there is one already" if ids[:1] == [bos] else "a BOS token"
        yield [bos, *ids], f"The server's tokenizer adds {which}"
    if ids[:1] == [bos] and ids[1:]:
        yield ids[1:], "The server's tokenizer leaves out the BOS token"
    if tokenizer.eos_token is not None:
        yield [*ids, tokenizer.eos_token], "The server's tokenizer ends the prompt with an EOS token"
