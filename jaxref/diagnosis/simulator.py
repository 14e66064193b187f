"""Runs a stretch of a model exactly, or with an engine's noise, or with a fault."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import numpy as np
from flax import struct
from jax import Array

from jaxref.diagnosis.dumps import Values
from jaxref.diagnosis.faults import Tweaks
from jaxref.diagnosis.noise import Noise, Profile
from jaxref.hooks.arithmetic import Controls, Engine
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.kernels.tiles import bucket, tiles
from jaxref.layers import head
from jaxref.layers.rope import for_context
from jaxref.loading.layout import Layout
from jaxref.running.advancing import padded_span
from jaxref.running.compiling import compiled_with
from jaxref.running.executor import Driver, Options, Pass
from jaxref.spec import Block, Experts, Head
from jaxref.weights.matrix import Matrix, Weights

# A layer's number, or None for the head with its norm.
Place = int | None
# For each layer with experts, [time, chosen]. A row of -1 is left to the router.
Routes = Mapping[int, np.ndarray]
# Hears what share of a forward pass each run was.
OnRun = Callable[[float], None]


@dataclass(frozen=True)
class Stage:
    """Some of the model, with what the engine put into it and what it got out, at the last positions of `tokens`."""

    tokens: np.ndarray
    layers: range
    end: Literal["stream", "normed", "logits"]
    output: Values
    input: Values | None = None  # None is the embedding
    input_normed: bool = False

    @property
    def first_position(self) -> int:
        return len(self.tokens) - len(self.output.array)

    @property
    def places(self) -> list[Place]:
        return [*self.layers] + [None] * (self.end != "stream")

    def until(self, length: int) -> "Stage":
        """The stage on the first tokens only."""
        return replace(
            self,
            tokens=self.tokens[:length],
            output=self.output.head(length - self.first_position),
            input=self.input and self.input.head(length),
        )


@dataclass(frozen=True)
class Trial:
    """How one run departs from the exact one. With a `profile` it has noise, and the engine's declared roundings."""

    tweaks: Mapping[Place, Tweaks] = field(default_factory=dict)
    routes: Routes = field(default_factory=dict)
    jitter: Mapping[int, np.ndarray] = field(default_factory=dict)
    profile: Profile | None = None
    seed: int = 0


@dataclass(frozen=True)
class Outcome:
    values: np.ndarray  # in the shape of the stage's output
    routings: dict[int, Any]  # for each layer with experts, its RoutingMargins without the batch axis


class _Probe(struct.PyTreeNode):
    tweaks: Tweaks
    noise: Noise

    def rewritten(self, spec: Any, weights: Weights) -> tuple[Any, Weights]:
        return self.tweaks.rewritten(weights)

    def tap(self, point: str, values: Array, engine: Engine, *context: Any) -> Array:
        return self.noise.tap(point, self.tweaks.tap(point, values, engine, *context), engine, *context)


