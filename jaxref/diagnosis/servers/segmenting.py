"""Cuts a reply's text into the tokens that were generated, where their names leave a doubt or are not given."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxref.boundary.tokens import as_sequence
from jaxref.diagnosis.dumps.values import Values
from jaxref.diagnosis.engine.simulator import Simulator, Stage, Trial
from jaxref.diagnosis.servers.spelling import LOST, Spelling
from jaxref.kernels.precision import in_x64
from jaxref.running.executor import Executor

# For some tokens and a count, the model's likeliest next token at each of so many last positions.
Likeliest = Callable[[list[int], int], list[int]]
# Where the text and the tokens part, so many before that place may have fitted by chance. A character has as many.
DOUBTFUL = 4
MOST_PLACES = 64  # in the text, at which one token may begin
MOST_RECUTS = 8


def settled(choices: Sequence[Sequence[int]], text: str | None, spelling: Spelling) -> list[int | None]:
    """One token of each position's `choices`, where there is only one, or where every way to spell the text has it."""
    found: list[int | None] = [each[0] if len(each) == 1 else None for each in choices]
    if None not in found or not text:
        return found
    whole, places = text.encode(errors="replace"), {0}
    moves = list[list[tuple[int, int, int]]]()  # for each position: from where, by which token, and to where
    for position, tokens in enumerate(choices):
        unwritten = spelling.special if len(tokens) == 1 or position == len(choices) - 1 else ()
        own = [
            (start, token, start + len(written))
            for token in tokens
            for start in places
            for written in _writings(spelling.bytes_of([token]), start == 0, token in unwritten)
            if whole.startswith(written, start)
        ]
        if not own or len(reached := {end for *_, end in own}) > MOST_PLACES:
            break
        moves.append(own)
        places = reached
    complete = len(moves) == len(choices) and len(whole) in places
    places = {len(whole)} if complete else places
    for position, own in reversed(list(enumerate(moves))):
        fitting, places = {token for _, token, end in own if end in places}, {at for at, _, end in own if end in places}
        if len(fitting) == 1 and (complete or position < len(moves) - DOUBTFUL):
            found[position] = fitting.pop()
    return found


def _writings(own: bytes, first: bool, unwritten: bool) -> set[bytes]:
    """Servers may drop the space that begins a text, and special tokens."""
    return {own, own.removeprefix(b" ") if first else own, b"" if unwritten else own}


def as_tokenised(text: bytes, spelling: Spelling) -> list[int] | None:
    """The tokenizer's own cut of a text that follows another, which is nearly always the one that was generated."""
    words, encode = text.decode(errors="replace"), spelling.tokenizer.encode
    # Some tokenizers put a space before a text.
    for before, rest in (("", words), ("", words[1:]), ("\n", words)):
        if spelling.bytes_of(tokens := encode(before + rest)[len(encode(before)) :].tolist()) == text:
            return list(tokens)
    return None


def from_lists(choices: Sequence[Sequence[int]], text: str, stopped: bool, spelling: Spelling) -> list[int | None]:
    """For tokens that are known only by the lists beside them, which hold them unless they were unlikely."""
    if None not in (found := settled(choices, text, spelling))[:-DOUBTFUL] and found[0] is not None:
        return found
    cuts = [as_tokenised(space + text.encode(errors="replace"), spelling) for space in (b"", b" ")]
    fitting = [cut for cut in cuts if cut and len(cut) + stopped == len(choices) and cut[0] in choices[0]]
    return [*fitting[0], None][: len(choices)] if len(fitting) == 1 else found


@in_x64
def likeliest_tokens(executor: Executor, context: int | None, tokens: list[int], count: int) -> list[int]:
    spec = executor.spec
    whole = Values(np.broadcast_to(np.float32(0), (count, spec.vocab)))
    stage = Stage(as_sequence(tokens, spec.vocab), range(spec.layers), "logits", whole)
    run = (simulator := Simulator(executor, context or len(tokens))).start(stage, Trial())
    return [int(each) for tile in whole.tiles() for each in simulator.read(run, stage, *tile).argmax(axis=1)]


def from_greedy_text(text: str, count: int, prompt: list[int], spelling: Spelling, likeliest: Likeliest) -> list[int]:
    """The `count` tokens of a text that was generated greedily, or none if they cannot be told.

    A model may write a word in other pieces than its tokenizer's. Its likeliest token then spells what comes next.
    """
    whole, kept = text.partition(LOST)[0].encode(errors="replace"), 0
    if spelling.drops_space and spelling.bytes_of(likeliest(prompt, 1)).startswith(b" "):
        whole = b" " + whole
    cuts = [tokens := as_tokenised(whole, spelling) or []]
    while tokens and len(cuts) <= MOST_RECUTS:
        best = likeliest(prompt + tokens[:-1], len(tokens))
        starts = np.cumsum([0, *(len(spelling.bytes_of([token])) for token in tokens)]).tolist()
        for at in range(kept, len(tokens)):
            spelt, kept = spelling.bytes_of([best[at]]), at + 1
            recut = best[at] != tokens[at] and whole.startswith(spelt, starts[at])
            if recut and (rest := as_tokenised(whole[starts[at] + len(spelt) :], spelling)) is not None:
                cuts.append(tokens := [*tokens[:at], best[at], *rest])
                break
        else:
            break
    # A text that ends in the middle of a character has up to three more.
    unwritten = range(1, DOUBTFUL) if text.endswith(LOST) else [0]
    return next((cut for cut in reversed(cuts) if count - len(cut) in unwritten), [])
