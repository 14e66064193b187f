"""From a prompt with its answer, or a conversation, to a model's tokens. Scoring and training share it."""

from dataclasses import replace

import numpy as np

from jaxref.boundary.tokens import as_sequence
from jaxref.corpus.encoder import LONGEST_SEQUENCE, Encoder
from jaxref.corpus.protocols import Protocol
from jaxref.corpus.windows import Passage, Windowing
from jaxref.errors import InputError
from jaxref.text.contents import Answered, Conversation, Instruction, Masked, Pair, Question
from jaxref.text.tokenising import tokenise


def context_of(*encoders: Encoder) -> int:
    """The most tokens that each of the models is made to read at once."""
    return min(each.spec.learned_positions or each.spec.trained_context or LONGEST_SEQUENCE for each in encoders)


def with_whole_records(windowing: Windowing, *encoders: Encoder) -> Windowing:
    """Where nobody chose the window, it does not part an answer from its prompt."""
    longer = (context := context_of(*encoders)) > windowing.window and windowing.protocol == Protocol.WINDOWS
    return replace(windowing, record_window=context) if longer else windowing


def passage_of(content: Answered, encoder: Encoder) -> Passage:
    if isinstance(content, Masked):
        ids = content.ids
        return _passage(ids, np.zeros_like(ids), content.scored, encoder.bos, encoder, keeps_own_bos=True)
    if isinstance(content, Instruction):
        content = content.as_conversation() if encoder.optional_chat else content.as_pair()
    if isinstance(content, Pair):
        return _of_pair(content, encoder)
    if not any(message["role"] == "assistant" for message in content.messages[max(content.first_scored, 1) :]):
        raise InputError("the conversation has no answer of the assistant")
    ids, sizes, scored = encoder.chat.transcript(content)
    return _passage(ids, sizes, scored, _chat_bos(ids, encoder), encoder)


def choices_of(question: Question, encoder: Encoder) -> list[Passage]:
    prompt = question.prompt
    answers = [Pair(prompt, each) if isinstance(prompt, str) else prompt.answered(each) for each in question.choices]
    passages = [passage_of(answer, encoder) for answer in answers]
    if not all(each.scored.any() for each in passages):
        raise InputError("one of its choices makes no token")
    if any(each.bos is None and each.scored[0] for each in passages):
        raise InputError("nothing precedes a choice, so its first token has no score: give a prompt, or --bos")
    return passages


def chat_prompt(conversation: Conversation, encoder: Encoder) -> np.ndarray:
    """The tokens that ask for the assistant's next turn."""
    ids = encoder.chat.prompt(conversation)
    passage = _passage(ids, np.zeros_like(ids), np.zeros(len(ids), bool), _chat_bos(ids, encoder), encoder)
    return as_sequence(np.concatenate([passage.opening, passage.tokens]), encoder.spec.vocab)


def _chat_bos(ids: np.ndarray, encoder: Encoder) -> int | None:
    """The template decides, unless the user did."""
    return encoder.bos if encoder.asked_bos or ids[:1].tolist() == [encoder.bos] else None


def _of_pair(pair: Pair, encoder: Encoder) -> Passage:
    """Tokenised as one text, as a model will meet it. A token that spans the join counts as the answer's."""
    parts = tokenise([pair.prompt + pair.answer], encoder.tokenizer)
    joined: np.ndarray = np.concatenate([np.zeros((2, 0), np.int32), *parts], axis=1, dtype=np.int32)
    ids, sizes = joined[0], joined[1]
    alone = encoder.encode(pair.prompt)
    shared = min(len(alone), len(ids))
    start = np.append(alone[:shared] == ids[:shared], False).argmin()
    return _passage(ids, sizes, np.arange(len(ids)) >= start, encoder.bos, encoder, keeps_own_bos=True)


def _passage(
    ids: np.ndarray,
    sizes: np.ndarray,
    scored: np.ndarray,
    bos: int | None,
    encoder: Encoder,
    *,
    keeps_own_bos: bool = False,
) -> Passage:
    """A BOS that the tokens already have is not doubled, and --no-bos takes away a template's."""
    unwanted = encoder.tokenizer.bos if encoder.asked_bos is False and not keeps_own_bos else bos
    first = int(ids[:1].tolist() == [unwanted])
    tokens = as_sequence(ids, encoder.spec.vocab) if len(ids) else ids
    return Passage(tokens[first:], sizes[first:], scored[first:], bos)
