"""Whether a pass is earned: that enough could be judged, and that the logits leave out no likely token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxref.diagnosis.dumps.dump import Dump
from jaxref.diagnosis.dumps.values import Values, row_tiles
from jaxref.diagnosis.features import Seen
from jaxref.diagnosis.floors.judgement import Judgement
from jaxref.diagnosis.reports.forward import Report
from jaxref.hooks.sites import Holds
from jaxref.running.watching import named_sites
from jaxref.spec import Spec

MOST_UNJUDGED = 0.25  # as a share
LONGEST_GAP = 3  # llama-server reports on only the last of a character's tokens, and there can be four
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


def shortfall(positions: Sequence[int] | np.ndarray, judged: np.ndarray, share: float = MOST_UNJUDGED) -> str | None:
    """A clause, if more than a `share` of the `positions` that were asked for are not `judged`, or many in a row."""
    longest_gap = np.diff(np.flatnonzero([True, *judged, True])).max() - 1
    if longest_gap <= LONGEST_GAP and np.count_nonzero(~judged) <= share * len(judged):
        return None
    first = positions[int(judged.argmin())]
    return f"{judged.sum()} of {len(judged)} positions could be judged, and the first that could not is {first}"


def unjudged_in(
    spec: Spec, dump: Dump, judgements: Sequence[Judgement], omissions: Omissions | None, report: Report
) -> Iterator[str]:
    """For each part of a dump that went largely unexamined, what to send instead."""
    time = len(dump.tokens)
    for name, values in dump.sites.items():
        # Every query sees a key, so no row of a sound engine's scores is masked throughout.
        if named_sites(spec)[name][1].holds is Holds.SCORES and (
            lack := shortfall(range(time - len(values.array), time), values.counts() > 0)
        ):
            yield f"In {name}, {lack}. Give scores that are not all masked."
    if dump.sites and not any(each.scores.terms.any() for each in judgements):
        yield "Every value of the sites is masked. Give more tokens, or the logits."
    if (logits := dump.logits) is None:
        return
    first = time - len(logits.array)
    asked = np.arange(first, time) if dump.positions is None else dump.positions
    # A row's only log-probability is lost with the constant that is taken from each row.
    judged = logits.counts() > (logits.gaps and logits.normalised and np.isinf(logits.drift))
    if lack := shortfall(asked, judged[asked - first]):
        advice = "Give finite logits there. To skip positions on purpose, leave their rows out and give `positions`"
        yield f"In the logits, {lack}. {advice}."
    elif omissions and logits.columns is None:
        judged[: len(omissions.hollow)] &= ~omissions.hollow
        if lack := shortfall(asked, judged[asked - first]):
            yield f"The logits leave out likely tokens, so {lack}. Give the whole vocabulary's, before any mask."
    if len(judgements) == 1 and logits.columns is None and _spread(judgements[0]) < (report.smallest_fault or 0):
        yield "Rounding could move these logits by more than they vary. Give layers too, or run with finer roundings."


def seen_in(judgements: Sequence[Judgement]) -> Iterator[Seen]:
    """The sites that lead to each array that was judged."""
    for judgement in judgements:
        stage, simulator = judgement.stage, judgement.standard.simulator
        rows = stage.first_position + np.flatnonzero(judgement.scores.terms)
        for layer in stage.layers:
            sites, routing = list(simulator.spec.sites_of(layer).values()), judgement.exact.routings.get(layer)
            if stage.site and layer == stage.layer:
                sites = sites[: sites.index(simulator.sites[stage.site][1]) + 1]
            yield Seen(layer, sites, rows, routing and routing.routes)


def _spread(judgement: Judgement) -> float:
    """Of the engine's values in a typical row. Where only the likeliest are known, theirs says nothing."""
    output = judgement.stage.output
    return float(np.median(output.array.std(axis=1))) if output.known is None or output.known.all() else np.inf


def omissions_of(dump: Dump, judgement: Judgement) -> Omissions | None:
    """`judgement` is of the logits, which passed. None if they are of the whole vocabulary."""
    simulator = judgement.standard.simulator
    given, vocab, stage = dump.logits, simulator.spec.vocab, judgement.stage
    if given is None or (given.columns is None and given.counts().min() == vocab):
        return None
    rows, scores = len(stage.output.array), judgement.scores
    whole = replace(stage, output=Values(np.broadcast_to(np.float32(0), (rows, vocab)), temperature=given.temperature))
    run = simulator.start(whole, judgement.standard.trial)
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
