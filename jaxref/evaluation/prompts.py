"""What a document asks a model to continue, and the answer that it expects, if it has one."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from jaxref.corpus.corpus import Document
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.files import Text
from jaxref.errors import InputError
from jaxref.evaluation.documents import chat_prompt, passage_of
from jaxref.text.contents import Answered, Content, Conversation, Instruction, Masked, Pair, Question

Other = TypeVar("Other")


@dataclass(frozen=True, eq=False)
class Expected:
    """A prompt and its answer, as tokens. `text` is the answer as it was written, where its tokens may hold more."""

    prompt: np.ndarray
    answer: np.ndarray
    text: str | None = None

    @classmethod
    def of_scored(cls, tokens: np.ndarray, scored: np.ndarray) -> "Expected | None":
        """The last run of scored tokens, after all that comes before it. None if either is missing."""
        places = np.flatnonzero(scored)
        start = places[np.flatnonzero(np.diff(places, prepend=-2) > 1)[-1]] if len(places) else 0
        return cls(tokens[:start], tokens[start : places[-1] + 1]) if start else None


def ends_of(encoder: Encoder) -> Collection[int]:
    """The model's end tokens, and its tokenizer's, with which chat templates and trainers end an answer."""
    tokenizer = encoder.optional_tokenizer
    return encoder.end_tokens | ({tokenizer.eos_token} if tokenizer and tokenizer.eos_token is not None else set())


def answered(content: Content | None) -> Answered | None:
    """The record with its answer. That of a question is its right choice."""
    if not isinstance(content, Question):
        return content
    if content.label is None:
        return None
    prompt, right = content.prompt, content.choices[content.label]
    return Pair(prompt, right) if isinstance(prompt, str) else prompt.answered(right)


def expected_of(content: Content | None, encoder: Encoder) -> Expected | None:
    """Of a conversation, the last turn that is scored."""
    if (content := answered(content)) is None:
        return None
    content = _in_the_models_form(content, encoder)
    if isinstance(content, Pair):
        # The prompt is tokenised alone, as it will be by whoever uses the model.
        if not content.answer or not (content.prompt or encoder.bos is not None):
            return None
        return Expected(
            encoder.sequence(Text("the prompt", content.prompt)), encoder.encode(content.answer), content.answer
        )
    passage = passage_of(content, encoder)
    opening = passage.opening
    return Expected.of_scored(np.append(opening, passage.tokens), np.append(opening < 0, passage.scored))


def prompt_of(document: Document, encoder: Encoder, chat: list[dict[str, str]] | None = None) -> np.ndarray:
    """Without any answer. With `chat`, which holds the messages that come first, plain text is a user's message."""
    with document.blamed():
        asked = _asked(document, encoder)
        if isinstance(asked, Conversation):
            if chat and asked.messages[0]["role"] == "system":
                raise InputError("it has a system message, and another was given for every prompt")
            return chat_prompt(replace(asked, messages=[*(chat or ()), *asked.messages]), encoder)
        if not len(asked):
            raise InputError("the prompt is empty")
        if chat is None:
            return encoder.sequence(Text("the prompt", asked))
        if not isinstance(asked, str):
            raise InputError("a chat takes text, not token ids")
        return chat_prompt(Conversation([*chat, {"role": "user", "content": asked}]), encoder)


def _asked(document: Document, encoder: Encoder) -> str | np.ndarray | Conversation:
    content = _in_the_models_form(document.content, encoder)
    if content is None:
        pieces = list(document.pieces)
        return np.concatenate(pieces) if pieces and isinstance(pieces[0], np.ndarray) else "".join(pieces)
    if isinstance(content, Masked):
        expected = Expected.of_scored(content.ids, content.scored)
        return expected.prompt if expected else content.ids
    if not isinstance(content, Conversation):
        return content.prompt
    # Where the record has a prompt and an answer, the answer may be several messages.
    end = content.first_scored or len(content.messages) - (content.messages[-1]["role"] == "assistant")
    return Conversation(content.messages[:end], content.variables) if end else ""


def _in_the_models_form(content: Instruction | Other, encoder: Encoder) -> Conversation | Pair | Other:
    if not isinstance(content, Instruction):
        return content
    return content.as_conversation() if encoder.optional_chat else content.as_pair()
