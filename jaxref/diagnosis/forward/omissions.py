"""Looks for likely tokens that an engine's rows of logits leave out. Every entry that is there may still be right."""

from dataclasses import dataclass, replace

import numpy as np

from jaxref.diagnosis.dumps.dump import Dump
from jaxref.diagnosis.dumps.values import Values, row_tiles
from jaxref.diagnosis.engine.simulator import Simulator
from jaxref.diagnosis.floors.judgement import Judgement

MOST_LEFT_OUT = 0.25  # likelier tokens that a row may lack, for each that it has


@dataclass(frozen=True)
class Omissions:
    """For each row of logits. A token is *left out* if it beats a listed one by more than rounding could undo."""

    token: np.ndarray  # the likeliest that is not listed
    lead: np.ndarray  # of its logit, over that of the last one that the row claims to rank
    left_out: np.ndarray  # how many tokens are
    hollow: np.ndarray  # whether those are many, or hold the likeliest of all

    def sentence(self, row: int, position: int) -> str:
        lead = self.lead[row]
        reason = f"whose logit is {lead:.2g} above a listed one's" if lead < np.inf else "and repeats others"
        return (
            f"The likeliest tokens are not all listed at {np.count_nonzero(self.left_out)} of the positions. Position "
            f"{position} lacks token {self.token[row]}, {reason}. Look at how the top k is chosen, as over the shards "
            "of the vocabulary."
        )


def omissions_of(simulator: Simulator, dump: Dump, judgement: Judgement) -> Omissions | None:
    """`judgement` is of the logits, which passed. None if they are of the whole vocabulary."""
    given, vocab, stage = dump.logits, simulator.spec.vocab, judgement.stage
    if given is None or (given.columns is None and given.counts().min() == vocab):
        return None
    rows, scores = len(stage.output.array), judgement.scores
    whole = replace(stage, output=Values(np.broadcast_to(np.float32(0), (rows, vocab))))
    run = simulator.start(whole, judgement.trial)
    # Two tokens swap places if their errors point apart. One row's few entries can understate its floor.
    floors = np.maximum(judgement.floor_sizes, np.median(judgement.floor_sizes[scores.judged]))
    allowed, found = 2 * scores.position_limits * floors, []
    excused = np.array([token for token in dump.excused if token < vocab], int)
    for start, stop in row_tiles(rows, vocab):
        for row, exact in enumerate(np.asarray(simulator.read(run, whole, start, stop)), start):
            position = stage.first_position + row
            found.append(_in_row(dump, excused, given.rows(row, row + 1), exact, position, allowed[row]))
    return Omissions(*map(np.array, zip(*found, strict=True)))


def _in_row(
    dump: Dump, excused: np.ndarray, row: Values, exact: np.ndarray, position: int, allowed: float
) -> tuple[int, float, int, bool]:
    listed = np.arange(row.array.shape[1]) if row.columns is None else row.columns[0]
    listed = listed if row.known is None else listed[row.known[0]]
    # Beside the top k, engines list the token that was sampled, however unlikely. Alone, that is the next token.
    ranked = len(listed) - (len(listed) > 1 or position + 1 == len(dump.tokens) or dump.tokens[position + 1] in listed)
    if ranked < 1:
        return 0, 0.0, 0, False
    own, others = np.sort(exact[np.unique(listed)])[::-1], exact.copy()
    others[listed] = others[excused] = -np.inf
    last = own[ranked - 1] if ranked <= len(own) else -np.inf
    left_out = max(int(np.count_nonzero(others > last + allowed)) - dump.untold.get(position, 0), 0)
    hollow = left_out > MOST_LEFT_OUT * len(own) or others.max() > own[0] + allowed
    return int(others.argmax()), float(others.max()) - float(last), left_out, bool(hollow)
