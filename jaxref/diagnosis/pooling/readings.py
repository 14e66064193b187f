"""What is kept of a row of logits: a few figures about the token that the engine chose there."""

from typing import NamedTuple

import numpy as np

from jaxref.diagnosis.dumps.sampling_rule import Rule
from jaxref.diagnosis.pooling.side_by_side import Rows

CANDIDATES = 8  # the likeliest tokens, among which rounding could choose
NEAR_THE_CUT = 8.0  # times a logit's floor


class Leaders(NamedTuple):
    floors: np.ndarray  # of a likely token's logit
    spreads: np.ndarray
    behind: np.ndarray  # the chosen token first, and then the likeliest others
    missed: np.ndarray  # the share of noisy runs that pass over the best
    may_reroute: np.ndarray


class Chances(NamedTuple):
    """Of the chosen token, as logarithms."""

    raw: np.ndarray
    tempered: np.ndarray
    tempered_noise: np.ndarray  # [rows, runs]
    cut: np.ndarray  # among the tokens that the engine seems to have kept
    cut_noise: np.ndarray
    outside: np.ndarray  # whether no sound engine would have kept it
    log_total: np.ndarray


def leaders(rows: Rows, chosen: np.ndarray, excused: np.ndarray) -> Leaders:
    """An engine may have been kept from choosing the `excused` tokens."""
    index, others = np.arange(len(chosen))[:, None], rows.exact.copy()
    others[index, chosen[:, None]] = others[:, excused] = -np.inf
    count = max(min(CANDIDATES, others.shape[1] - len(excused) - 1), 1)
    ids = np.column_stack([chosen, np.argpartition(others, -count, axis=1)[:, -count:]])
    exact, noisy = rows.exact[index, ids], np.stack([each[index, ids] for each in rows.noisy])
    floors = np.sqrt((noisy - exact).var(axis=-1, ddof=1).mean(axis=0))
    missed = (noisy.argmax(axis=-1) != exact.argmax(axis=-1)).mean(axis=0)
    return Leaders(floors, rows.exact.std(axis=1), exact.max(axis=1, keepdims=True) - exact, missed, rows.may_reroute)


def chances(rows: Rows, chosen: np.ndarray, given: np.ndarray, rule: Rule, floors: np.ndarray) -> Chances:
    index, exact = np.arange(len(chosen)), rows.exact / rule.temperature

    def of(logits: np.ndarray, kept: np.ndarray | bool = True) -> np.ndarray:
        peak = logits.max(axis=1, where=kept, initial=-np.inf)
        shifted = logits - peak[:, None]
        return logits[index, chosen] - peak - np.log(np.exp(shifted, out=shifted, where=kept).sum(axis=1, where=kept))

    def with_noise(kept: np.ndarray | bool) -> tuple[np.ndarray, np.ndarray]:
        own = of(exact, kept)
        return own, np.column_stack([of(each / rule.temperature, kept) - own for each in rows.noisy])

    whole = cut = with_noise(True)
    own, outside = exact[index, chosen], np.zeros(len(chosen), bool)
    if rule.top_k is not None or rule.top_p < 1:
        last, lowest = _cuts(exact, own - given, rule, NEAR_THE_CUT * floors / rule.temperature)
        kept, outside = exact >= last[:, None], own < lowest
        # A chosen token that fell just below the cut has changed places with the last one above it.
        swapped = (own < last) & ~outside
        kept[swapped] &= exact[swapped] > last[swapped, None]
        kept[swapped, chosen[swapped]] = True
        cut = with_noise(kept)
    return Chances(of(rows.exact), *whole, *cut, outside, own - whole[0])


def _cuts(logits: np.ndarray, log_total: np.ndarray, rule: Rule, slack: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The last logit that the engine seems to have kept, given its `log_total`, and the lowest that it could have.

    Rounding moves a token across the cut, and makes ties, of which some engines keep all.
    """
    ranked, index = -np.sort(-logits, axis=1), np.arange(len(logits))
    totals = np.exp(ranked - ranked[:, :1]).cumsum(axis=1)
    most = min(rule.top_k or ranked.shape[1], ranked.shape[1])
    first = last = np.full(len(logits), most - 1)
    if rule.top_p < 1:
        odds = np.exp(np.minimum(slack, 30) * [[-1], [1]]) * rule.top_p / (1 - rule.top_p)
        # top-p is a share of what top-k has left in most engines, and of the whole vocabulary in some.
        masses = odds / (1 + odds) * [totals[:, most - 1], totals[:, -1]]
        first, last = (np.minimum((totals < mass[:, None]).sum(axis=1), most - 1) for mass in masses)
    lowest, counts = ranked[index, last] - slack, np.arange(ranked.shape[1])
    plausible = (counts >= first[:, None]) & (ranked >= lowest[:, None])
    misfit = np.where(plausible, np.abs(np.log(totals) + ranked[:, :1] - log_total[:, None]), np.inf)
    return ranked[index, misfit.argmin(axis=1)], lowest
