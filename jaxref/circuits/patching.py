"""Activation patching: one head or position of a site at a time is taken from another run."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jaxtyping import Float, Int

from jaxref.boundary.meshes import on_callers_mesh
from jaxref.circuits.metric import Metric
from jaxref.circuits.runs import Probe, Run, at_columns, full_name
from jaxref.errors import InputError, UnsupportedError
from jaxref.hooks.scope import Record
from jaxref.hooks.sites import Holds, Site
from jaxref.kernels.span import Span
from jaxref.kernels.tiles import tiles
from jaxref.layers.head import Ends
from jaxref.reference import AnyModel
from jaxref.running import programs
from jaxref.running.advancing import advanced
from jaxref.running.budget import room_for_rows, rows_that_fit
from jaxref.running.executor import Pass
from jaxref.running.programs import Flow, PartOperands
from jaxref.running.rows import CallerRows, as_whole
from jaxref.running.watching import Capture, Watch, named_sites
from jaxref.spec import MainPlace
from jaxref.state import State, init_state

# These only decide a choice, so the logits have no slope there, however much a patch would change them.
CHOOSING = Holds.WINDOW, Holds.INDEX_SCORES, Holds.MERIT, Holds.CONTEST, Holds.ROUTES
PASSES_AT_ONCE = 4  # of the usual number of tokens. Patches that share a pass share the widening of the weights
NO_ENTRY = -1


@on_callers_mesh("metric")  # which is no array, and the results have no rows to be split by
def patch(
    model: AnyModel,
    tokens: Int[Array, "*batch time"] | Any,
    source_tokens: Int[Array, "*batch time"] | Any,
    metric: Callable[[Float[Array, "batch time vocab"]], Any],
    sites: Capture,
    over: str | Sequence[str] = "heads",
    method: Literal["exact", "gradient"] = "exact",
    *,
    lengths: Int[Array, " batch"] | Any = None,
    attention_mask: Any = None,
    dtype: Any = np.float64,
) -> dict[str, Array]:
    """Runs `tokens` with one head or position of a site at a time taken from the run of `source_tokens`.

    An exact patch reruns neither the layers below it, nor the tokens before the two runs first differ. The head
    computes only the positions that the metric picks out, so index the logits before you do anything else with them.

    Args:
        model: From `jaxref.load`. Or a name, or a `Reference`, which brings its context and budget.
        tokens: Ids, [time] or [batch, time]. One sequence counts as a batch of one.
        source_tokens: Those of the other run, in the same shape and with the same padding.
        metric: A function from the logits, [batch, time, vocab], to a number. They are 0 at padding. For exact
            patches, it may give an array too.
        sites: A name from `jaxref.sites`, a shell-style pattern, or a list of them.
        over: "heads", "positions" or any other axis of the sites, such as "neurons". Or several, as in
            `("positions", "heads")`. An entry is patched in every row at once.
        method: "exact" makes a run for each entry. "gradient" estimates them all from one backward pass, as the
            unpatched metric plus its slope at the site times the change.
        lengths: [batch]: how many of each row's tokens come before its padding.
        attention_mask: In place of `lengths`: 1 at a row's tokens, and 0 at its padding.
        dtype: float64, which needs x64 mode, or float32.

    Returns:
        For each site, in the order of computation, the metric with each entry patched: [heads], or [time].

    Examples:
        >>> def metric(logits):
        ...     return (logits[:, -1, 8] - logits[:, -1, 9]).mean()
        >>> found = jaxref.patch(model, [[5, 6, 7]], [[5, 4, 7]], metric, "*.mixer.heads", over="heads")
    """
    if not isinstance(method, str) or method not in ("exact", "gradient"):
        raise InputError(f'method must be "exact" or "gradient", not {method!r}')
    if (other := as_whole("source_tokens", source_tokens).shape) != (shape := as_whole("tokens", tokens).shape):
        raise InputError(f"source_tokens has the shape {other}, but must have that of tokens, {shape}")
    run = Run.of("patch", model, tokens, lengths, attention_mask, dtype, exact=True)
    source = Run.of("patch", model, source_tokens, lengths, attention_mask, dtype, exact=True).rows.span
    if not (watch := Watch.of(run.spec, capture=sites)) or watch.in_tower:
        raise InputError("patch needs a site of the text model, such as '*.mixer.heads'")
    sweeps = [Sweep.of(name, *named_sites(run.spec)[name], over, run.rows) for name in watch.captures]
    scored = Metric.of(metric, run.rows, run.spec.vocab, run.options.dtype, every_column=watch.reaches_head)
    found = (_exactly if method == "exact" else _by_gradient)(run, source, watch, sweeps, scored)
    return OrderedDict((name, found[name]) for name in watch.captures)  # whose order survives jit


class Sweep(NamedTuple):
    """The entries into which one site is divided."""

    name: str
    place: MainPlace
    site: Site
    axes: tuple[int, ...]
    shape: tuple[int, ...]  # of the entries
    numbers: Any  # of the entry that each element belongs to, in a shape that broadcasts to the site's

    @classmethod
    def of(cls, name: str, place: MainPlace, site: Site, over: Any, rows: CallerRows) -> "Sweep":
        names = ["positions" if axis == "time" else axis for axis, _ in site.axes]
        asked = list(over) if isinstance(over, list | tuple) else [over]
        asked = ["positions" if axis == "time" else axis for axis in asked]
        if any(axis not in names[1:] or asked.count(axis) > 1 for axis in asked):
            raise InputError(f"{name!r} cannot be patched over {over!r}: its axes are {', '.join(names[1:])}")
        axes, sizes = tuple(map(names.index, asked)), site.shape(len(rows.span.tokens), rows.time, rows.time)
        numbers: Any = np.zeros([1] * len(names), np.int32)
        for axis in axes:
            by_column = rows.order is not None and axis in (site.time_axis, site.key_axis)
            along: Any = rows.order if by_column else np.arange(sizes[axis])[None]
            numbers = numbers * sizes[axis] + along.reshape(
                len(along), *[1] * (axis - 1), -1, *[1] * len(names[axis + 1 :])
            )
        return cls(name, place, site, axes, tuple(sizes[axis] for axis in axes), numbers)

    def after(self, start: int) -> "Sweep":
        """Without the first tokens."""
        if self.site.time_axis not in self.axes:
            return self
        return self._replace(numbers=self.numbers[(slice(None),) * self.site.time_axis + (slice(start, None),)])


def _captured(run: Run, span: Span, state: State | None, watch: Watch) -> dict[str, Array]:
    finished = run.executor.run(span, state, replace(run.options, watch=watch))
    if watch.reaches_head:
        run.executor.all_logits(finished)
    return finished.captured


def _by_gradient(run: Run, source: Span, watch: Watch, sweeps: list[Sweep], metric: Metric) -> dict[str, Array]:
    probes: dict[MainPlace, Probe] = {}
    for sweep in sweeps:
        if sweep.site.holds in CHOOSING:
            raise UnsupportedError(f'{sweep.name!r} only decides a choice, so it has no gradient: use method="exact"')
        # A memory that is patched at every position takes nothing from the one before.
        measured, carries = probes.get(sweep.place, Probe()).measured, sweep.site.time_axis in sweep.axes
        probes[sweep.place] = Probe((*measured, sweep.site.name), carries=carries)
    metric.require_slope()
    flows, by_name, found = run.ascend(run.rows.span), {sweep.name: sweep for sweep in sweeps}, {}
    read = at_columns(flows[-1].stream, run.rows.span, metric.columns)
    unpatched, slope = metric.with_slope(run.executor.logits(*read, run.options))
    sources = _captured(run, source, None, watch)
    for place, (values, slopes, _) in run.descend(flows, probes, _logits, metric.columns, None, slope):
        for name in slopes:
            sweep = by_name[full_name(place, name)]
            terms = slopes[name] * (sources.pop(sweep.name) - values[name])
            terms = terms.sum([axis for axis in range(1, terms.ndim) if axis not in sweep.axes], keepdims=True)
            changes = jnp.zeros(math.prod(sweep.shape), terms.dtype).at[jnp.broadcast_to(sweep.numbers, terms.shape)]
            found[sweep.name] = unpatched + changes.add(terms).reshape(sweep.shape)
    return found


def _logits(ends: Ends, operands: PartOperands, rows: tuple[Flow, Span, None]) -> tuple[Flow, Record]:
    ends, at = programs.scope_of(ends, ends.width, operands, rows[1])
    return Flow(ends.logits(ends.normed(rows[0].stream, at), at), {}), at.record


def _exactly(run: Run, source: Span, watch: Watch, sweeps: list[Sweep], metric: Metric) -> dict[str, Array]:
    span, start = run.rows.span, 0 if watch.reaches_head else _common_start(run.rows.span, source)
    state, earlier = None, None
    if start:
        empty = init_state(run.spec, len(span.tokens), run.rows.time, dtype=run.options.dtype)
        finished = run.executor.run(_between(span, 0, start), empty, run.options)
        state, earlier = advanced(finished), finished.stream
    span, source = (_between(each, start, run.rows.time) for each in (span, source))
    sources, rerun = (
        _captured(run, source, state, watch),
        Rerun(run, metric, span, state, earlier, run.ascend(span, state)),
    )
    return {sweep.name: rerun.of_each(sweep.after(start), sources.pop(sweep.name)) for sweep in sweeps}


def _common_start(span: Span, source: Span) -> int:
    """How many tokens the two runs share in every row, short of all. No patch changes anything among those."""
    if isinstance(span.tokens, Tracer) or isinstance(source.tokens, Tracer):
        return 0
    differs = (np.asarray(span.tokens) != np.asarray(source.tokens)).any(axis=0)
    return int(np.append(differs[:-1], True).argmax())


def _between(span: Span, start: int, end: int) -> Span:
    before = span.lengths.clip(0, start)
    return span.replace(tokens=span.tokens[:, start:end], start=before, lengths=span.lengths.clip(0, end) - before)


@dataclass(frozen=True)
class Rerun:
    """The unpatched run, from the first token that a patch can change."""

    run: Run
    metric: Metric
    span: Span
    state: State | None  # after the tokens before that,
    earlier: Array | None  # and their last stream
    flows: list[Flow]

    def of_each(self, sweep: Sweep, source: Array) -> Array:
        """The entries that lie wholly before the span share one run, in which nothing is patched."""
        entries = np.arange(math.prod(sweep.shape))
        if not isinstance(sweep.numbers, Tracer):
            entries = np.where(np.isin(entries, sweep.numbers), entries, NO_ENTRY)
        distinct, places = np.unique(entries, return_inverse=True)
        passes = -(-len(distinct) // self._most_together)
        groups = np.resize(distinct, (passes, -(-len(distinct) // passes)))  # of one size, to compile once
        found = jnp.concatenate([self._patched(sweep, source, group) for group in groups])[places]
        return found.reshape(*sweep.shape, *found.shape[1:])

    @property
    def _most_together(self) -> int:
        spec, (batch, time) = self.run.spec, self.span.tokens.shape
        rows = rows_that_fit(spec, time, self.state.capacity if self.state else 0, PASSES_AT_ONCE * tiles().tokens)
        logit_bytes = self.run.options.dtype.itemsize * self.metric.columns.shape[1] * spec.vocab
        return max(1, min(rows, room_for_rows() // logit_bytes) // batch)

    def _patched(self, sweep: Sweep, source: Array, entries: np.ndarray) -> Array:
        """One copy of the batch for each entry."""
        executor, spec, count = self.run.executor, self.run.spec, len(entries)

        def swapped(value: Array, _: Any) -> Array:
            chosen = sweep.numbers == entries.reshape(-1, *[1] * source.ndim)
            return jnp.where(chosen, source, value.reshape(count, *source.shape)).reshape(value.shape)

        first = sweep.place if sweep.place is not None else 0 if sweep.name == "embedding" else spec.layers
        rows = self.span, self.state, self.earlier, self.flows[first], self.metric.columns
        span, state, earlier, flow, columns = _repeated(rows, count)
        options = replace(self.run.options, watch=Watch({sweep.name: swapped}))
        options = options.for_call(spec, len(span.tokens), span.tokens.shape[1], self.run.rows.time)
        at_start = sweep.name == "embedding"
        current = executor.embed(span, state, options) if at_start else Pass(span, state, flow, options)
        executor.run_blocks(current, options, range(first, spec.layers))
        stream = current.stream if earlier is None else jnp.concatenate([earlier, current.stream], axis=1)
        logits = executor.logits(*at_columns(stream, span, columns), options)
        return self.metric.of_each(logits.reshape(count, -1, *logits.shape[1:]))


@jax.jit(static_argnames="count")
def _repeated(rows: Any, count: int) -> Any:
    return jax.tree.map(lambda array: jnp.tile(array, (count, *[1] * (array.ndim - 1))), rows)
