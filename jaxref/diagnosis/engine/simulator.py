"""Runs a model for every check, forwards or backwards: exactly, or with an engine's noise, or with a fault."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import jax
import numpy as np
from jax import Array

from jaxref.diagnosis.dumps.values import Values, joined_rows, row_tiles
from jaxref.diagnosis.engine.backward_noise import in_both_passes, with_errors
from jaxref.diagnosis.engine.faults import Faults
from jaxref.diagnosis.engine.implied_errors import Dither, ImpliedErrors
from jaxref.diagnosis.engine.noise import SUMMING, Noise
from jaxref.diagnosis.engine.rough import float32_pays, in_type
from jaxref.diagnosis.engine.substitution import Substitute, Substitution
from jaxref.diagnosis.floors.scores import LARGEST
from jaxref.diagnosis.numpy_or_jax import numpy_or_jax, on_host, placed, taken
from jaxref.diagnosis.precisions import F32_UNIT, Profile
from jaxref.gradients import Widened
from jaxref.hooks.modes import EXACT
from jaxref.hooks.routing import ROUTING, Rerouter
from jaxref.hooks.scope import Hook
from jaxref.hooks.sites import Holds
from jaxref.kernels.span import Span, pad_time
from jaxref.kernels.tiles import bucket
from jaxref.running.backward import backward
from jaxref.running.budget import default_budget, room_for_rows
from jaxref.running.executor import Executor, Pass
from jaxref.running.options import Options
from jaxref.running.positions import positioned
from jaxref.running.programs import Flow
from jaxref.running.watching import named_sites
from jaxref.spec import MainPlace

# For each layer with experts, [time, chosen]. A row of -1 is left to the router.
Routes = Mapping[int, np.ndarray]
Routings = Mapping[int, Any]  # for each such layer, its RoutingMargins without the batch axis
# Hears what share of a forward pass each run was.
OnRun = Callable[[float], None]
BACKWARD_COST = 3  # in forward passes


@dataclass(frozen=True)
class Stage:
    """Some of the model, with what the engine put into it and what it got out, at the last positions of `tokens`."""

    tokens: np.ndarray
    layers: range
    end: Literal["stream", "normed", "logits", "site"]
    output: Values
    input: Values | None = None  # None is the embedding
    input_normed: bool = False
    sharers: tuple["Stage", ...] = ()  # the earlier stages that leave values for later layers
    site: str | None = None  # the name of the output, if it is not the logits
    substitutes: Mapping[str, Substitute] = field(default_factory=dict)  # the engine's values on the way
    layer: MainPlace = None  # of the output
    residuals: bool = False  # whether a run keeps the stream after each block
    beside: tuple[np.ndarray, ...] = ()  # other sequences, no longer than this one, to run in the same batch
    unbroken: int = 0  # as in a `Dump`
    picked: tuple[np.ndarray, np.ndarray] | None = None  # with those: the sequence and position of each row of logits

    @property
    def first_position(self) -> int:
        return len(self.tokens) - len(self.output.array)

    @property
    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The sequence and the position of each row of the output."""
        positions = np.arange(self.first_position, len(self.tokens))
        return self.picked or (np.zeros_like(positions), positions)

    @property
    def places(self) -> list[MainPlace]:
        return [*self.layers] + [None] * (self.end != "stream" and self.layer is None)

    def until(self, length: int) -> "Stage":
        """The stage on the first tokens only, or on as many as those see."""
        length = max(length, self.unbroken)
        output = self.output.head(length - self.first_position)
        fed = self.input and self.input.head(length - len(self.tokens) + len(self.input.array))
        sharers = tuple(each.until(length) for each in self.sharers)
        return replace(self, tokens=self.tokens[:length], output=output, input=fed, sharers=sharers)


@dataclass(frozen=True)
class Trial:
    """How one run departs from the exact one. With a `profile`, it has that arithmetic's noise and roundings."""

    faults: Mapping[MainPlace, Faults] = field(default_factory=dict)
    routes: Routes = field(default_factory=dict)
    jitter: Mapping[int, np.ndarray] = field(default_factory=dict)
    profile: Profile | None = None
    seed: int = 0
    cut: tuple[MainPlace, str] | None = None  # a site that the gradient does not go through
    rough: bool = False  # whether float32 may do
    keeps_flows: bool = False  # for a backward pass
    hooks: Mapping[MainPlace, tuple[Hook, ...]] | None = None  # in place of the faults and the noise, at every place


@dataclass(frozen=True)
class Outcome:
    values: np.ndarray  # in the shape of the stage's output
    routings: Routings


