"""From a dump to a report."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.checkpoint.quantised.methods import ROUNDED
from jaxref.diagnosis.causes.search import find_cause
from jaxref.diagnosis.dumps.dump import Dump, as_dump, first_non_finite
from jaxref.diagnosis.dumps.sites import normed_stream, stream_after
from jaxref.diagnosis.engine.simulator import OnRun, Simulator, Stage, Trial
from jaxref.diagnosis.features import not_exercised, require_origin
from jaxref.diagnosis.floors.judgement import Judgement
from jaxref.diagnosis.forward.coverage import omissions_of, seen_in, unjudged_in
from jaxref.diagnosis.forward.figures import with_figures
from jaxref.diagnosis.forward.mismatches import mismatch
from jaxref.diagnosis.forward.stages import stretches_of
from jaxref.diagnosis.forward.suspects import suspect_sublayer
from jaxref.diagnosis.forward.verdicts import faulty_stages, judge_stages
from jaxref.diagnosis.precisions import Precision, Profile
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.reports.parts import verdict_of
from jaxref.errors import CapacityError
from jaxref.hooks.modes import Activations, Arithmetic, KVStorage, StateStorage, as_mode
from jaxref.kernels.precision import in_x64
from jaxref.reference import AnyModel, resolve
from jaxref.running.executor import Executor
from jaxref.running.provenance import device_name, unmade_roundings, versions


def check(
    model: AnyModel,
    tokens: Any,
    logits: Any = None,
    layers: Any = None,
    *,
    precision: Precision | str,
    top_ids: Any = None,
    sites: Mapping[str, Any] | None = None,
    attention_mask: Any = None,
    positions: Any = None,
    position_ids: Any = None,
    activations: Activations | str | None = None,
    kv: KVStorage | str | None = None,
    state: StateStorage | str | None = None,
    cause: bool = True,
) -> Report:
    """Says whether an engine differs from float64 by rounding alone or by a fault, and if by a fault, where.

    Any one of `logits`, `layers` and `sites` is enough. Each has a row for every token, or only for the last ones.
    Arrays may be of NumPy, torch, JAX or MLX, with or without a batch axis of one.

    Args:
        model: From `jaxref.load`, or a name. Or a `Reference` without hooks or flips, which brings its roundings,
            context and budget, and is left as it is.
        tokens: The ids that the engine read, [time].
        logits: Its logits or log-probabilities, [rows, vocab]. An entry of -inf is unknown.
        layers: Its residual stream after each block, [layers, rows, width], or transformers' `hidden_states`. With
            these, the report finds smaller faults and names the layer.
        precision: What the engine computes in: "f32", "f16", "bf16", "tf32", "llama.cpp", "llama.cpp-blas" or
            "llama.cpp-no-blas".
        top_ids: [rows, k]. `logits` is then [rows, k] too, and holds the log-probabilities of these ids. They are
            the likeliest tokens, and perhaps the one that came next.
        sites: Values inside the blocks, by the names and in the shapes of `jaxref.sites`. The report names the first
            one that is wrong.
        attention_mask: [time]: 0 for padding at either end, which is left out.
        positions: [rows]: for each row of `logits`, the index of its token, if they are not the last ones.
        position_ids: [time]: the positions that the engine gave the tokens, if they start above 0 with nothing before
            them. The report still counts from the first token.
        activations: How the engine further rounds what its matrices read, such as "fp8".
        kv: How it rounds its cache, such as "q8_0".
        state: How it rounds its recurrent memories.
        cause: On a fault, also search for its cause.

    Returns:
        The report, which prints as text. Its verdict is "inconclusive" if too little could be judged.

    Examples:
        >>> report = jaxref.check(model, tokens, out.logits, out.hidden_states, precision="bf16")
        >>> report.verdict, report.first_layer, report.cause
        ('fault', 11, 'attention_scale')
    """
    executor, arithmetic, context, *_ = resolve(model, "check", ("roundings", "context", "budget"))
    modes = {"activations": activations, "kv": kv, "state": state}
    arithmetic = replace(arithmetic, **{name: mode for name, mode in modes.items() if mode is not None})
    dump = as_dump(executor.spec, tokens, logits, layers, top_ids, sites, attention_mask, positions, position_ids)
    steps = ForwardCheck(executor, dump, precision, arithmetic, context)
    return steps.with_cause(steps.verdict()) if cause else steps.verdict()


class ForwardCheck:
    """The two steps of a check, apart, so that a command can print the verdict while it looks for the cause."""

    def __init__(
        self, executor: Executor, dump: Dump, precision: str, arithmetic: Arithmetic, context: int | None
    ) -> None:
        dump = replace(dump, notes=(*dump.notes, *_notes_on_roundings(executor, arithmetic)))
        self._dump = dump
        self._profile = Profile.of(as_mode(Precision, precision, "precision"), arithmetic, dump.padding)
        end = dump.origin + len(dump.tokens)
        if context is not None and end > context:
            raise CapacityError(f"the dump's {end} tokens exceed the declared context of {context}")
        if dump.origin:
            require_origin(executor.spec, dump.origin, len(dump.tokens))
            note = f"This report counts positions from the first token, whose position_id is {dump.origin}."
            self._dump = dump = replace(dump, notes=(*dump.notes, note))
        self._simulator = Simulator(executor, context or end, dump.origin)
        self._faulty: list[Judgement] = []
        if limit := executor.spec.short_context:
            length, origin = (context, "the declared context") if context else (end, "the dump's length")
            note = f"LongRope's {'long' if length > limit else 'short'} factors were used, since {origin} is {length}"
            self._dump = replace(dump, notes=(*dump.notes, f"{note} and the short ones hold to {limit}."))

    @in_x64
    def verdict(self, on_run: OnRun = lambda share: None) -> Report:
        simulator, dump = self._simulator, self._dump
        simulator.on_run = on_run
        report = Report(
            verdict="rounding",
            precision=str(self._profile),
            judged_as=str(self._profile),
            tokens=len(dump.tokens),
            has_layers=bool(dump.layers),
            notes=dump.notes,
            family=simulator.spec.family,
            device=device_name(),
            versions=versions(),
            **{name: str(mode) for name, mode in vars(self._profile.roundings).items()},  # type: ignore[arg-type]
        )
        if bad := first_non_finite(simulator.spec, dump):
            site = stream_after(bad.layer) if bad.array == "layers" else bad.array
            report = replace(report, verdict="fault", first_position=bad.position, non_finite=bad)
            return replace(report, first_layer=bad.layer, first_site=self._named(site))

        if not (judgements := judge_stages(simulator, stretches_of(simulator, dump), self._profile)):
            return replace(report, verdict="inconclusive", judged_positions=0)
        self._faulty = faulty_stages(judgements)
        report = with_figures(report, judgements, self._faulty)
        idle = not_exercised(simulator.spec, seen_in(judgements), simulator.context, dump.origin)
        report = replace(report, not_exercised=idle)
        given = [each for each in (dump.logits, *dump.layers, *dump.sites.values()) if each]
        report = replace(report, judged_positions=max(int(np.count_nonzero(each.counts())) for each in given))
        return self._located(report, judgements) if self._faulty else self._if_earned(report, judgements)

    def _located(self, report: Report, judgements: list[Judgement]) -> Report:
        """Says where the first fault is."""
        simulator, dump = self._simulator, self._dump
        name, sentence = mismatch(simulator, dump) or (None, None)
        if name == "another_model" and len(self._faulty) < len(judgements):
            name = sentence = None
        first = self._faulty[0]
        stage, position = first.stage, first.stage.first_position + first.scores.onset
        # transformers' last hidden state stands for the last block and the final norm together.
        normed_layer = stage.site == normed_stream(simulator.spec) and stage.site not in dump.sites
        layer = simulator.spec.layers - 1 if normed_layer else stage.layer
        # What the fault has reached is routed otherwise because of it.
        sound = stage.layers.start if layer is None else layer
        calls = [call for call in report.routing_calls if call.position < position or call.layer < sound]
        report = replace(report, verdict="fault", first_position=position, first_layer=layer)
        report = replace(report, first_site=self._named(stage.site or "logits"), suspect=suspect_sublayer(first))
        return replace(report, routing_calls=tuple(calls), mismatch=name, explanation=sentence)

    def _if_earned(self, report: Report, judgements: list[Judgement]) -> Report:
        """All that the engine gave is within rounding. What it did not give can still deny it a pass."""
        dump, last = self._dump, judgements[-1]
        omissions = omissions_of(dump, last)
        if omissions and dump.logits and dump.logits.columns is not None and omissions.left_out.any():
            position = last.stage.first_position + (row := int((omissions.left_out > 0).argmax()))
            report = replace(report, verdict="fault", first_position=position, first_site=self._named("logits"))
            return replace(report, mismatch="top_k", explanation=omissions.sentence(row, position))
        unjudged = (*unjudged_in(self._simulator.spec, dump, judgements, omissions, report), *dump.unjudged)
        return replace(report, verdict=verdict_of(False, unjudged), unjudged=unjudged)

    @in_x64
    def exact_logits(self) -> np.ndarray:
        """The model's own, in the form of the dump's."""
        assert self._dump.logits
        stage = Stage(self._dump.tokens, range(self._simulator.spec.layers), "logits", self._dump.logits.rows())
        return self._simulator.run(stage, Trial()).values

    def _named(self, site: str) -> str | None:
        """Without sites, a layer's number says where a fault is, and only the embedding has none."""
        return site if self._dump.sites or site == "embedding" else None

    @in_x64
    def with_cause(self, report: Report, on_run: OnRun = lambda share: None) -> Report:
        self._simulator.on_run = on_run
        if not self._faulty or report.mismatch == "shifted":
            return report
        if (cause := find_cause(self._faulty)).name is None:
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
