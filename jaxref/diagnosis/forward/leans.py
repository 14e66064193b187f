"""Looks for a lean in the stages that one run gives, and says in a report where it points."""

from collections.abc import Sequence
from dataclasses import replace

from jaxref.diagnosis.engine.faults import takes_a_factor
from jaxref.diagnosis.floors.judgement import Judgement, routes_of
from jaxref.diagnosis.leaning.errors import Batch, EvenErrors, View
from jaxref.diagnosis.leaning.search import Leaning, leaning_of
from jaxref.hooks.sites import Holds


def leaning_in(judgements: Sequence[Judgement], *, faulty: bool) -> Leaning | None:
    """The last of the `judgements` passes through the others. None if no knob could show in them."""
    last = judgements[-1]
    shown = [each for each in judgements if _shows_knobs(each, len(last.stage.tokens))]
    if not shown or not last.stage.places:
        return None
    views = [View(each.stage, each.error(each.exact), each.floor) for each in shown]
    batch = Batch(last.stage, replace(last.standard.trial, routes=routes_of(last.exact.routings)), views, last.flows)
    over_floor = {each.stage.site: each.scores.median for each in shown}
    return leaning_of(EvenErrors(last.standard.simulator, [batch], over_floor), last.standard, faulty=faulty)


def _shows_knobs(judgement: Judgement, tokens: int) -> bool:
    """What the head reads and gives is left to the tests of size, which are as fine at a single site."""
    stage = judgement.stage
    if not judgement.scores.median or len(stage.tokens) > tokens:
        return False
    if stage.end != "site":
        return True
    place, site = judgement.standard.simulator.sites[stage.site or ""]
    return takes_a_factor(site) and not (place is None and site.holds in (Holds.OPERAND, Holds.PRODUCT))