@dataclass(frozen=True)
class Run:
    """A pass through a stage's blocks, from which its output can be read some rows at a time."""

    finished: Pass
    stream: Array  # after the final norm, if the stage reaches that
    routings: Routings
    flows: Sequence[Flow] = ()  # what enters each block, and what leaves the last


class Seeing(Protocol):
    """A sequence's images."""

    @property
    def axis_of_pair(self) -> tuple[int, ...]: ...

    def into(self, span: Span, trial: Trial) -> Span:
        """The span with them, as a run with this trial's arithmetic has them."""


class Simulator:
    def __init__(
        self, executor: Executor, context: int, origin: int = 0, position_ids: Any = None, seeing: Seeing | None = None
    ) -> None:
        self.seeing = seeing
        self._position_ids = position_ids  # of a packed row, whose gradients cannot be judged a sequence at a time
        self.origin = origin  # the position of a stage's first token
        self.spec, self.context, self.executor = executor.spec, context, executor
        self.on_run: OnRun = lambda share: None
        self.sites, self.streams = named_sites(self.spec), executor.streams
        self.sound = {place: Faults.none(self.spec, place, context) for place in (None, *range(self.spec.layers))}
        self._weight_count = sum(each.size for place in self.sound for each in self.spec.weights_of(place).values())

    def run(self, stage: Stage, trial: Trial) -> Outcome:
        return next(self.run_all(stage, [trial]))

    def run_all(self, stage: Stage, trials: Iterable[Trial]) -> Iterator[Outcome]:
        tiles = row_tiles(len(stage.output.array), self.spec.vocab if stage.end == "logits" else 1)
        for run in self.start_all(stage, trials):
            yield Outcome(joined_rows([np.asarray(self.read(run, stage, *tile)) for tile in tiles]), run.routings)

    def start_all(self, stage: Stage, trials: Iterable[Trial]) -> Iterator[Run]:
        """None depends on another, so they share each reading of a streamed model, as far as what they keep fits."""
        widths = [self.spec.width * self.spec.streams, *(each.rows.shape[1] for each in stage.substitutes.values())]
        tokens = bucket(len(stage.tokens)) * (1 + len(stage.beside))
        at_once = room_for_rows() // (8 * tokens * sum(widths)) if self.executor.streams else 1
        waiting, stage = iter(trials), replace(stage, input=placed(stage.input))  # once for all the runs
        while group := list(itertools.islice(waiting, max(at_once, 1))):
            for trial, run in zip(group, self._together(stage, group), strict=True):
                overflowed = self.is_rough(stage, trial) and not np.abs(run.finished.stream).max() < LARGEST
                yield self.start(stage, replace(trial, rough=False)) if overflowed else run

    def start(self, stage: Stage, trial: Trial) -> Run:
        return self._together(stage, [trial])[0]

    def is_rough(self, stage: Stage, trial: Trial) -> bool:
        """Whether it runs in float32, whose errors are lost in a 16-bit engine's, but not in those of a single site."""
        if not (trial.rough and (profile := trial.profile)) or trial.faults:
            return False
        plain = profile.roundings == EXACT and not any(each.substitutes for each in (*stage.sharers, stage))
        return plain and profile.unit > F32_UNIT and float32_pays(self._weight_count * len(stage.tokens))

    def _together(self, stage: Stage, trials: Sequence[Trial]) -> list[Run]:
        span, executor = self.span_of(stage.tokens, *stage.beside), self.executor
        spans = [self.seeing.into(span, trial) if self.seeing else span for trial in trials]
        shared = [
            executor.embed(each, None, Options(self.context)).flow.shared if self.spec.ends.shares else {}
            for each in spans
        ]
        types = [np.dtype(np.float32 if self.is_rough(stage, trial) else np.float64) for trial in trials]
        left = [
            in_type(ours | own, dtype)
            for ours, own, dtype in zip(shared, self.left_for(span, trials), types, strict=True)
        ]
        for each in (*stage.sharers, stage):
            passes = [
                Pass(span, None, Flow(self._input(each, span, trial, dtype), own), self.options(each, trial, dtype))
                for span, trial, dtype, own in zip(spans, trials, types, left, strict=True)
            ]
            flows = [
                [_kept(current.flow)] if trial.keeps_flows else []
                for current, trial in zip(passes, trials, strict=True)
            ]
            for layer in each.layers:
                executor.run_together([(current, current.options) for current in passes], [layer], again=True)
                for current, kept in zip(passes, flows, strict=True):
                    kept += [_kept(current.flow)] if kept else []
            left = [current.flow.shared for current in passes]
        return [self._finished(stage, *each) for each in zip(passes, flows, strict=True)]

    def _finished(self, stage: Stage, current: Pass, flows: Sequence[Flow]) -> Run:
        records = zip(stage.layers, current.records, strict=True)
        routings = {layer: record[ROUTING] for layer, record in records if ROUTING in record}
        stream = current.stream
        if None in stage.places and not stage.input_normed:
            stream = self.executor.final_norm(stream, current.span, current.options)
        if in_head := [self.spec.sites_of(None)[name].holds for name in self._substitutes(stage).get(None, ())]:
            self.executor.hold_head()
            self.executor.capture_in_head(current, with_product=Holds.PRODUCT in in_head)
        self.on_run(len(stage.places) / (self.spec.layers + 1))
        routings = jax.tree.map(lambda array: on_host(array)[0, : len(stage.tokens)], routings)
        return Run(current, stream, routings, flows)

    def left_for(self, span: Span, trials: Sequence[Trial]) -> list[dict[str, Any]]:
        """What something outside the model, such as a drafter's target, leaves in `at.shared` in each trial."""
        return [{}] * len(trials)

    def span_of(self, tokens: np.ndarray, *beside: np.ndarray) -> Span:
        span = Span.of([tokens, *beside], bucket(len(tokens)), context=self.context)
        if self._position_ids is not None:
            span = positioned(span, pad_time(self._position_ids[None, : len(tokens)], span.tokens.shape[1]))
        span = jax.device_put(span.replace(origin=np.full_like(span.start, self.origin)) if self.origin else span)
        return self.seeing.into(span, Trial()) if self.seeing else span

    def _input(self, stage: Stage, span: Span, trial: Trial, dtype: np.dtype) -> Array:
        if stage.input is not None and len(stage.input.array) == len(stage.tokens):
            stream, unit = pad_time(placed(stage.input.array[None]), span.tokens.shape[1]), stage.input.unit
        else:
            faults = {None: (trial.faults[None],)} if None in trial.faults else {}
            options = Options(self.context, hooks=trial.hooks or faults)
            stream, unit = placed(self.executor.embed(span, None, options).stream), 0.0
            kept = self.spec.ends.only_looks_up and bool(stage.places)
            if trial.profile and not (kept and trial.profile.holds(self.executor.held.outer["embedding"].kind)):
                unit = 1.5 * trial.profile.unit
            if stage.input is not None:  # the engine's embedding, at the last positions
                stream, time = np.array(stream), len(stage.tokens)
                stream[0, time - len(stage.input.array) : time] = stage.input.array
        stream = stream.astype(np.float64)
        # A dump that is as narrow as the engine holds just what the engine had.
        if trial.profile and unit > trial.profile.unit:
            stream = stream * (1 + unit * np.random.default_rng(trial.seed).uniform(-1, 1, stream.shape))
        return jax.device_put(in_type(stream, dtype))

    def _substitutes(self, stage: Stage) -> dict[MainPlace, dict[str, Substitute]]:
        by_place: dict[MainPlace, dict[str, Substitute]] = {}
        for name, values in stage.substitutes.items():
            place, site = self.sites[name]
            by_place.setdefault(place, {})[site.name] = values
        return by_place

    def _noise(self, place: MainPlace, trial: Trial, time: int, *, records: bool) -> tuple[Noise, tuple[Hook, ...]]:
        """One place's errors, in a row that is padded to `time`, and any hook that forces its routes."""
        seed = trial.seed * (self.spec.layers + 1) + (self.spec.layers if place is None else place)
        noise = Noise.of(trial.profile, self.spec, place, seed)
        if place is None or not (router := self.spec.routers.get(place)):
            return noise, ()
        jitter = trial.jitter.get(place, np.zeros((time, router.experts)))
        forced = trial.routes.get(place, np.full((time, router.axes[-1][1] or 0), -1, np.int32))
        return noise.replace(jitter=pad_time(jitter[None], time)), (
            Rerouter(records, None, pad_time(forced[None], time, -1)),
        )

    def options(self, stage: Stage, trial: Trial, dtype: np.dtype) -> Options:
        hooks, observers, fed = dict[MainPlace, Any](), dict[MainPlace, Any](), self._substitutes(stage)
        plain = Options(
            self.context, arithmetic=trial.profile.roundings if trial.profile else EXACT, residuals=stage.residuals
        )
        for place in stage.places:
            noise, rerouter = self._noise(place, trial, bucket(len(stage.tokens)), records=True)
            before, after = Dither.around(plain.arithmetic, trial.seed)
            before = *ImpliedErrors.of(trial.profile, noise.seed), *before
            own = (
                (trial.faults.get(place, self.sound[place]), noise)
                if trial.hooks is None
                else trial.hooks.get(place, ())
            )
            hooks[place], observers[place] = (*own, *rerouter, *before), after
            if place in fed:
                rounders = *before, *plain.hooks_at(self.spec, place), *after
                observers[place] += (
                    Substitution.of(fed[place], noise if trial.hooks is None else None, trial.profile, rounders),
                )
        hooks = {place: in_type(own, dtype) for place, own in hooks.items()}
        return replace(plain, dtype=dtype, hooks=hooks, observers=observers)

    def gradients(
        self,
        loss: Any,
        roles: Mapping[MainPlace, Iterable[str]],
        trial: Trial,
        collect: Callable[[MainPlace, Any], None],
    ) -> None:
        """One backward pass of a batch's `loss`. Each place's gradients, by role, are collected as they are made."""
        spec, profile, hooks = self.spec, trial.profile, dict[MainPlace, Any]()
        for place in self.sound:
            noise, rerouter = self._noise(place, trial, loss.targets.shape[1], records=False)
            cut, vocab = [trial.cut == (place, name) for name in spec.sites_of(place)], spec.vocab * (place is None)
            hooks[place] = *in_both_passes(noise, profile.unit if profile else 0.0, cut, loss.shares, vocab), *rerouter

        def summed(gradient: Array) -> np.ndarray:
            """Over the tokens, of which a check has one sequence."""
            if profile:
                errors = profile.unit, SUMMING * F32_UNIT, profile.smallest_normal, np.uint32(trial.seed)
                gradient = _with_errors(gradient, float(self.context), *errors)
            return np.asarray(gradient)

        def arrange(place: MainPlace, gradients: Any) -> None:
            collect(place, {role: summed(gradient) for role, gradient in gradients.items()})

        # With a variable at the ends, the head's sites are run.
        variables = {place: Widened(tuple(sorted(roles.get(place, ())))) for place in (None, *roles)}
        backward(self.executor, loss, variables, arrange, budget=default_budget() // 4, hooks=hooks)
        self.on_run(BACKWARD_COST)

    def read(self, run: Run, stage: Stage, start: int = 0, stop: int | None = None) -> Any:
        """These rows of a stage's output, left on an accelerator. `run` may be of a stage that goes on further."""
        return next(self.read_all([run], stage, start, stop))

    def read_all(self, runs: Sequence[Run], stage: Stage, start: int = 0, stop: int | None = None) -> Iterator[Any]:
        output, first, executor = stage.output, stage.first_position + start, self.executor
        rows = len(output.array[start:stop])
        size = rows if rows >= bucket(2) and rows.bit_count() == 1 else bucket(rows)  # a whole tile needs no padding

        def of_site(run: Run) -> Any:
            whole = run.finished.captured[stage.site or ""] if stage.end == "site" else run.stream
            return placed(whole)[0, first : first + rows]

        def window(run: Run) -> tuple[Array, Span, Options]:
            if stage.picked is None:
                return *executor.window(run.stream, run.finished.span, first, size), run.finished.options
            # The head treats each position alone, so it can read them as one sequence.
            picked = tuple(each[start:stop] for each in stage.picked)
            stream, tokens = (np.asarray(each)[picked] for each in (run.stream, run.finished.span.tokens))
            return jax.device_put(pad_time(stream[None], bucket(rows))), self.span_of(tokens), run.finished.options

        if stage.end != "logits":
            return map(of_site, runs)
        columns, found = output.columns, executor.logits_of_each(map(window, runs))
        form = replace(output, columns=None if columns is None else columns[start:stop])
        return (as_dumped(placed(logits)[0, :rows], form) for logits in found)


def _kept(flow: Flow) -> Flow:
    """In float32, which is all that `slopes` needs."""
    return in_type(flow, np.dtype(np.float32))


def as_dumped(logits: Any, form: Values) -> Any:
    """Rows of logits, in the form of an engine's."""
    logits = logits if form.temperature == 1 else logits / form.temperature
    logits = _log_softmax(logits) if form.normalised else logits
    return logits[:, : form.array.shape[1]] if form.columns is None else taken(logits, form.columns)


_with_errors = jax.jit(with_errors)


@numpy_or_jax
def _log_softmax(xp: Any, logits: Any) -> Any:
    shifted = logits - logits.max(axis=1, keepdims=True)
    shifted -= xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))
    return shifted
