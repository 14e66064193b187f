"""Measures sequences of which only the chosen tokens are known, with or without their log-probabilities."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jaxref.diagnosis.dumps.dump import Dump
from jaxref.diagnosis.dumps.sampling_rule import Rule
from jaxref.diagnosis.dumps.values import Values
from jaxref.diagnosis.features import Seen, not_exercised
from jaxref.diagnosis.floors.judgement import Standard
from jaxref.diagnosis.floors.scores import LARGEST, TINY, Scores
from jaxref.diagnosis.pooling.evidence import Choices, Errors
from jaxref.diagnosis.pooling.readings import Chances, Leaders, chances, leaders
from jaxref.diagnosis.pooling.side_by_side import Rows, rows_of
from jaxref.diagnosis.precisions import BF16_UNIT, F16_UNIT, F32_UNIT
from jaxref.spec import Spec

PLAIN = Rule(1.0, None, 1.0)
LEAST_WORTH = 0.1  # of a position whose floor is mostly that of how its log-probability was summed and stored
NARROW = {BF16_UNIT: ml_dtypes.bfloat16, F16_UNIT: np.float16}

Idle = tuple[str, ...]  # the features that were not exercised


def is_rollout(dump: Dump) -> bool:
    """Whether all that the engine gave is a finite log-probability for each token that it chose."""
    logits = dump.logits
    if logits is None or logits.columns is None or logits.array.shape[1] > 1 or dump.layers or dump.sites:
        return False
    positions, chosen, given = _entries(dump)
    within = positions + 1 < len(dump.tokens)
    follows = (dump.tokens[positions[within] + 1] == chosen[within]).all()
    return bool(logits.normalised and follows and np.isfinite(given).all())


def _entries(dump: Dump) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    assert dump.logits and dump.logits.columns is not None
    logits, rows = dump.logits, np.flatnonzero(dump.logits.counts())
    positions = len(dump.tokens) - len(logits.array) + rows
    return positions, dump.logits.columns[rows, 0], logits.array[rows, 0].astype(np.float64)


@dataclass(frozen=True)
class Rollout:
    dump: Dump
    leaders: Leaders
    chances: Chances
    unit: float  # of the engine

    @property
    def logits(self) -> Values:
        assert self.dump.logits
        return self.dump.logits

    @property
    def given(self) -> np.ndarray:
        return _entries(self.dump)[2]

    @property
    def chosen(self) -> np.ndarray:
        return _entries(self.dump)[1]

    def departures(self, *, cut: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From float64's log-probabilities: the engine's, the noisy runs', and the floor."""
        own = self.chances
        exact, noise = (own.cut, own.cut_noise) if cut else (own.tempered, own.tempered_noise)
        return self.given - exact, noise, np.sqrt(np.square(noise).mean(axis=1) + self._lost_in_the_softmax() + TINY)

    def errors(self, *, cut: bool, exact: np.ndarray | None = None) -> Errors:
        """Against log-probabilities among the tokens that survive the `cut`, or among all."""
        error, noise, floor = self.departures(cut=cut)
        gaps = np.abs(error if exact is None else self.given - exact).clip(max=LARGEST)
        return Errors(
            tokens=self.dump.tokens,
            positions=_entries(self.dump)[0],
            floors=self.leaders.floors,
            spread=float(np.median(self.leaders.spreads)),
            gaps=gaps,
            expected=np.abs(noise).mean(axis=1),
            ratios=gaps / floor,
            runs=noise.shape[1],
            worth=np.maximum(np.square(noise).mean(axis=1) / floor**2, LEAST_WORTH) * noise.any(axis=1),
        )

    def _lost_in_the_softmax(self) -> np.ndarray:
        """A variance. Log-probabilities that have 16 bits may be differences from a total that had no more."""
        logits, given, narrow = self.logits, self.given, NARROW.get(self.unit)
        with np.errstate(over="ignore"):
            unit = self.unit if narrow and (given.astype(narrow) == given).all() else F32_UNIT
        return logits.drift**2 + ((max(unit, logits.unit) * given) ** 2 + (unit * self.chances.log_total) ** 2) / 5

    def scores(self, peers: int, *, cut: bool) -> Scores:
        """For the tests of one sequence. So few runs can understate a floor, so a typical one is added to each."""
        errors, (*_, floors) = self.errors(cut=cut), self.departures(cut=cut)
        ratios = errors.gaps / np.hypot(floors, np.median(floors))
        contexts, ones = np.unique(errors.contexts(), return_inverse=True)[1], np.ones(len(ratios), int)
        return Scores(ratios, np.zeros(1), ones[:1], peers, ones, contexts)

    def uncut(self) -> Dump:
        """As if the engine had kept every token, for a check of this sequence alone."""
        logits, array = self.logits, self.logits.array.copy()
        array[logits.counts() > 0, 0] += self.chances.tempered - self.chances.cut
        return replace(self.dump, logits=replace(logits, array=array))


