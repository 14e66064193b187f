"""How large an error a 16-bit engine makes at each site, in units of its type. The figures are fitted to engines."""

from jaxref.hooks.sites import Holds, Site

ONE_ROUNDING = 0.74
# Most stand for several roundings: a rope rounds its table, two products and their sum.
USUAL = {
    Holds.OPERAND: 1.1,
    Holds.PRODUCT: 0.9,
    Holds.ANGLE: 0.0,
    Holds.QUERY: 1.3,
    Holds.CACHED: 1.3,
    Holds.SCORES: 1.0,
    Holds.ATTENDED: 0.6,
    Holds.INDEX_SCORES: 20.0,  # far more than rounding, so that a floor holds each near choice of keys taken both ways
    Holds.CONVOLVED: 1.5,
    Holds.LOG_DECAY: 0.0,
    Holds.RECALLED: 1.3,
    Holds.ACTIVATED: 0.5,
    Holds.MERIT: 0.8,
    Holds.UPDATE: 0.7,
    Holds.STREAM: 0.85,
}


def error_at(site: Site) -> float | None:
    """None where an engine never holds the value in its own type."""
    return USUAL.get(site.holds) if site.steps is None else ONE_ROUNDING * site.steps**0.5
