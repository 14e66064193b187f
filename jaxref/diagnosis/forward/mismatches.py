"""Notices logits that are not of this run at all, and ids that are not of the text."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jaxref.diagnosis.dumps.dump import Dump
from jaxref.diagnosis.engine.simulator import Simulator, Stage, Trial
from jaxref.diagnosis.floors.judgement import thinned
from jaxref.diagnosis.forward.stages import COMPARED_ROWS, relative_distances
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.reports.parts import TokenMismatch


def mismatch(simulator: Simulator, dump: Dump) -> tuple[str, str] | None:
    """A name and a sentence, if the logits belong to neighbouring positions, or to none of this model's."""
    if dump.logits is None:
        return None
    time, skipped = len(dump.tokens), int((dump.logits.counts() > 0).argmax())
    first, given = time - len(dump.logits.array) + skipped, dump.logits.rows(skipped, skipped + COMPARED_ROWS)
    stage = Stage(dump.tokens[: first + len(given.array)], range(simulator.spec.layers), "logits", given)
    given, run = thinned(stage).output, simulator.start(stage, Trial())

    def distances(shift: int) -> np.ndarray:
        start, stop = max(0, -first - shift), len(given.array) - max(shift, 0)
        if start >= stop:
            return np.empty(0)
        moved = replace(stage, tokens=dump.tokens[: first + stop + shift], output=given.rows(start, stop))
        return relative_distances(moved.output, np.asarray(simulator.read(run, moved)))

    if not len(aligned := distances(0)):
        return None
    for shift, side in ((1, "after"), (-1, "before")):
        if len(shifted := distances(shift)) and np.median(shifted) < 0.5 * min(np.median(aligned), 1):
            return "shifted", (
                f"The dump seems shifted by one position: each row is near the model's logits for the position {side} "
                "it. Row i must be the logits that follow token i; look for a BOS or a row that one side lacks."
            )
    # Top entries lie close together, so that a small fault can jumble them.
    if dump.logits.columns is None and not dump.logits.gaps and np.median(aligned) > 0.9 and aligned.min() > 0.6:
        return "another_model", (
            "The dump seems to be of another model, or of other tokens: its logits have little in common with these."
        )
    return None


def with_tokens_compared(
    report: Report, engine: Sequence[int], expected: Sequence[int], label: Callable[[int], str], *, whole: bool = False
) -> Report:
    """Unless the engine's ids are of the `whole` text and nothing else, they may stop early or go on after it."""
    common = min(len(engine), len(expected))
    position = next((at for at in range(common) if engine[at] != expected[at]), common)
    if position == common and not (whole and len(engine) != len(expected)):
        share = "all" if common == len(expected) else f"the first {common} of"
        note = f"The engine's ids are the tokenizer's for {share} the text's {len(expected)} tokens."
        return replace(report, notes=(*report.notes, note))
    found, wanted = (int(ids[position]) if position < len(ids) else None for ids in (engine, expected))
    found_text, wanted_text = (None if token is None else label(token) for token in (found, wanted))
    first = position if report.first_position is None else report.first_position
    mismatch = TokenMismatch(position, found, wanted, found_text, wanted_text, report.verdict)
    return replace(report, verdict="fault", first_position=first, token_mismatch=mismatch)