def measure_rollouts(standard: Standard, dumps: Sequence[Dump]) -> tuple[list[Rollout], Idle]:
    """The dumps have one rule of sampling."""
    positions, chosen, given = zip(*map(_entries, dumps), strict=True)

    def read(rows: Rows, tokens: np.ndarray, values: np.ndarray) -> tuple[Leaders, Chances]:
        likeliest = leaders(rows, tokens, np.empty(0, int))
        floors = np.maximum(likeliest.floors, np.median(likeliest.floors))
        return likeliest, chances(rows, tokens, values, dumps[0].sampling or PLAIN, floors)

    found, idle = _by_sequence(standard, dumps, positions, read, chosen, given)
    unit = standard.profile.unit
    return [Rollout(dump, best, odds, unit) for dump, (best, odds) in zip(dumps, found, strict=True)], idle


def measure_choices(standard: Standard, dumps: Sequence[Dump]) -> tuple[list[Choices], Idle]:
    positions = [np.arange((dump.greedy_from or 1) - 1, len(dump.tokens) - 1) for dump in dumps]
    chosen = [dump.tokens[dump.greedy_from :] for dump in dumps]
    excused = np.array([token for token in dumps[0].excused if token < standard.simulator.spec.vocab], int)
    found, idle = _by_sequence(standard, dumps, positions, lambda rows, tokens: leaders(rows, tokens, excused), chosen)
    typical = max(np.median(np.concatenate([own.floors for own in found])), TINY)
    return [
        Choices(
            tokens=dump.tokens,
            positions=at,
            floors=np.maximum(own.floors, typical),
            spread=float(np.median(own.spreads)),
            gaps=own.behind[:, 0] > 0,
            expected=own.missed,
            behind=own.behind,
            may_reroute=own.may_reroute,
        )
        for dump, at, own in zip(dumps, positions, found, strict=True)
    ], idle


def _by_sequence(
    standard: Standard,
    dumps: Sequence[Dump],
    positions: Sequence[np.ndarray],
    read: Callable[..., Any],
    *known: Sequence[np.ndarray],
) -> tuple[list[Any], Idle]:
    """What `read` makes of some rows, and of what is `known` at them, joined for each sequence."""
    parts, seen, simulator = defaultdict[int, list[Any]](list), list[Seen](), standard.simulator
    for rows in rows_of(standard, [dump.tokens for dump in dumps], positions):
        seen += _seen_in(rows, simulator.spec)
        own = {number: rows.sequences == number for number in dict.fromkeys(rows.sequences.tolist())}
        at = {number: np.searchsorted(positions[number], rows.positions[where]) for number, where in own.items()}
        found = read(rows, *(np.concatenate([each[number][at[number]] for number in own]) for each in known))
        for number, where in own.items():
            parts[number].append(jax.tree.map(lambda array, where=where: array[where], found))
    joined = [jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts[number]) for number in range(len(dumps))]
    return joined, not_exercised(simulator.spec, seen, simulator.context, simulator.origin)


def _seen_in(rows: Rows, spec: Spec) -> Iterator[Seen]:
    """The furthest position stands for them all."""
    last = rows.positions.max(keepdims=True)
    for layer in range(spec.layers):
        experts = rows.experts.get(layer)
        routes = None if experts is None else np.broadcast_to(experts, (last[0] + 1, len(experts)))
        yield Seen(layer, spec.sites_of(layer).values(), last, routes)
