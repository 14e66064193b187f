"""From a model's gradients to a report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxref.boundary.arrays import as_numpy
from jaxref.boundary.tokens import as_sequence
from jaxref.diagnosis.backward.causes import find_gradient_cause
from jaxref.diagnosis.backward.targets import targets_of
from jaxref.diagnosis.backward.verdicts import Gradients, judge_gradients
from jaxref.diagnosis.dumps.dump import GradientDump
from jaxref.diagnosis.engine.simulator import OnRun, Simulator
from jaxref.diagnosis.floors.judgement import Standard
from jaxref.diagnosis.floors.routes import taken_routes
from jaxref.diagnosis.precisions import Precision, Profile
from jaxref.diagnosis.reports.arrays import GradientReport
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.reports.parts import TakenRoute, verdict_of
from jaxref.errors import UnsupportedError
from jaxref.gradients import FLOAT64
from jaxref.hooks.modes import as_mode
from jaxref.kernels.precision import in_x64
from jaxref.model import Model
from jaxref.reference import AnyModel, resolve
from jaxref.running.executor import Executor
from jaxref.running.rows import for_loss, with_shares

MOST_BLIND = 0.5  # of the gradients may be so noisy that zeros would pass for them
VANISHING = 1e6  # times a gradient's size. With more noise than that, it is zero by its formula, as a key's bias's is
NOT_MODELLED = (
    "The gradients were not judged, since the backward pass of this arithmetic is not modelled. Leave them out, or "
    "check a run in f32, f16 or bf16 that has no further roundings."
)
CROWDED_NOTE = (
    "Rounding could send too many tokens to other experts to follow each one. The expected rounding error "
    "therefore includes such changes, and only whole tensors are tested. "
    "Fewer tokens, or a dump with logits and layers, give a sharper verdict."
)


def check_grads(
    model: AnyModel,
    tokens: Any,
    grads: Mapping[Any, Any],
    *,
    precision: Precision | str,
    mask: Any = None,
    position_ids: Any = None,
    cause: bool = True,
) -> GradientReport:
    """Says whether an engine's gradients differ from float64 by rounding alone or by a fault.

    They must be of the mean next-token loss over one row, with any loss scaling undone.

    Args:
        model: From `jaxref.load`, or a name, or a `Reference` with no settings.
        tokens: The ids that the engine read, [time].
        grads: Any of the checkpoint's tensor names, each with its gradient in that tensor's shape. Or layers' numbers,
            each with an `AttnGrads`.
        precision: What the engine computes in, such as "f32", "f16" or "bf16".
        mask: [time]: the weight of each token as a target, as in `jaxref.loss`.
        position_ids: [time]: if the row is packed, as in `jaxref.loss`.
        cause: On a fault, also search for its cause.

    Returns:
        The report, which prints as text. Its verdict is "inconclusive" if a gradient is None, or if most are so noisy
        that zeros would pass.

    Examples:
        >>> grads = {name: p.grad for name, p in engine.named_parameters()}
        >>> report = jaxref.check_grads(model, tokens, grads, precision="bf16")
        >>> report.verdict, report.first_layer
        ('fault', 11)
    """
    model = resolve(model, "check_grads", ()).executor.in_memory()
    tokens = as_sequence(_one_row("tokens", tokens), model.spec.vocab)
    return report_on(model, GradientDump.of(tokens, grads, mask, None, position_ids), precision, cause)


@in_x64
def report_on(
    model: Model,
    dump: GradientDump,
    precision: Precision | str,
    cause: bool,
    on_run: OnRun = lambda share: None,
    known_routes: Sequence[TakenRoute] = (),
) -> GradientReport:
    if (precision := as_mode(Precision, precision, "precision")).is_llama_cpp:
        raise UnsupportedError("llama.cpp's arithmetic is not modelled for gradients: declare f32, f16 or bf16")
    targets = targets_of(model.layout, dump.grads)
    tokens = as_sequence(_one_row("tokens", dump.tokens), model.spec.vocab)
    mask = None if dump.mask is None else _one_row("mask", dump.mask)
    simulator = Simulator(Executor(model), len(tokens), position_ids=dump.position_ids)
    batch = for_loss(model.spec, tokens, mask, None, None, FLOAT64, position_ids=dump.position_ids)[1]
    simulator.on_run, loss = on_run, with_shares(batch)
    judged = judge_gradients(Standard(simulator, Profile(precision)), tokens, loss, targets, known_routes)
    unjudged = tuple(_unjudged(dump.grads, judged))
    report = GradientReport(
        verdict=verdict_of(judged.faulty, unjudged),
        unjudged=unjudged,
        precision=str(precision),
        tokens=len(tokens),
        first_layer=next((target.place for target in judged.faulty if target.place is not None), None),
        faulty_tensors=[target.name for target in judged.faulty],
        tensors=judged.findings,
        routing_calls=tuple(taken_routes(judged.routings)),
        notes=(CROWDED_NOTE,) * judged.standard.routes_free,
    )
    if not (cause and judged.faulty):
        return report
    found = find_gradient_cause(judged)
    report = replace(report, first_layer=None) if found.only_in else report
    return replace(report, cause=found.name, factor=found.factor, explanation=found.sentence)


def with_gradients(forward: Report, judge: Callable[[Sequence[TakenRoute]], GradientReport]) -> Report:
    """The report on a whole dump. The backward pass starts from the routes that the forward one showed."""
    if forward.verdict == "fault":
        note = "The dump's gradients were not judged, since its forward pass is faulty already."
        return replace(forward, notes=(*forward.notes, note))
    if Precision(forward.precision).is_llama_cpp or {forward.activations, forward.kv, forward.state} != {"exact"}:
        return replace(forward, verdict="inconclusive", unjudged=(*forward.unjudged, NOT_MODELLED))
    found = judge(forward.routing_calls)
    verdict = verdict_of(found.verdict == "fault", forward.unjudged or found.unjudged)
    return replace(forward, gradients=found, verdict=verdict, first_layer=found.first_layer, cause=found.cause)


def _unjudged(grads: Mapping[Any, Any], judged: Gradients) -> Iterator[str]:
    def some(names: Sequence[str]) -> str:
        return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)

    if absent := [name for name, given in grads.items() if given is None]:
        yield f"The gradient is None for {some(absent)}. Leave out a tensor that is frozen, and else pass zeros."
    scales = {name: each.smallest_scale for name, each in judged.findings.items()}
    scales = {name: scale for name, scale in scales.items() if scale is not None and scale < VANISHING}
    blind = [each for each in judged.targets if (scales.get(each.name) or 0) >= 1]
    if len(blind) <= MOST_BLIND * len(scales):
        blind = [each for each in blind if not each.given.any()]
    if judged.faulty:
        return
    if blind:
        names = some([each.name for each in blind])
        yield f"Rounding is so large that zeros would pass for {names}. Check in f32, or with more tokens."
    elif not scales and not absent:
        yield "No gradient was given whose true value is other than zero. Give other tensors', or more tokens."


def _one_row(name: str, given: Any) -> Any:
    """torch's callers have a batch of one."""
    array = as_numpy(name, given)
    return array[0] if array.ndim == 2 and len(array) == 1 else array
