"""Runs a stretch of a model exactly, or with an engine's noise, or with a fault."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import numpy as np
from jax import Array

from jaxref.diagnosis.dumps.values import Values, row_tiles
from jaxref.diagnosis.engine.dither import Dither
from jaxref.diagnosis.engine.faults import Faults
from jaxref.diagnosis.engine.implied_errors import ImpliedErrors
from jaxref.diagnosis.engine.noise import Noise, Profile
from jaxref.diagnosis.engine.substitution import Fed, Feeder
from jaxref.diagnosis.numpy_or_jax import placed, taken, where_it_lies
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.hooks.routing import ROUTING, Rerouter
from jaxref.hooks.sites import Site
from jaxref.kernels.span import Span, pad_time
from jaxref.kernels.tiles import bucket
from jaxref.running.executor import Executor, Pass
from jaxref.running.options import Options
from jaxref.running.programs import Flow
from jaxref.running.watching import named_sites
from jaxref.spec import Place

# For each layer with experts, [time, chosen]. A row of -1 is left to the router.
Routes = Mapping[int, np.ndarray]
# Hears what share of a forward pass each run was.
OnRun = Callable[[float], None]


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
    fed: Mapping[str, Fed] = field(default_factory=dict)  # the engine's values on the way, which replace the model's

    @property
    def layer(self) -> Place:
        """Of the output."""
        in_block = self.layers and self.end in ("stream", "site") and not (self.site or "").startswith("head.")
        return self.layers[-1] if in_block else None

    @property
    def first_position(self) -> int:
        return len(self.tokens) - len(self.output.array)

    @property
    def places(self) -> list[Place]:
        return [*self.layers] + [None] * (self.end != "stream" and self.layer is None)

    def until(self, length: int) -> "Stage":
        """The stage on the first tokens only."""
        output = self.output.head(length - self.first_position)
        fed = self.input and self.input.head(length - len(self.tokens) + len(self.input.array))
        sharers = tuple(each.until(length) for each in self.sharers)
        return replace(self, tokens=self.tokens[:length], output=output, input=fed, sharers=sharers)


@dataclass(frozen=True)
class Trial:
    """How one run departs from the exact one. With a `profile` it has noise, and the engine's declared roundings."""

    faults: Mapping[Place, Faults] = field(default_factory=dict)
    routes: Routes = field(default_factory=dict)
    jitter: Mapping[int, np.ndarray] = field(default_factory=dict)
    profile: Profile | None = None
    seed: int = 0
    rounds: bool = True  # otherwise the declared roundings are left out


@dataclass(frozen=True)
class Outcome:
    values: np.ndarray  # in the shape of the stage's output
    routings: dict[int, Any]  # for each layer with experts, its RoutingMargins without the batch axis


@dataclass(frozen=True)
class Run:
    """A pass through a stage's blocks, from which its output can be read some rows at a time."""

    finished: Pass
    stream: Array  # after the final norm, if the stage reaches that
    routings: dict[int, Any]


def rerouted(
    noise: Noise, router: Site, jitter: np.ndarray | None, forced: np.ndarray | None, time: int, *, records: bool
) -> tuple[Noise, Rerouter]:
    """The hooks that jitter a router's merits and force its routes, in one row that is padded to `time`."""
    jitter = np.zeros((time, router.experts)) if jitter is None else jitter
    forced = np.full((time, router.axes[-1][1] or 0), -1, np.int32) if forced is None else forced
    return noise.replace(jitter=pad_time(jitter[None], time)), Rerouter(records, None, pad_time(forced[None], time, -1))


