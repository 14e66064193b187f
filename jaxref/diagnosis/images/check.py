"""The part of a check that concerns images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxref.diagnosis.dumps.dump import Dump, GivenImages
from jaxref.diagnosis.dumps.images import feature_sites
from jaxref.diagnosis.engine.noise import Noise
from jaxref.diagnosis.engine.simulator import OnRun, Trial
from jaxref.diagnosis.forward.check import ForwardCheck
from jaxref.diagnosis.images.pieces import EMBEDDING, Piece, pieces_of, sources_of_mergers
from jaxref.diagnosis.precisions import Profile
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.reports.parts import FaultySite, verdict_of
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.kernels.span import Span
from jaxref.loading.vision import vision_of
from jaxref.running.executor import Executor
from jaxref.running.images import AT_ENDS, roundings_in_tower, through_tower, tower_executor
from jaxref.running.options import Options
from jaxref.running.placeholders import with_images
from jaxref.running.watching import Watch
from jaxref.spec import VISION

AS_GIVEN = "The dump has no pixels, so its images' embeddings were taken as they are, and no vision tower was judged."
UNPARTED = "The fault may lie in the vision tower. To tell, give the embedding too, as the first of the layers."
OF_A_FAULT = "first_layer", "suspect", "mismatch", "explanation", "non_finite", "pool"  # the fields of a report
LIKELY = "likely_site", "likely_factor", "likely_factor_error", "likely_fault"
IN_A_PIECE = re.compile(r"(?<![\w.])0\.[a-z][\w.]*\w")  # a site's name, in a sentence


class TowerCheck:
    """Judges whatever the engine gave of the tower's sites, for all the `dumps` at once.

    The text model reads the engine's own vectors where it gave them, and otherwise those of a run with like noise.
    """

    def __init__(self, executor: Executor, dumps: Sequence[Dump], precision: str, arithmetic: Arithmetic) -> None:
        assert dumps[0].images
        self.spec, self._dumps, self._engine = executor.spec, dumps, (precision, roundings_in_tower(arithmetic), None)
        self._given: GivenImages = dumps[0].images.given
        self._tower, self._runs = tower_executor(executor), dict[tuple[Profile | None, int], dict[str, Any]]()
        self._faulty: tuple[Piece, ForwardCheck, Report] | None = None

    def at(self, site: str, trial: Trial) -> Any:
        """[rows, width]"""
        if site in self._given.sites:
            return self._given.sites[site].array
        if (key := (trial.profile, trial.seed if trial.profile else 0)) not in self._runs:
            self._runs[key] = self._run(*key)
        return self._runs[key][site]

    def _run(self, profile: Profile | None, seed: int) -> dict[str, Any]:
        assert self._given.patches
        spec, places = self.spec, [AT_ENDS, *self.spec.places(VISION)]
        noise = {at: (Noise.of(profile, spec, at, seed * len(places) + n),) for n, at in enumerate(places)}  # type: ignore[arg-type]
        read = tuple(dict.fromkeys([EMBEDDING, *sources_of_mergers(spec)])) if self._given.sites else ()
        roundings = roundings_in_tower(profile.roundings) if profile else EXACT
        options = Options(0, arithmetic=roundings, hooks=noise, watch=Watch(captures=read))
        seen = through_tower(self._tower, self._given.patches, options)
        features = dict(zip(feature_sites(spec), seen.features, strict=True))
        return features | {name: values[0] for name, values in seen.captured.items()}

    def for_text(self, dump: Dump) -> "InText | None":
        return InText(self, dump) if dump.images and dump.images.rows.stop > dump.images.rows.start else None

    def joined(self, text: Report, on_run: OnRun) -> Report:
        """The report on the text model, with the verdict on all that comes before it."""
        patches, judged = self._given.patches, list[tuple[Piece, Report]]()
        for piece in pieces_of(self._tower, patches, self._given.sites, self.at) if patches else ():
            check = ForwardCheck(piece.executor, piece.dump, *self._engine, peers=len(self._given.sites), seeing=piece)
            judged.append((piece, report := check.verdict(on_run)))
            if report.verdict == "fault":
                self._faulty = piece, check, report
                break
        stages = [
            replace(stage, name=piece.whole_name(_as_site(stage.name)))
            for piece, report in judged
            for stage in report.stages
            if stage.name != "embedding"
        ]
        if judged and not any(dump.logits or dump.layers or dump.sites or dump.greedy_from for dump in self._dumps):
            worst = max((report for _, report in judged), key=lambda report: report.error_over_floor or 0)
            text = replace(text, verdict="rounding", unjudged=(), judged_positions=None, **_figures(worst))
        notes = [AS_GIVEN] * (patches is None) + [UNPARTED] * (bool(patches) and not judged and self._at_an_image(text))
        unjudged = (*text.unjudged, *(f"In the vision tower: {each}" for _, own in judged for each in own.unjudged))
        verdict = verdict_of(text.verdict == "fault", unjudged) if unjudged else text.verdict
        text = replace(text, verdict=verdict, unjudged=unjudged, notes=(*text.notes, *notes))
        text = replace(text, stages=(*stages, *text.stages))
        return self._located(text, *judged[-1]) if self._faulty else self._if_misplaced(text)

    def _at_an_image(self, report: Report) -> bool:
        tokens = self._dumps[report.sequence or 0].tokens[: (report.first_position or 0) + 1]
        return report.verdict == "fault" and vision_of(self.spec).token in tokens

    def _located(self, text: Report, piece: Piece, own: Report) -> Report:
        """A position is that of the token which the first wrong row goes into."""
        row, site = own.first_position or 0, piece.whole_name(own.first_site or "")
        token = int((piece.patches.squares == row).any(axis=1).argmax()) if piece.by_patch else row
        number = max(n for n, dump in enumerate(self._dumps) if dump.images and dump.images.rows.start <= token)
        dump: Any = self._dumps[number]
        places = np.flatnonzero(dump.tokens == vision_of(self.spec).token)
        position = int(places[min(max(token - dump.images.rows.start, 0), len(places) - 1)]) if len(places) else 0
        notes = [
            f"In the vision tower's sites, a position is a {'patch' if piece.by_patch else 'token'} of the images."
        ]
        if piece.after:
            notes += [f"The fault may lie anywhere in the tower up to there. To tell, give the site {piece.after}."]
        found = {"first_site": site, "suspect": own.suspect, "notes": (*text.notes, *notes), **_figures(own)}
        return self._fault(text, number, position, faults=_faults(piece, own), **found, **_likely(piece, own))

    def _if_misplaced(self, text: Report) -> Report:
        for number, dump in enumerate(self._dumps):
            if dump.images and dump.images.misplaced:
                position, given, own = dump.images.misplaced
                sentence = f"Token {position} has the position_ids {given}, and its time, row and column are {own}."
                return self._fault(text, number, position, first_site="position_ids", explanation=sentence)
        return text

    def _fault(self, text: Report, sequence: int, position: int, **found: Any) -> Report:
        """In place of whatever was found in the text model, which comes later."""
        cleared: dict[str, Any] = dict.fromkeys(OF_A_FAULT + LIKELY) | {"faults": ()}
        number = sequence if len(self._dumps) > 1 else None
        return replace(text, **cleared | found, verdict="fault", first_position=position, sequence=number)

    @property
    def has_fault(self) -> bool:
        return bool(self._faulty or any(dump.images and dump.images.misplaced for dump in self._dumps))

    def with_cause(self, report: Report, on_run: OnRun) -> Report:
        if not self._faulty:
            return report
        piece, check, own = self._faulty
        own = check.with_cause(replace(own, mismatch=None, explanation=None), on_run)
        explanation = own.explanation and piece.in_words(own.explanation)
        return replace(report, cause=own.cause, explanation=explanation, faults=_faults(piece, own))


@dataclass(frozen=True)
class InText:
    """Gives each run of one sequence its images."""

    check: TowerCheck
    dump: Any

    @property
    def axis_of_pair(self) -> tuple[int, ...]:
        return vision_of(self.check.spec).rope_axes

    def into(self, span: Span, trial: Trial) -> Span:
        spec, images = self.check.spec, self.dump.images
        features = [self.check.at(site, trial)[images.rows] for site in feature_sites(spec)]
        return with_images(spec, span, images.grids, features)


def _as_site(stage: str) -> str:
    return f"{stage.removeprefix('layer ')}.out" if stage.startswith("layer ") else stage


def _figures(report: Report) -> dict[str, Any]:
    names = "judged_as", "error_over_floor", "worst_position_over_floor", "worst_channel_over_floor"
    return {name: getattr(report, name) for name in names}


def _likely(piece: Piece, report: Report) -> dict[str, Any]:
    found = {name: getattr(report, name) for name in LIKELY}
    texts = {name: each for name, each in found.items() if isinstance(each, str)}
    return found | {name: IN_A_PIECE.sub(lambda site: piece.whole_name(site[0]), each) for name, each in texts.items()}


def _faults(piece: Piece, report: Report) -> tuple[FaultySite, ...]:
    """Their positions stay the rows of their sites."""
    return tuple(
        replace(
            each, site=piece.whole_name(each.site), explanation=each.explanation and piece.in_words(each.explanation)
        )
        for each in report.faults
    )
