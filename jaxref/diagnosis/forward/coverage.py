"""Whether enough of what was asked for could be judged, for a pass to mean something."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxref.diagnosis.dumps.dump import Dump
from jaxref.diagnosis.floors.judgement import Judgement
from jaxref.diagnosis.forward.omissions import Omissions
from jaxref.diagnosis.reports.forward import Report
from jaxref.hooks.sites import Holds
from jaxref.running.watching import named_sites
from jaxref.spec import Spec

MOST_UNJUDGED = 0.25  # as a share
LONGEST_GAP = 3  # llama-server reports on only the last of a character's tokens, and there can be four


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


def _spread(judgement: Judgement) -> float:
    """Of the engine's values in a typical row. Where only the likeliest are known, theirs says nothing."""
    output = judgement.stage.output
    return float(np.median(output.array.std(axis=1))) if output.known is None or output.known.all() else np.inf
