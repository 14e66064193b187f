"""From one dump to a report."""

import functools
from dataclasses import replace

import numpy as np

from jaxref.checkpoint.quantised.methods import ROUNDED
from jaxref.diagnosis.causes.hypotheses import Cause
from jaxref.diagnosis.causes.in_turn import find_causes
from jaxref.diagnosis.causes.screen import can_show_rounding
from jaxref.diagnosis.dumps.dump import Dump, first_non_finite
from jaxref.diagnosis.dumps.sites import normed_stream, stream_after
from jaxref.diagnosis.engine.rescaling import allowing_for_rescaling
from jaxref.diagnosis.engine.simulator import OnRun, Seeing, Simulator, Stage, Trial
from jaxref.diagnosis.features import not_exercised, require_origin
from jaxref.diagnosis.floors.judgement import Judgement
from jaxref.diagnosis.forward import truncation
from jaxref.diagnosis.forward.coverage import omissions_of, seen_in, unjudged_in
from jaxref.diagnosis.forward.faulty_sites import faulty_sites, what_to_dump
from jaxref.diagnosis.forward.figures import with_figures
from jaxref.diagnosis.forward.mismatches import mismatch
from jaxref.diagnosis.forward.stages import stretches_of
from jaxref.diagnosis.forward.suspects import suspect_sublayer
from jaxref.diagnosis.forward.verdicts import faulty_stages, judge_stages, strain_of
from jaxref.diagnosis.leaning.search import Lean
from jaxref.diagnosis.leaning.wording import with_leaning
from jaxref.diagnosis.pooling.evidence import Errors
from jaxref.diagnosis.precisions import Precision, Profile
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.reports.parts import verdict_of
from jaxref.errors import CapacityError
from jaxref.hooks.modes import Arithmetic, as_mode
from jaxref.kernels.precision import in_x64
from jaxref.kernels.residues.choice import taken
from jaxref.running.executor import Executor
from jaxref.running.provenance import device_name, unmade_roundings, versions