class Simulator:
    def __init__(self, driver: Driver, layout: Layout, arithmetic: Arithmetic, context: int) -> None:
        self.spec, self.arithmetic = driver.spec, arithmetic
        self.on_run: OnRun = lambda share: None
        self._driver, self._context = driver, context
        parts: dict[Place, Block | Head] = {None: self.spec.head}
        parts |= {layer: for_context(block, context) for layer, block in enumerate(self.spec.blocks)}
        self.untweaked = {place: Tweaks.none(part, layout.of(place)) for place, part in parts.items()}

    def run(self, stage: Stage, trial: Trial) -> Outcome:
        time = len(stage.tokens)
        span = padded_span([stage.tokens])
        current, routings = Pass(span, None, self._input(stage, span, trial)), {}
        for layer in stage.layers:
            self._driver.run_blocks([current], self._options(layer, time, trial), range(layer, layer + 1))
            if (routing := current.records.pop().get("routing")) is not None:
                routings[layer] = routing
        values = self._output(stage, current.stream, trial)
        self.on_run(len(stage.places) / (self.spec.layers + 1))
        return Outcome(values, jax.tree.map(lambda array: np.asarray(array)[0, :time], routings))

    def _input(self, stage: Stage, span: Any, trial: Trial) -> Array:
        if stage.input is not None:
            stream, unit = _padded(stage.input.array.astype(np.float64), 0), stage.input.unit
        else:
            stream, unit = np.asarray(self._driver.embed(span, np.dtype(np.float64))), 0.0
            kept = self.spec.embedding_scale == 1 and bool(stage.places)
            if trial.profile and not (kept and trial.profile.holds(self._driver.head_kind)):
                unit = 1.5 * trial.profile.unit
        # A dump that is as narrow as the engine holds just what the engine had.
        if trial.profile and unit > trial.profile.unit:
            stream = stream * (1 + unit * np.random.default_rng(trial.seed).uniform(-1, 1, stream.shape))
        return jax.device_put(stream)

    def _options(self, layer: int, time: int, trial: Trial) -> Options:
        probe, arithmetic = self._probe(layer, trial), self.arithmetic if trial.profile else EXACT
        if not isinstance(experts := self.spec.blocks[layer].feed_forward, Experts):
            return Options(self._context, arithmetic=arithmetic, probe=probe)
        jitter = _padded(trial.jitter.get(layer, np.zeros((time, experts.count))), 0)
        routes = _padded(trial.routes.get(layer, np.full((time, experts.chosen), -1, np.int32)), -1)
        probe = probe.replace(noise=probe.noise.replace(jitter=jitter))
        return Options(self._context, arithmetic=arithmetic, routes={layer: routes}, record=True, probe=probe)

    def _probe(self, place: Place, trial: Trial) -> _Probe:
        tweaks = trial.tweaks.get(place, self.untweaked[place])
        seed = trial.seed * (self.spec.layers + 1) + (self.spec.layers if place is None else place)
        return _Probe(tweaks, Noise.of(trial.profile, tweaks.spec, seed) if trial.profile else Noise.silent())

    def _output(self, stage: Stage, stream: Array, trial: Trial) -> np.ndarray:
        wanted = slice(stage.first_position, len(stage.tokens))
        if stage.end == "stream":
            return np.asarray(stream)[0, wanted]
        controls = Controls(self.arithmetic if trial.profile else EXACT, probe=self._probe(None, trial))
        if not stage.input_normed:
            stream = _final_norm(self.spec.head, self._driver.head_weights, stream, controls)
        normed = np.asarray(stream)[0, wanted]
        if stage.end == "normed":
            return normed
        logits, size = np.empty((len(normed), self.spec.vocab)), min(tiles().queries, bucket(len(normed)))
        for first, matrix in self._driver.head_slices():
            for start in range(0, len(normed), size):
                rows = normed[start : start + size]
                part = _logits(self.spec.head, matrix, np.pad(rows, [(0, size - len(rows)), (0, 0)])[None], controls)
                logits[start : start + size, first : first + matrix.rows] = np.asarray(part)[0, : len(rows)]
        return logits[:, : stage.output.array.shape[1]]


def _padded(rows: np.ndarray, filling: int) -> Any:
    """[time, width] as a batch of one, of a bucket's length."""
    return np.pad(rows, [(0, bucket(len(rows)) - len(rows)), (0, 0)], constant_values=filling)[None]


def _engine(controls: Controls, stream: Array) -> Engine:
    return Engine(controls, jax.numpy.zeros(stream.shape[:2], np.int32))  # nothing in the head depends on position


@compiled_with("spec")
def _final_norm(spec: Head, weights: Weights, stream: Array, controls: Controls) -> Array:
    return _engine(controls, stream).tap("head_normed", head.head_input(*controls.rewritten(spec, weights), stream))


@compiled_with("spec")
def _logits(spec: Head, matrix: Matrix, normed: Any, controls: Controls) -> Array:
    engine = _engine(controls, normed)
    logits = head.project(controls.rewritten(spec, {})[0], engine.operand("head_in", normed), matrix)
    return logits if spec.softcap is None and spec.divisor == 1 else engine.tap("update", logits)
