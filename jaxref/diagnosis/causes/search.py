"""Searches for the fault that reproduces a dump, and names none that does not."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jaxref.diagnosis.causes import casts, masks, overflow, ropes, scales, settings, stale_rows, swaps
from jaxref.diagnosis.causes.fitting import Attempt, Fitter
from jaxref.diagnosis.causes.hypotheses import FITTED, Cause, Hypothesis, Proposal, joined
from jaxref.diagnosis.causes.screen import Places, Screen, own_places
from jaxref.diagnosis.engine.simulator import Stage, Trial
from jaxref.diagnosis.floors.judgement import Judgement
from jaxref.diagnosis.floors.routes import judge
from jaxref.diagnosis.floors.scores import Scores
from jaxref.diagnosis.precisions import Precision
from jaxref.hooks.sites import Holds
from jaxref.spec import MainPlace

MOST_LAYERS_TRIED_ALONE = 12  # in a dump without layers, where each trial runs the whole model
MOST_SCREENS = 8  # of the faulty stages, for the causes that are fitted to more than the first
FINALISTS = 3
NOTHING_FITS = "None of the usual faults fits."
# All fitted.
HELPS = 0.95  # the share of the misfit that a finalist may leave
AT_FLOOR = 0.85  # of the limits: a hypothesis that only just passes has not explained the fault
NEARLY = 0.9  # of the best promise
REMAINING = 0.7  # the share of the mean square error that it may leave
NEAR_FLOOR, MOSTLY_GONE = 2.5, 0.2  # what is left must be under the one score, or the other share of the fault
# Times the limits. No second hypothesis fits so large a fault by chance, though one with a free number comes nearer.
UNMISTAKABLE, UNMISTAKABLE_IF_FITTED = 3.0, 10.0


def find_cause(faulty: Sequence[Judgement]) -> Cause:
    """Hypotheses are fitted to the start of the first faulty stage, and must then explain all of every one."""
    return next(filter(None, _Search(faulty).steps()))


class _Search:
    def __init__(self, faulty: Sequence[Judgement]) -> None:
        # The first may be only a suspect, which is too weak to fit to, and may be sound.
        self._suspects = [each for each in faulty if not each.faulty]
        self._faulty = [each for each in faulty if each.faulty]
        self._simulator, self._screen = faulty[0].standard.simulator, Screen(self._faulty[0])
        self._fitter, self._located = Fitter(self._screen), dict[Places, tuple[masks.CacheRows, float]]()
        self._attempts: list[Attempt] = []
        self._verdicts: dict[tuple[str, Places], list[MainPlace]] = {}

    @functools.cached_property
    def _scopes(self) -> list[Places]:
        """Where a fault may lie: everywhere in the stage, in the layers of one kind, or in one place."""
        places, parts = self._screen.scope, self._simulator.sound
        kinds = [[other for other in places if parts[other].part == parts[place].part] for place in places]
        if self._screen.dear:  # few faults tell the whole model from all of it but its head
            kinds = [kind for kind in kinds if len(kind) == 1 or [*kind, None] != list(places)]
        alone = [[place] for place in places] if len(places) <= MOST_LAYERS_TRIED_ALONE + 1 else []
        # With sites, the last operation is the likeliest, and the others may have no effect on the output.
        last = [places[-1:]] if self._screen.stage.substitutes else []
        return list(dict.fromkeys(map(tuple, [*last, places, *kinds, *alone])))

    @functools.cached_property
    def _later_screens(self) -> list[Screen]:
        later = self._faulty[1:]
        return list(map(Screen, later if len(later) < MOST_SCREENS else [*later[:2], later[-1]]))

    @functools.cached_property
    def _sizes(self) -> dict[Precision, float]:
        return casts.sizes_against_types(self._screen)

    def steps(self) -> Iterator[Cause | None]:
        """The cheaper and likelier come first, and a large fault ends at the first that explains it."""
        screen, widest, narrower = self._screen, self._scopes[:1], self._scopes[1:]
        if screen.late and (screen.sudden or screen.dear):
            # Most faults would have shown from the start.
            first, then = [self._positions, self._keys], [self._frequencies, self._experts, self._narrow_types]
        else:
            first = [self._frequencies, self._numbers, self._positions][:: -1 if screen.late else 1]
            then = [self._experts, self._conventions, self._narrow_types, self._keys]
        yield from (self._unmistakable(search, widest) for search in first)
        if is_large := screen.faulty.scores.excess > UNMISTAKABLE:
            yield self._cast()
        yield from (self._unmistakable(search, widest) for search in then)
        yield self._reproduced() if is_large else None
        yield from (self._unmistakable(search, narrower) for search in (*first, *then))
        yield self._reproduced()
        yield self._stale_rows()
        yield None if is_large else self._cast()
        yield self._rounded(casts.by_modes(screen))
        if name := casts.as_large_as(self._sizes):
            words = f"The error is about as large as computing in {name} would make it, but size alone is no evidence."
            yield Cause(None, f"{NOTHING_FITS} {words}")
        yield Cause(None, NOTHING_FITS)

    def _unmistakable(self, search: Callable[[Places], Iterable[Attempt]], scopes: Sequence[Places]) -> Cause | None:
        self._attempts += [attempt for scope in scopes for attempt in search(scope)]
        excess = self._screen.faulty.scores.excess
        if excess < UNMISTAKABLE or not (found := self._best()):
            return None
        return self._cause(*found) if excess > UNMISTAKABLE_IF_FITTED or found[0].hypothesis.handicap < FITTED else None

    def _reproduced(self) -> Cause | None:
        return (found := self._best()) and self._cause(*found)

    def _tried(self, scope: Places, *proposals: Iterable[Proposal]) -> Iterator[Attempt]:
        return self._fitter.attempts(itertools.chain(*proposals), scope)

    def _frequencies(self, scope: Places) -> Iterator[Attempt]:
        return self._tried(scope, ropes.frequencies(self._screen.parts(scope)))

    def _numbers(self, scope: Places) -> Iterator[Attempt]:
        screen, parts = self._screen, self._screen.parts(scope)
        if screen.stage.input is None and scope == self._scopes[0]:
            (ends,) = screen.parts([None])
            yield from self._tried((None,), scales.of_embedding(self._simulator.spec, ends, None in scope))
        particular = settings.numbers(parts), [scales.of_attention()], scales.of_vectors(parts)
        yield from self._tried(scope, *particular, scales.of_values(parts))

    def _positions(self, scope: Places) -> Iterator[Attempt]:
        starts, parts = self._screen.starts, self._screen.parts(scope)
        far = (self._screen.late or self._screen.sudden) and self._screen.onset > 1 and not self._screen.dear
        return self._tried(
            scope,
            settings.windows(parts, starts),
            ropes.from_a_position(starts, far, self._simulator.origin),
            settings.lost_states(starts),
        )

    def _experts(self, scope: Places) -> Iterator[Attempt]:
        if ranked := swaps.suspects(self._screen, scope):
            parts = self._screen.parts(scope)
            yield from self._tried(scope, *(scales.of_expert(parts, expert) for expert in ranked[:2]))
            yield from self._tried(scope, swaps.experts(parts, ranked, self._screen.dear))

    def _conventions(self, scope: Places) -> Iterator[Attempt]:
        return self._tried(
            scope, settings.conventions(self._simulator.spec.width), swaps.gates_and_ups(self._screen.parts(scope))
        )

    def _narrow_types(self, scope: Places) -> Iterator[Attempt]:
        yield from self._tried(scope, ropes.narrow_angles())
        if overflow.could_be(self._screen):
            fitted = list(overflow.fitted([self._screen, *self._later_screens], scope))
            # With many norms the misfit has false minima, so a threshold that fits a few is tried on all.
            for each in (scope, self._scopes[0]):
                yield from self._tried(each, fitted)
        if any(size < casts.AS_LARGE[1] for size in self._sizes.values()) or not self._screen.dear:
            yield from self._tried(scope, scales.narrow_gains(self._screen.parts(scope)))

    def _keys(self, scope: Places) -> Iterator[Attempt]:
        scope = tuple(place for place in scope if self._screen.sites([place], Holds.SCORES))
        if scope not in self._located and masks.can_be_tried(self._screen, scope):
            yield from self._tried(scope, masks.shapes(self._screen, scope))
            self._located[scope] = rows, promise = masks.locate(self._screen, scope)
            if promise:
                yield from self._tried(scope, [rows.missed(), rows.zeroed()])

    def _best(self) -> tuple[Attempt, list[MainPlace]] | None:
        for attempt in sorted(self._attempts, key=lambda attempt: attempt.rank)[:FINALISTS]:
            if places := self._places_explained(attempt):
                return attempt, places
        return None

    def _places_explained(self, attempt: Attempt) -> list[MainPlace]:
        if (key := (attempt.hypothesis.words, attempt.scope)) not in self._verdicts:
            self._verdicts[key] = self._explained(attempt) if self._is_close(attempt) else []
        return self._verdicts[key]

    def _is_close(self, attempt: Attempt) -> bool:
        screen = self._screen
        near = attempt.median < max(NEAR_FLOOR, MOSTLY_GONE * screen.median(screen.error))
        return near and attempt.misfit < HELPS * screen.unexplained

    def _explained(self, attempt: Attempt) -> list[MainPlace]:
        """The places that the hypothesis changes, if that brings every faulty stage to its floor."""
        places: list[MainPlace] = []
        for before in (*self._faulty, *self._suspects):
            scopes = _ways_into(before.stage) if places else [attempt.scope]
            tries = (self._brought_to_floor(before, attempt.hypothesis, each) for each in dict.fromkeys(scopes))
            if not (changed := next(filter(None, tries), [])) and before.faulty:
                return []
            places += changed
        return places

    def _brought_to_floor(
        self, before: Judgement, hypothesis: Hypothesis, scope: Sequence[MainPlace]
    ) -> list[MainPlace]:
        if not (faults := self._screen.faults(hypothesis, scope)):
            return []
        after = before.scores_of(self._simulator.run(before.stage, Trial(faults)))
        # A large fault changes the floor too, and any fault the near calls.
        doubtful = before.merit_floors or after.excess < max(1, MOSTLY_GONE * before.scores.excess)
        if doubtful and not _at_floor(after, before.scores):
            after = judge(before.standard.afresh(trial=Trial(faults)), before.stage).scores
        return list(faults) * _at_floor(after, before.scores)

    def _cause(self, attempt: Attempt, places: list[MainPlace]) -> Cause:
        hypothesis = attempt.hypothesis
        where = "" if hypothesis.in_embedding else f", in {_in_words(places, self._simulator.spec.layers)}"
        sentence = f"The dump fits if {hypothesis.words}{where}."
        if attempt.twins:
            sentence += f" That factor has the same effect on {joined(attempt.twins, 'or')}."
        if hypothesis.in_embedding:
            others = (each for each in self._attempts if not each.hypothesis.in_embedding)
            if (rival := min(others, key=lambda each: each.rank, default=None)) and self._places_explained(rival):
                sentence += f" It also fits if {rival.hypothesis.words}."
            return Cause(hypothesis.cause, sentence, "embedding")
        return Cause(hypothesis.cause, sentence, "head" if set(places) == {None} else None)

    def _with_later_stages(self, scope: Places) -> list[MainPlace]:
        return [*scope, *(place for each in self._faulty[1:] for place in own_places(each.stage))]

    def _stale_rows(self) -> Cause | None:
        if not (best := max((promise for _, promise in self._located.values()), default=0)):
            return None
        # The widest scope comes first.
        scope, rows = next((scope, rows) for scope, (rows, promise) in self._located.items() if promise > NEARLY * best)
        if not (words := stale_rows.explain(self._screen, rows, scope, self._later_screens)):
            return None
        layers = [place for place in self._with_later_stages(scope) if self._screen.sites([place], Holds.SCORES)]
        opening = "The error has the size, the direction and the onset that it would have"
        where = _in_words(layers, self._simulator.spec.layers)
        return Cause("cache_rows", f"{opening} if {words}, in {where}. Which rows they are is an estimate.")

    def _cast(self) -> Cause | None:
        return self._rounded(casts.to_narrower_types(self._screen, self._scopes, self._sizes))

    def _rounded(self, roundings: Iterable[casts.UndeclaredRounding]) -> Cause | None:
        for rounding in itertools.islice(roundings, FINALISTS):
            if all(_covers(rounding, each) for each in (self._screen, *self._later_screens)):
                where = _in_words(self._with_later_stages(rounding.scope), self._simulator.spec.layers)
                return Cause("precision", f"The dump fits if {rounding.words}{f', in {where}' * bool(rounding.scope)}.")
        return None


def _ways_into(stage: Stage) -> list[Places]:
    """Where a fault of an earlier stage may lie in this one: in its last operation, everywhere, or in its blocks."""
    scope = own_places(stage)
    return [scope[-1:]] * bool(stage.substitutes) + [scope, tuple(place for place in scope if place is not None)]


def _covers(rounding: casts.UndeclaredRounding, screen: Screen) -> bool:
    return _at_floor(
        judge(screen.faulty.standard.afresh(profile=rounding.profile), screen.stage).scores, screen.faulty.scores
    )


def _at_floor(after: Scores, before: Scores) -> bool:
    return bool(after.excess < AT_FLOOR and np.mean(after.positions**2) < REMAINING * np.mean(before.positions**2))


def _in_words(places: Sequence[MainPlace], layers: int) -> str:
    numbers = sorted({place for place in places if place is not None})
    listed = f"layer{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
    blocks = ["every layer" if len(numbers) == layers else listed] if numbers else []
    return " and ".join(blocks + ["the head"] * (None in places))
