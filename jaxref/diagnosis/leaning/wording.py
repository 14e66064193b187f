"""What a report says of a lean."""

from collections.abc import Sequence
from dataclasses import replace

from jaxref.diagnosis.engine.nudges import Direction
from jaxref.diagnosis.leaning.search import Leaning
from jaxref.diagnosis.reports.forward import Report
from jaxref.spec import Spec

LISTED_TWINS = 3


def with_leaning(report: Report, leanings: Sequence[Leaning], spec: Spec) -> Report:
    leaning = max(leanings, key=lambda each: (bool(each.lean), each.smallest), default=None)
    report = replace(report, smallest_lean=leaning.smallest if leaning and leaning.smallest < 1 else None)
    if not (leaning and (lean := leaning.lean)):
        return report
    best, *twins = lean.twins
    digits = max(2 - int(f"{lean.error:e}".partition("e")[2]) - 1, 0)
    sentence = (
        f"The error follows the one that {_subject(best, spec)} would make if it were {lean.factor:.{digits}f} ± "
        f"{lean.error:.{digits}f} times the model's."
    )
    if lean.rival:
        return replace(report, likely_fault=f"{sentence} But {_subject(lean.rival, spec)} fits nearly as well.")
    if others := [name for name in dict.fromkeys(map(_name, twins)) if name != _name(best)]:
        sentence += f" A factor at {' or '.join(others[:LISTED_TWINS])} has the same effect."
    return replace(
        report,
        likely_site=_name(best),
        likely_factor=lean.factor,
        likely_factor_error=lean.error,
        likely_fault=sentence,
    )


def _name(direction: Direction) -> str:
    (place, *others), name = direction.places, direction.knob.name
    return name if place is None else f"{'*' if others else place}.{name}"


def _subject(direction: Direction, spec: Spec) -> str:
    name, (_, knob, member) = _name(direction), direction
    if knob.setting == "weight":
        return f"the weight {name}"
    if knob.setting != "scale":
        return f"{'' if ' ' in knob.setting else 'the '}{knob.setting} at {name}"
    if member is None:
        return f"the value at {name}"
    return f"{'expert' if spec.sites_of(direction.places[0])[knob.name].by_route else 'head'} {member} of {name}"
