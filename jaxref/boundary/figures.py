"""Prints a figure with no more digits than its error allows."""

import math


def to_within(value: float, error: float | None) -> str:
    """`value`, down to the place of its error's second digit. One that has no error gets six digits."""
    if not (error and math.isfinite(error) and math.isfinite(value)):
        return f"{value:.6g}"
    places = 1 - math.floor(math.log10(error))
    if -3 <= places <= 7 and abs(value) < 1e7:
        return f"{round(value, places) + 0.0:.{max(places, 0)}f}"
    return f"{value:.{min(max(places + math.floor(math.log10(abs(value) or error)), 0), 15)}e}"


def plus_or_minus(value: float, error: float | None) -> str:
    return to_within(value, error) + (f" +- {to_within(error, error)}" if error and not math.isnan(error) else "")