class ForwardCheck:
    """The two steps of a check, apart, so that a command can print the verdict while it looks for the cause."""

    def __init__(
        self,
        executor: Executor,
        dump: Dump,
        precision: str,
        arithmetic: Arithmetic,
        context: int | None,
        peers: int = 1,
        seeing: Seeing | None = None,
    ) -> None:
        dump = replace(dump, notes=(*dump.notes, *_notes_on_roundings(executor, arithmetic)))
        self._executor, self._dump, self._peers = executor, dump, peers
        self.evidence: Errors | None = None  # of the logits, for a verdict on several dumps together
        self.profile = Profile.of(as_mode(Precision, precision, "precision"), arithmetic, dump.padding)
        end = dump.origin + len(dump.tokens)
        if context is not None and end > context:
            raise CapacityError(f"the dump's {end} tokens exceed the declared context of {context}")
        if dump.origin:
            require_origin(executor.spec, dump.origin, len(dump.tokens))
            note = f"This report counts positions from the first token, whose position_id is {dump.origin}."
            self._dump = dump = replace(dump, notes=(*dump.notes, note))
        self.simulator = Simulator(executor, context or end, dump.origin, seeing=seeing)
        self._faulty: list[Judgement] = []
        if limit := executor.spec.short_context:
            length, origin = (context, "the declared context") if context else (end, "the dump's length")
            note = f"LongRope's {'long' if length > limit else 'short'} factors were used, since {origin} is {length}"
            self._dump = replace(dump, notes=(*dump.notes, f"{note} and the short ones hold to {limit}."))

    def opening(self) -> Report:
        """What is checked, and with what."""
        simulator, dump = self.simulator, self._dump
        return Report(
            verdict="rounding",
            precision=str(self.profile),
            judged_as=str(self.profile),
            tokens=len(dump.tokens),
            has_layers=bool(dump.layers),
            notes=dump.notes,
            family=simulator.spec.family,
            device=device_name(),
            product=taken("float64"),
            versions=versions(),
            **{name: str(mode) for name, mode in vars(self.profile.roundings).items()},  # type: ignore[arg-type]
        )

    @in_x64
    def verdict(self, on_run: OnRun = lambda share: None) -> Report:
        simulator, dump, report = self.simulator, self._dump, self.opening()
        simulator.on_run = on_run
        if bad := first_non_finite(simulator.spec, dump):
            site = stream_after(bad.layer) if bad.array == "layers" else bad.array
            report = replace(report, verdict="fault", first_position=bad.position, non_finite=bad)
            return replace(report, first_layer=bad.layer, first_site=self._named(site))

        judge = functools.partial(judge_stages, simulator, stretches_of(simulator, dump), peers=self._peers)
        (judgements, leanings), allowances = allowing_for_rescaling(self._executor, self.profile, judge, strain_of)
        if not judgements:
            return replace(report, verdict="inconclusive", judged_positions=0)
        self._faulty = faulty_stages(judgements)
        self.evidence = Errors.of(judgements[-1]) if judgements[-1].stage.end == "logits" else None
        report = replace(report, notes=(*report.notes, *allowances * (not self._faulty)))
        report = with_figures(report, judgements, self._faulty)
        idle = not_exercised(simulator.spec, seen_in(judgements), simulator.context, dump.origin)
        report = replace(report, not_exercised=idle)
        given = [each for each in (dump.logits, *dump.layers, *dump.sites.values()) if each]
        report = replace(report, judged_positions=max(int(np.count_nonzero(each.counts())) for each in given))
        report = with_leaning(report, leanings, simulator.spec)
        if self._faulty:
            report = self._located(report, judgements)
        if (lean := leanings[-1].lean if leanings else None) and lean.below_rounding:
            return self._at_lean(report, lean)
        return report if self._faulty else self._if_earned(report, judgements)

    def _at_lean(self, report: Report, lean: Lean) -> Report:
        """It comes before any fault that shows by its size. All positions together show it, so it has no onset."""
        stage, place = lean.stage, lean.twins[0].places[0]
        position = stage.first_position + int(stage.output.counts().astype(bool).argmax())
        layer = place if len(stage.layers) == 1 and stage.end != "logits" else stage.layer
        report = replace(report, verdict="fault", first_position=position, first_layer=layer, suspect=None)
        return replace(report, first_site=self._named(stage.site or "logits"))

    def _located(self, report: Report, judgements: list[Judgement]) -> Report:
        """Says where the first fault is."""
        simulator, dump = self.simulator, self._dump
        name, sentence = mismatch(simulator, dump) or (None, None)
        if name == "another_model" and len(self._faulty) < len(judgements):
            name = sentence = None
        first = self._faulty[0]
        if any(each.scores.truncation > 1 for each in self._faulty):
            name, sentence = "cache_truncation", truncation.SENTENCE
        stage, position = first.stage, first.stage.first_position + first.scores.onset
        # transformers' last hidden state stands for the last block and the final norm together.
        normed_layer = stage.site == normed_stream(simulator.spec) and stage.site not in dump.sites
        layer = simulator.spec.layers - 1 if normed_layer else stage.layer
        # What the fault has reached is routed otherwise because of it.
        sound = stage.layers.start if layer is None else layer
        calls = [call for call in report.routing_calls if call.position < position or call.layer < sound]
        report = replace(report, verdict="fault", first_position=position, first_layer=layer)
        report = replace(report, first_site=self._named(stage.site or "logits"), suspect=suspect_sublayer(first))
        report = replace(report, faults=tuple(faulty_sites(self._faulty)))
        return replace(report, routing_calls=tuple(calls), mismatch=name, explanation=sentence)

    def _if_earned(self, report: Report, judgements: list[Judgement]) -> Report:
        """All that the engine gave is within rounding. What it did not give can still deny it a pass."""
        dump, last = self._dump, judgements[-1]
        omissions = omissions_of(dump, last)
        if omissions and dump.logits and dump.logits.columns is not None and omissions.left_out.any():
            position = last.stage.first_position + (row := int((omissions.left_out > 0).argmax()))
            report = replace(report, verdict="fault", first_position=position, first_site=self._named("logits"))
            return replace(report, mismatch="top_k", explanation=omissions.sentence(row, position))
        unjudged = (*unjudged_in(self.simulator.spec, dump, judgements, omissions, report), *dump.unjudged)
        return replace(report, verdict=verdict_of(False, unjudged), unjudged=unjudged)

    @in_x64
    def exact_logits(self) -> np.ndarray:
        """The model's own, in the form of the dump's."""
        assert self._dump.logits
        stage = Stage(self._dump.tokens, range(self.simulator.spec.layers), "logits", self._dump.logits.rows())
        return self.simulator.run(stage, Trial()).values

    def _named(self, site: str) -> str | None:
        """Without sites, a layer's number says where a fault is, and only the embedding has none."""
        return site if self._dump.sites or site == "embedding" else None

    @in_x64
    def with_cause(self, report: Report, on_run: OnRun = lambda share: None) -> Report:
        self.simulator.on_run = on_run
        if not self._faulty or report.mismatch == "shifted":
            return report
        if report.mismatch == "cache_truncation":
            cause = Cause("precision" if can_show_rounding(self._faulty[0]) else None, truncation.SENTENCE)
            faults = faulty_sites(self._faulty, [(each, cause) for each in self._faulty if each.scores.truncation > 1])
            return replace(report, cause=cause.name, faults=tuple(faults))
        if misturned := self._faulty[0].scores.misturned:
            named = Cause("rope_sections", misturned.sentence)
            faults = faulty_sites(self._faulty, [(each, named) for each in self._faulty if each.scores.misturned])
            return replace(report, cause=named.name, explanation=named.sentence, mismatch=None, faults=tuple(faults))
        causes = [
            (each, cause if cause.name else Cause(None, f"{cause.sentence} {what_to_dump(each)}"))
            for each, cause in find_causes(self._faulty)
        ]
        report = replace(report, faults=tuple(faulty_sites(self._faulty, causes)))
        if (cause := causes[0][1]).name is None:
            return replace(report, explanation=report.explanation or cause.sentence)
        # transformers' last hidden state has been through the final norm, which belongs to the head.
        # And an embedding that was not dumped has been judged with the first block.
        if cause.only_in:
            report = replace(report, first_layer=None, suspect=None)
        if cause.only_in == "embedding" and not self._dump.sites:
            report = replace(report, first_site="embedding")
        return replace(report, cause=cause.name, explanation=cause.sentence, mismatch=None)


def _notes_on_roundings(executor: Executor, arithmetic: Arithmetic) -> list[str]:
    """A dump from an engine that made a checkpoint's roundings looks faulty to a reference that does not."""
    return [
        f"The checkpoint asks an engine to round its {ROUNDED[mode]}, and this dump was judged without that. "
        f"If the engine does so, pass --{mode} checkpoint ({mode}='checkpoint')."
        for mode in unmade_roundings(executor.weights, arithmetic)
    ]
