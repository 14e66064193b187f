"""Lists every faulty site, each with one wrong value and any causes, and says what would narrow the first down."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxref.diagnosis.causes.hypotheses import Cause
from jaxref.diagnosis.causes.screen import own_places
from jaxref.diagnosis.floors.judgement import Judgement
from jaxref.diagnosis.reports.parts import FaultySite
from jaxref.hooks.sites import Holds

LANDMARKS = (Holds.NORMED, Holds.UPDATE)  # the sites that part a block's norms from its layers
NAMED = 4


def faulty_sites(faulty: Sequence[Judgement], causes: Sequence[tuple[Judgement, Cause]] = ()) -> Iterator[FaultySite]:
    """Each of the `causes` comes with the part of a stage that has it."""
    for whole in faulty:
        own = [(part, cause) for part, cause in causes if part.stage.site == whole.stage.site]
        for part, cause in own:
            yield replace(_at_row(whole, part.scores.onset), cause=cause.name, explanation=cause.sentence)
        if not own:
            yield _at_row(whole, whole.scores.onset)


def _at_row(faulty: Judgement, row: int) -> FaultySite:
    stage, output = faulty.stage, faulty.stage.output
    column = int(np.abs(faulty.error(faulty.exact)[row] / faulty.floor[row]).argmax())
    return FaultySite(
        site=stage.site or "logits",
        position=stage.first_position + row,
        channel=column if output.columns is None else int(output.columns[row, column]),
        expected=float(faulty.exact.values[row, column]),
        actual=float(output.array[row, column]),
    )


def what_to_dump(faulty: Judgement) -> str:
    """The values between the last one that was right and the first that is wrong."""
    stage, sites = faulty.stage, faulty.standard.simulator.sites
    places, names = own_places(stage), list(sites)
    if sum(place is not None for place in places) > 1:
        more = "all the logits, and " * (stage.output.columns is not None)
        return f"Next, dump {more}the stream after each layer, as `layers`."
    end = names.index(stage.site or "logits")
    start = max((at for at in map(names.index, stage.substitutes) if at < end), default=0)
    between = [name for name in names[start + 1 : end] if sites[name][0] in places]
    between = [name for name in between if sites[name][1].key_axis is None and sites[name][1].holds is not Holds.WINDOW]
    chosen = [name for name in between if sites[name][1].holds in LANDMARKS] or between
    if not chosen:
        return f"Next, give the operation that makes {names[end]} to `check_function`, with its operands."
    spread = [chosen[at] for at in np.unique(np.linspace(0, len(chosen) - 1, NAMED).round().astype(int))]
    return f"Next, dump {', '.join(spread)} as `sites`."