class Simulator:
    def __init__(self, executor: Executor, arithmetic: Arithmetic, context: int) -> None:
        self.spec, self.arithmetic, self.context = executor.spec, arithmetic, context
        self.on_run: OnRun = lambda share: None
        self._executor = executor
        self.sound = {place: Faults.none(self.spec, place, context) for place in (None, *range(self.spec.layers))}

    def run(self, stage: Stage, trial: Trial) -> Outcome:
        run = self.start(stage, trial)
        vocabulary = self.spec.vocab if stage.end == "logits" else 1
        parts = [np.asarray(self.read(run, stage, *tile)) for tile in row_tiles(len(stage.output.array), vocabulary)]
        return Outcome(parts[0] if len(parts) == 1 else np.concatenate(parts), run.routings)

    def start(self, stage: Stage, trial: Trial) -> Run:
        time = len(stage.tokens)
        span = jax.device_put(Span.of([stage.tokens], bucket(time), context=self.context))
        shared = self._executor.embed(span, None, Options(self.context)).flow.shared if self.spec.ends.shares else {}
        for each in (*stage.sharers, stage):
            options = self._options(each, trial)
            current = Pass(span, None, Flow(self._input(each, span, trial), shared), options)
            self._executor.run_blocks(current, options, each.layers)
            shared = current.flow.shared
        records = zip(stage.layers, current.records, strict=True)
        routings = {layer: record[ROUTING] for layer, record in records if ROUTING in record}
        stream = current.stream
        if None in stage.places and not stage.input_normed:
            stream = self._executor.final_norm(stream, current.span, options)
        if any(name.startswith("head.") for name in stage.fed):
            self._executor.capture_in_head(current, with_product="head.output.product" in stage.fed)
        self.on_run(len(stage.places) / (self.spec.layers + 1))
        return Run(current, stream, jax.tree.map(lambda array: np.asarray(array)[0, :time], routings))

    def _input(self, stage: Stage, span: Span, trial: Trial) -> Array:
        if stage.input is not None and len(stage.input.array) == len(stage.tokens):
            stream, unit = pad_time(placed(stage.input.array[None]), span.tokens.shape[1]), stage.input.unit
        else:
            options = Options(self.context, hooks={None: (trial.faults[None],)} if None in trial.faults else {})
            stream, unit = placed(self._executor.embed(span, None, options).stream), 0.0
            kept = self.spec.embedding_scale == 1 and bool(stage.places)
            if trial.profile and not (kept and trial.profile.holds(self._executor.residence.outer["embedding"].kind)):
                unit = 1.5 * trial.profile.unit
            if stage.input is not None:  # the engine's embedding, at the last positions
                stream, time = np.array(stream), len(stage.tokens)
                stream[0, time - len(stage.input.array) : time] = stage.input.array
        stream = stream.astype(np.float64)
        # A dump that is as narrow as the engine holds just what the engine had.
        if trial.profile and unit > trial.profile.unit:
            stream = stream * (1 + unit * np.random.default_rng(trial.seed).uniform(-1, 1, stream.shape))
        return jax.device_put(stream)

    def _options(self, stage: Stage, trial: Trial) -> Options:
        time, hooks, observers = len(stage.tokens), dict[Place, Any](), dict[Place, Any]()
        plain = Options(self.context, arithmetic=self.arithmetic if trial.profile and trial.rounds else EXACT)
        fed: dict[Place, dict[str, Fed]] = {}
        for name, values in stage.fed.items():
            place, site = named_sites(self.spec)[name]
            fed.setdefault(place, {})[site.name] = values
        for place in stage.places:
            seed = trial.seed * (self.spec.layers + 1) + (self.spec.layers if place is None else place)
            faults, noise = trial.faults.get(place, self.sound[place]), Noise.of(trial.profile, self.spec, place, seed)
            hooks[place] = faults, noise
            if place is not None and (router := self.spec.routers.get(place)):
                choices = trial.jitter.get(place), trial.routes.get(place)
                hooks[place] = faults, *rerouted(noise, router, *choices, bucket(time), records=True)
            before, after = Dither.around(plain.arithmetic, trial.seed)
            before = *ImpliedErrors.of(plain.arithmetic, trial.profile, seed), *before
            hooks[place] += before
            observers[place] = after
            if place in fed:
                rounders = *before, *plain.hooks_at(self.spec, place), *after
                observers[place] += (Feeder.of(fed[place], noise, trial.profile, rounders),)
        return replace(plain, hooks=hooks, observers=observers)

    def read(self, run: Run, stage: Stage, start: int = 0, stop: int | None = None) -> Any:
        """These rows of a stage's output, left on an accelerator. `run` may be of a stage that goes on further."""
        output, first = stage.output, stage.first_position + start
        rows = len(output.array[start:stop])
        if stage.end != "logits":
            whole = run.finished.captured[stage.site or ""] if stage.end == "site" else run.stream
            return placed(whole)[0, first : first + rows]
        window = self._executor.window(run.stream, run.finished.span, first, bucket(rows))
        logits = placed(self._executor.logits(*window, run.finished.options, normed=True))[0, :rows]
        if output.normalised:
            logits = _log_softmax(logits)
        if output.columns is None:
            return logits[:, : output.array.shape[1]]
        return taken(logits, output.columns[start:stop])


@where_it_lies
def _log_softmax(xp: Any, logits: Any) -> Any:
    shifted = logits - logits.max(axis=1, keepdims=True)
    shifted -= xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))
    return shifted
