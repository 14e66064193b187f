"""Searches for what explains the first faulty stage, and names nothing that does not."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from jaxref.diagnosis.causes import casts, masks, overflow, ropes, scales, settings, shards, stale_rows, swaps, unknowns
from jaxref.diagnosis.causes.fitting import Attempt, Fitter
from jaxref.diagnosis.causes.hypotheses import FITTED, Cause, Estimate, Hypothesis, Places, Proposal, joined
from jaxref.diagnosis.causes.screen import (
    Screen,
    at_floor,
    can_show_rounding,
    faults_of,
    own_places,
    scores_with,
    with_planted,
)
from jaxref.diagnosis.floors.judgement import Judgement
from jaxref.diagnosis.precisions import Precision
from jaxref.hooks.sites import Holds
from jaxref.spec import MainPlace

MOST_LAYERS_TRIED_ALONE = 12  # in a dump without layers, where each trial runs the whole model
FINALISTS = 3
NOTHING_FITS = "None of the usual faults fits."
# All fitted.
HELPS = 0.95  # the share of the misfit that a finalist may leave
TRUNCATION_LEAVES = 0.75  # and a truncation, whose direction is much like that of any loss
AS_WELL = 1.1  # times the best misfit
NEARLY = 0.9  # of the best promise
NEAR_FLOOR, MOSTLY_GONE = 2.5, 0.2  # what is left must be under the one score, or the other share of the fault
# Times the limits. No second hypothesis fits so large a fault by chance, though one with a free number comes nearer.
UNMISTAKABLE, UNMISTAKABLE_IF_FITTED = 3.0, 10.0

Family = Callable[[Places], Iterable[Attempt]]
Named = Hypothesis | Estimate


@dataclass(frozen=True)
class Explanation:
    cause: Cause
    stages: Sequence[Judgement]  # that it explains
    attempt: Attempt | None = None  # if it can be planted


class Search:
    """Hypotheses are fitted to the start of the first faulty stage. A weak fault must be explained in every stage."""

    def __init__(self, stages: Sequence[Judgement], extent: str = "") -> None:
        # The first may be only a suspect, which is too weak to fit to, and may be sound.
        self._stages, self._extent = sorted(stages, key=lambda each: not each.faulty), extent
        self.screen = screen = Screen(self._stages[0])
        self._simulator, self._fitter = screen.simulator, Fitter(screen)
        self.attempts, self._located = list[Attempt](), dict[Places, tuple[masks.CacheRows, float]]()
        self._verdicts: dict[tuple[str, Places, int], list[MainPlace]] = {}
        self._faulty, excess = sum(each.faulty for each in stages), screen.faulty.scores.excess
        self._is_large, self._is_huge = excess > UNMISTAKABLE, excess > UNMISTAKABLE_IF_FITTED

    @functools.cached_property
    def _scopes(self) -> list[Places]:
        """Where a fault may lie: everywhere in the stage, in the layers of one kind, or in one place."""
        places, parts = self.screen.scope, self._simulator.sound
        kinds = [[other for other in places if parts[other].part == parts[place].part] for place in places]
        if self.screen.dear:  # few faults tell the whole model from all of it but its head
            kinds = [kind for kind in kinds if len(kind) == 1 or [*kind, None] != list(places)]
        alone = [[place] for place in places] if len(places) <= MOST_LAYERS_TRIED_ALONE + 1 else []
        # With sites, the last operation is the likeliest, and the others may have no effect on the output.
        last = [places[-1:]] if self.screen.stage.substitutes else []
        return list(dict.fromkeys(map(tuple, [*last, places, *kinds, *alone])))

    @functools.cached_property
    def _sizes(self) -> dict[Precision, float]:
        return casts.sizes_against_types(self.screen)

    def again(self, known: Iterable[Attempt]) -> Explanation | None:
        """A fault that was found elsewhere, perhaps with another number."""
        for scope in _ways_into(self.screen.faulty):
            self.attempts += self._tried(scope, (each.dial or each.hypothesis for each in known))
        return self._reproduced(in_part=True)

    def afresh(self) -> Explanation | None:
        return next(filter(None, self._steps()), None)

    def failure(self) -> Cause:
        words = "The error is about as large as computing in {} would make it, but size alone is no evidence."
        return Cause(
            None, f"{NOTHING_FITS} {words.format(name)}" if (name := casts.as_large_as(self._sizes)) else NOTHING_FITS
        )

    def _steps(self) -> Iterator[Explanation | None]:
        """The cheaper and likelier come first, and a large fault ends at the first that explains it."""
        screen, widest, narrower = self.screen, self._scopes[:1], self._scopes[1:]
        if screen.late and (screen.sudden or screen.dear):
            # Most faults would have shown from the start.
            first, then = [self._positions, self._keys], [self._frequencies, self._experts, self._narrow_types]
        else:
            first = [self._frequencies, self._numbers, self._positions][:: -1 if screen.late else 1]
            then = [self._experts, self._conventions, self._narrow_types, self._keys]
        narrowings = functools.partial(casts.to_narrower_types, screen, self._scopes)
        yield from (self._unmistakable(search, widest) for search in first)
        yield self._estimated(narrowings(self._sizes)) if self._is_large else None
        yield from (self._unmistakable(search, widest) for search in (*then, self._arrangements))
        yield self._reproduced() if self._is_large else None
        yield from (self._unmistakable(search, narrower) for search in (*first, *then, self._arrangements))
        yield self._reproduced()
        yield self._estimated(unknowns.channels(screen))
        if best := max((promise for _, promise in self._located.values()), default=0):
            # The widest scope comes first.
            scope, rows = next((scope, rows) for scope, (rows, own) in self._located.items() if own > NEARLY * best)
            yield self._estimated(stale_rows.estimates(screen, rows, scope))
        yield None if self._is_large else self._estimated(narrowings(self._sizes))
        yield self._truncated()
        yield self._estimated(casts.by_modes(screen))
        yield self._estimated(unknowns.states(screen, self._scopes[0]))

    def _unmistakable(self, family: Family, scopes: Sequence[Places]) -> Explanation | None:
        self.attempts += [attempt for scope in scopes for attempt in family(scope)]
        return self._reproduced(early=not self._is_huge) if self._is_large else None

    def _tried(self, scope: Places, *proposals: Iterable[Proposal]) -> Iterator[Attempt]:
        return self._fitter.attempts(itertools.chain(*proposals), scope)

    def _frequencies(self, scope: Places) -> Iterator[Attempt]:
        axes = self._simulator.seeing.axis_of_pair if self._simulator.seeing else ()
        sections = ropes.sections(axes) if len(axes) > 1 else ()
        return self._tried(scope, [*sections, *ropes.frequencies(self.screen.parts(scope))])

    def _numbers(self, scope: Places) -> Iterator[Attempt]:
        screen, parts = self.screen, self.screen.parts(scope)
        if screen.stage.input is None and scope == self._scopes[0]:
            (ends,) = screen.parts([None])
            yield from self._tried((None,), scales.of_embedding(self._simulator.spec, ends, None in scope))
        particular = settings.numbers(parts), [scales.of_attention()], scales.of_vectors(parts)
        yield from self._tried(scope, *particular, scales.of_values(parts))

    def _positions(self, scope: Places) -> Iterator[Attempt]:
        starts, parts = self.screen.starts, self.screen.parts(scope)
        far = (self.screen.late or self.screen.sudden) and self.screen.onset > 1 and not self.screen.dear
        return self._tried(
            scope,
            settings.windows(parts, starts),
            ropes.from_a_position(starts, far, self._simulator.origin),
            settings.lost_states(starts),
        )

    def _experts(self, scope: Places) -> Iterator[Attempt]:
        if ranked := swaps.suspects(self.screen, scope):
            parts = self.screen.parts(scope)
            yield from self._tried(scope, *(scales.of_expert(parts, expert) for expert in ranked[:2]))
            yield from self._tried(scope, swaps.experts(parts, ranked, self.screen.dear))

    def _conventions(self, scope: Places) -> Iterator[Attempt]:
        return self._tried(scope, settings.conventions(self._simulator.spec.width))

    def _narrow_types(self, scope: Places) -> Iterator[Attempt]:
        yield from self._tried(scope, ropes.narrow_angles())
        if self.screen.gross:
            fitted = list(overflow.fitted(self.screen, scope))
            # With many norms the misfit has false minima, so a threshold that fits a few is tried on all.
            for each in (scope, self._scopes[0]):
                yield from self._tried(each, fitted)
        if any(size < casts.AS_LARGE[1] for size in self._sizes.values()) or not self.screen.dear:
            yield from self._tried(scope, scales.narrow_gains(self.screen.parts(scope)))

    def _keys(self, scope: Places) -> Iterator[Attempt]:
        scope = tuple(place for place in scope if self.screen.sites([place], Holds.SCORES))
        if scope not in self._located and masks.can_be_tried(self.screen, scope):
            yield from self._tried(scope, masks.shapes(self.screen, scope))
            self._located[scope] = rows, promise = masks.locate(self.screen, scope)
            if promise:
                yield from self._tried(scope, [rows.missed(), rows.zeroed()])

    def _arrangements(self, scope: Places) -> Iterator[Attempt]:
        screen, affordable = self.screen, scope == self._scopes[0] or not self.screen.dear
        layouts, scrambled = swaps.layouts(screen.parts(scope)), affordable and screen.gross and self._is_large
        yield from self._tried(scope, (each for each in layouts if scrambled or each.cause == "swap"))
        if affordable:
            merges = shards.of_softmax(screen) if masks.can_be_tried(screen, scope) else ()
            yield from self._tried(scope, shards.of_norms(screen, scope), merges)

    def _reproduced(self, *, early: bool = False, in_part: bool = False) -> Explanation | None:
        """A finalist that explains every stage is preferred. An `early` one must have no free number."""
        ranked = sorted((each for each in self.attempts if self._can_name(each.hypothesis)), key=lambda each: each.rank)
        finalists = [each for each in ranked[:FINALISTS] if self._places(each, 0)]
        complete = (each for each in finalists if all(self._places(each, number) for number in range(self._faulty)))
        best = next(complete, finalists[0] if finalists and (in_part or self._is_large) else None)
        if not best or (early and (best.dial or best.hypothesis.handicap >= FITTED)):
            return None
        # On the whole, what is cut short shrinks.
        if "scale" in best.hypothesis.cause and not self._is_huge and (truncated := self._truncated()):
            return truncated
        others = [each for each in ranked if _is_rival(each, best) and each.misfit < AS_WELL * best.misfit]
        rival = next((each.hypothesis for each in others[:FINALISTS] if self._places(each, 0)), None)
        remark = f"That factor has the same effect on {joined(best.twins, 'or')}." if best.twins else ""
        places = [self._places(best, number) for number in range(len(self._stages))]
        return replace(self._explanation(best.hypothesis, places, remark, rival), attempt=best)

    def _can_name(self, found: Named) -> bool:
        return found.cause != "precision" or can_show_rounding(self.screen.faulty)

    def _places(self, attempt: Attempt, number: int) -> list[MainPlace]:
        """The places that the hypothesis changes, if that brings one of the stages to its floor."""
        screen, before = self.screen, self._stages[number]
        near = attempt.median < max(NEAR_FLOOR, MOSTLY_GONE * screen.median(screen.error))
        if not (near and attempt.misfit < HELPS * screen.unexplained):
            return []
        if (key := (attempt.hypothesis.words, attempt.scope, number)) not in self._verdicts:
            scopes = _ways_into(before) if number else [attempt.scope]
            tries = (_brought_to_floor(before, attempt.hypothesis, scope) for scope in scopes)
            self._verdicts[key] = next(filter(None, tries), [])
        return self._verdicts[key]

    def _truncated(self) -> Explanation | None:
        least = min([TRUNCATION_LEAVES * self.screen.unexplained, *(attempt.misfit for attempt in self.attempts)])
        return self._estimated(each for each in casts.truncations(self.screen) if each.misfit < least)

    def _estimated(self, estimates: Iterable[Estimate]) -> Explanation | None:
        ranked = sorted(filter(self._can_name, estimates), key=lambda each: each.misfit)[:FINALISTS]
        fitting = (each for each in ranked if each.fits(self._stages[0]))
        for best in fitting:
            places = [list(best.scope) or [None]]
            for later in self._stages[1:]:
                blocks = [place for place in own_places(later.stage) if place is not None or None in best.scope]
                places.append((blocks or [None]) if later.faulty and best.fits(later) else [])
            if self._is_large or all(places[: self._faulty]):
                rivals = (each for each in fitting if each.words != best.words and each.misfit < AS_WELL * best.misfit)
                return self._explanation(best, places, best.remark, next(rivals, None))
        return None

    def _explanation(
        self, found: Named, by_stage: Sequence[list[MainPlace]], remark: str, rival: Named | None
    ) -> Explanation:
        places, planted = set(itertools.chain(*by_stage)), isinstance(found, Hypothesis)
        in_embedding = isinstance(found, Hypothesis) and found.in_embedding
        unplaced = in_embedding or (isinstance(found, Estimate) and not found.scope)
        where = "" if unplaced else f", in {_in_words(places, self._simulator.spec.layers)}"
        whole = all(by_stage[: self._faulty]) and not (self._extent or self.screen.planted)
        opening = f"{'The dump' if whole else 'Part of the error'} fits if {found.words}{where}{self._extent}."
        sentence = " ".join(filter(None, [opening, remark, f"It also fits if {rival.words}." if rival else ""]))
        cause = Cause(found.cause, sentence, "embedding" if in_embedding else None)
        cause = replace(cause, only_in="head") if planted and not in_embedding and places == {None} else cause
        return Explanation(cause, list(itertools.compress(self._stages, by_stage)))


def _in_words(places: Collection[MainPlace], layers: int) -> str:
    numbers = sorted(place for place in places if place is not None)
    listed = f"layer{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
    blocks = ["every layer" if len(numbers) == layers else listed] if numbers else []
    return " and ".join(blocks + ["the head"] * (None in places))


def _is_rival(other: Attempt, best: Attempt) -> bool:
    """It is not the same fault with another number, or with one that is free."""
    kinds = {re.sub(r"-?\d[\d.e+-]*", "", each.hypothesis.words) for each in (other, best)}
    return len(kinds) > 1 and not (other.dial and not best.dial and other.hypothesis.cause == best.hypothesis.cause)


def _brought_to_floor(before: Judgement, hypothesis: Hypothesis, scope: Sequence[MainPlace]) -> list[MainPlace]:
    if not (faults := faults_of(before, hypothesis, scope)):
        return []
    after = scores_with(before, faults)
    # A large fault changes the floor too, and any fault the near calls.
    doubtful = before.merit_floors or after.excess < max(1, MOSTLY_GONE * before.scores.excess)
    if doubtful and not at_floor(after, before.scores):
        after = with_planted(before, faults).scores
    return list(faults) * at_floor(after, before.scores)


def _ways_into(faulty: Judgement) -> list[Places]:
    """Where a fault of an earlier stage may lie in this one: in its last operation, everywhere, or in its blocks."""
    scope = own_places(faulty.stage)
    ways = [scope[-1:]] * bool(faulty.stage.substitutes) + [scope, tuple(place for place in scope if place is not None)]
    return list(dict.fromkeys(ways))
