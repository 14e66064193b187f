"""From a prompt with its answer, or a conversation, to a model's tokens. Scoring and training share it."""

from dataclasses import replace

import numpy as np

from jaxref.boundary.tokens import as_sequence
from jaxref.errors import InputError
from jaxref.subject import LONGEST_SEQUENCE, Subject
from jaxref.text.contents import Answered, Conversation, Instruction, Masked, Pair, Question
from jaxref.text.protocols import Protocol
from jaxref.text.tokenising import tokenise
from jaxref.text.windows import Passage, Windowing


def context_of(*subjects: Subject) -> int:
    """The most tokens that each of the models is made to read at once."""
    return min(each.spec.learned_positions or each.spec.trained_context or LONGEST_SEQUENCE for each in subjects)


def with_whole_records(windowing: Windowing, *subjects: Subject) -> Windowing:
    """Where nobody chose the window, it does not part an answer from its prompt."""
    longer = (context := context_of(*subjects)) > windowing.window and windowing.protocol == Protocol.WINDOWS
    return replace(windowing, record_window=context) if longer else windowing


def passage_of(content: Answered, subject: Subject) -> Passage:
    if isinstance(content, Masked):
        ids = content.ids
        return _passage(ids, np.zeros_like(ids), content.scored, subject.bos, subject, keeps_own_bos=True)
    if isinstance(content, Instruction):
        content = content.as_conversation() if subject.optional_chat else content.as_pair()
    if isinstance(content, Pair):
        return _of_pair(content, subject)
    if not any(message["role"] == "assistant" for message in content.messages[max(content.first_scored, 1) :]):
        raise InputError("the conversation has no answer of the assistant")
    ids, sizes, scored = subject.chat.transcript(content)
    return _passage(ids, sizes, scored, _chat_bos(ids, subject), subject)


def choices_of(question: Question, subject: Subject) -> list[Passage]:
    prompt = question.prompt
    answers = [Pair(prompt, each) if isinstance(prompt, str) else prompt.answered(each) for each in question.choices]
    passages = [passage_of(answer, subject) for answer in answers]
    if not all(each.scored.any() for each in passages):
        raise InputError("one of its choices makes no token")
    if any(each.bos is None and each.scored[0] for each in passages):
        raise InputError("nothing precedes a choice, so its first token has no score: give a prompt, or --bos")
    return passages


def chat_prompt(conversation: Conversation, subject: Subject) -> np.ndarray:
    """The tokens that ask for the assistant's next turn."""
    ids = subject.chat.prompt(conversation)
    passage = _passage(ids, np.zeros_like(ids), np.zeros(len(ids), bool), _chat_bos(ids, subject), subject)
    return as_sequence(np.concatenate([passage.opening, passage.tokens]), subject.spec.vocab)


def _chat_bos(ids: np.ndarray, subject: Subject) -> int | None:
    """The template decides, unless the user did."""
    return subject.bos if subject.asked_bos or ids[:1].tolist() == [subject.bos] else None


def _of_pair(pair: Pair, subject: Subject) -> Passage:
    """Tokenised as one text, as a model will meet it. A token that spans the join counts as the answer's."""
    parts = tokenise([pair.prompt + pair.answer], subject.tokenizer)
    joined: np.ndarray = np.concatenate([np.zeros((2, 0), np.int32), *parts], axis=1, dtype=np.int32)
    ids, sizes = joined[0], joined[1]
    alone = subject.encode(pair.prompt)
    shared = min(len(alone), len(ids))
    start = np.append(alone[:shared] == ids[:shared], False).argmin()
    return _passage(ids, sizes, np.arange(len(ids)) >= start, subject.bos, subject, keeps_own_bos=True)


def _passage(
    ids: np.ndarray,
    sizes: np.ndarray,
    scored: np.ndarray,
    bos: int | None,
    subject: Subject,
    *,
    keeps_own_bos: bool = False,
) -> Passage:
    """A BOS that the tokens already have is not doubled, and --no-bos takes away a template's."""
    unwanted = subject.tokenizer.bos if subject.asked_bos is False and not keeps_own_bos else bos
    first = int(ids[:1].tolist() == [unwanted])
    tokens = as_sequence(ids, subject.spec.vocab) if len(ids) else ids
    return Passage(tokens[first:], sizes[first:], scored[first:], bos)
