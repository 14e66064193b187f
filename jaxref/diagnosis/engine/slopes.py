"""One backward pass, which projects some arrays on the effect of every knob at once.

It only proposes where to look, so it runs in float32. It keeps each block's input, and computes the rest again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.diagnosis.dumps.values import Values, row_tiles
from jaxref.diagnosis.engine.nudges import Knob, Nudges
from jaxref.diagnosis.engine.simulator import BACKWARD_COST, Simulator, Stage, Trial, as_dumped
from jaxref.hooks.patches import Captured
from jaxref.hooks.scope import Record
from jaxref.kernels.span import Span, pad_time
from jaxref.kernels.tiles import bucket
from jaxref.layers.block import Block
from jaxref.layers.head import Ends
from jaxref.running import programs
from jaxref.running.compiling import PRODUCTS_ONLY, compiled_with
from jaxref.running.programs import Flow, PartOperands
from jaxref.spec import MainPlace

# By a stage's site, which is None for the logits: that stage, and a stack of arrays in the shape of its output.
Probes = Mapping[str | None, tuple[Stage, np.ndarray]]
Slopes = tuple[MainPlace, Knob, np.ndarray]  # [probes, terms, members]
Step = Callable[..., tuple[Flow, Record]]


def slopes(simulator: Simulator, stage: Stage, trial: Trial, probes: Probes, kept: Sequence[Flow]) -> Iterator[Slopes]:
    """`stage` passes through those of the `probes`. A knob at the ends may come several times, with further terms.

    Unless the exact run's flows were `kept`, it is made again.
    """
    spec, count = simulator.spec, len(next(iter(probes.values()))[1])
    span = simulator.span_of(stage.tokens, *stage.beside)
    span = simulator.seeing.into(span, trial) if simulator.seeing else span
    flows = list(kept or simulator.start(stage, replace(trial, keeps_flows=True)).flows)

    def placed(name: str | None, width: int) -> np.ndarray:
        whole = np.zeros((count, *span.tokens.shape, width), np.float32)
        if name in probes:
            whole[:, *probes[name][0].rows] = probes[name][1]
        return whole

    def pulled(step: Step, place: MainPlace, inputs: tuple[Any, ...], probe: Any) -> tuple[list[Slopes], Any]:
        nudges = Nudges.none(spec, place, simulator.context, inputs[1].tokens.shape)
        options = simulator.options(stage, replace(trial, hooks={place: (nudges,)}), np.dtype(np.float32))
        changes, earlier = simulator.executor.call_at(
            place, _pull_back, (step, spec.part(place)), options, inputs, probe
        )
        pairs = zip(nudges.knobs, changes, strict=True)
        return [(place, knob, np.asarray(each).reshape(count, -1, knob.members)) for knob, each in pairs], earlier

    def at_sites(place: MainPlace) -> dict[str, np.ndarray]:
        own = {name: each for name, (at, each) in probes.items() if name and at.end == "site" and at.layer == place}
        return {simulator.sites[name][1].name: placed(name, each.shape[-1]) for name, each in own.items()}

    last = flows.pop()
    width = spec.width if None in stage.places else last.stream.shape[-1]
    stream = placed(stage.site if stage.end in ("stream", "normed") else "", width)
    if None in probes:
        own, arrays = probes[None]
        normed, options = last.stream.astype(np.float64), simulator.options(stage, trial, np.dtype(np.float64))
        normed = normed if stage.input_normed else simulator.executor.final_norm(normed, span, options)
        simulator.executor.hold_head()
        for start, stop in row_tiles(arrays.shape[1], spec.vocab):
            rows, size = tuple(each[start:stop] for each in own.rows), bucket(stop - start)
            flow = Flow(pad_time(np.asarray(normed, np.float32)[rows][None], size), {})
            inputs = flow, simulator.span_of(np.asarray(span.tokens)[rows]), _form_of(own.output, start, stop)
            found, (slope, _) = pulled(_logits, None, inputs, (pad_time(arrays[:, start:stop], size), [], {}))
            stream[:, rows[0], rows[1]] = np.asarray(slope)[:, 0, : stop - start]
            yield from found
    if None in stage.places and not stage.input_normed:
        found, (stream, _) = pulled(_normed, None, (Flow(last.stream, {}), span), (stream, [], at_sites(None)))
        yield from found
    shared = [np.zeros((count, *each.shape), np.float32) for each in _floats(last.shared)]
    for layer in reversed(stage.layers):
        last = flows.pop()
        found, (stream, shared) = pulled(_block, layer, (last, span), (stream, shared, at_sites(layer)))
        yield from found
    if stage.input is None:
        terms = np.einsum("kbtw,btw->kbt", stream, last.stream)
        yield None, Knob("embedding", "scale"), terms.reshape(count, -1, 1)
    simulator.on_run(BACKWARD_COST * len(stage.places) / (spec.layers + 1))


def _form_of(output: Values, start: int, stop: int) -> Values:
    """All that `as_dumped` needs of these rows, padded."""
    columns = None if output.columns is None else pad_time(output.columns[None, start:stop], bucket(stop - start))[0]
    return Values(output.array[:0], normalised=output.normalised, columns=columns, temperature=output.temperature)


def _block(block: Block, operands: PartOperands, flow: Flow, span: Span) -> tuple[Flow, Record]:
    new, ((_, record),) = programs.through_blocks((block,), [operands], (flow, span, [None]))
    return flow.then(new), record


def _normed(ends: Ends, operands: PartOperands, flow: Flow, span: Span) -> tuple[Flow, Record]:
    ends, at = programs.scope_of(ends, ends.width, operands, span)
    return Flow(ends.normed(flow.stream, at), {}), at.record


def _logits(ends: Ends, operands: PartOperands, flow: Flow, span: Span, form: Values) -> tuple[Flow, Record]:
    """The rows are gathered from anywhere, so the engine's own values at the head's sites are not fed to them."""
    ends, at = programs.scope_of(ends, ends.width, operands._replace(hooks=operands.hooks[:1]), span)
    return Flow(as_dumped(ends.logits(flow.stream, at)[0], form), {}), at.record


@compiled_with("static", "mesh", cpu_options=PRODUCTS_ONLY)
def _pull_back(static: tuple[Step, Any], mesh: None, operands: PartOperands, rows: tuple[Any, Any]) -> tuple[Any, Any]:
    """The first hook is the `Nudges`. A probe is of the stream, the shared floats and the given sites."""
    (step, part), ((flow, *others), probes) = static, rows
    nudges, *hooks = operands.hooks

    def run(changes: Any, stream: Array, floats: list[Array]) -> tuple[Array, list[Array], dict[str, Array]]:
        given = iter(floats)
        shared = jax.tree.map(lambda leaf: next(given) if _is_float(leaf) else leaf, flow.shared)
        own = operands._replace(hooks=(nudges.replace(changes=changes), *hooks))
        after, record = step(part, own, Flow(stream, shared), *others)
        sites = {name: each.value for name, each in record.items() if isinstance(each, Captured) and name in probes[2]}
        return after.stream, _floats(after.shared), sites

    outputs, pull_back = jax.vjp(run, nudges.changes, flow.stream, _floats(flow.shared))  # type: ignore[attr-defined]
    changes, *earlier = jax.vmap(pull_back)(jax.tree.map(lambda probe, own: probe.astype(own.dtype), probes, outputs))
    return changes, earlier


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def _floats(tree: Any) -> list[Array]:
    return list(filter(_is_float, jax.tree.leaves(tree)))
