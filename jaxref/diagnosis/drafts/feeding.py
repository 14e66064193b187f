"""What a drafter reads of its target in a check: the engine's own values, or else the model's, with their noise."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxref.diagnosis.drafts.readings import Reading
from jaxref.diagnosis.dumps.dump import Dump
from jaxref.diagnosis.dumps.sites import row_shape
from jaxref.diagnosis.dumps.values import Values
from jaxref.diagnosis.engine.simulator import Simulator, Stage, Trial
from jaxref.diagnosis.forward.stages import stretches_of
from jaxref.diagnosis.precisions import Profile
from jaxref.diagnosis.reports.parts import TakenRoute
from jaxref.kernels.span import GivenEmbeddings, Span, pad_time
from jaxref.running.drafting import DraftExecutor, from_target

RUNS_KEPT = 48  # enough for the largest floor


class Target:
    """The values at some of the target's sites, as they would be in an engine that took the `calls` of this one."""

    def __init__(self, simulator: Simulator, dump: Dump, names: Iterable[str], calls: Sequence[TakenRoute]) -> None:
        self._simulator, self._time, wanted = simulator, len(dump.tokens), set(names)
        dump = replace(dump, logits=None) if not dump.layers else dump
        dumped = {each.site or "": each.output for stretch in stretches_of(simulator, dump) for each in stretch}
        self._given = {name: dumped[name] for name in wanted & dumped.keys() if len(dumped[name].array) == self._time}
        asked = {name: self._unknown(name) for name in wanted - dumped.keys()}
        stretches = stretches_of(simulator, replace(dump, sites={**dump.sites, **asked}))
        missing = ([each for each in stretch if each.site in wanted - self._given.keys()] for stretch in stretches)
        self._stretches: list[list[Stage]] = list(filter(None, missing))
        self._routes: dict[int, np.ndarray] = {}
        for call in calls:
            unforced = np.full((self._time, len(call.taken)), -1, np.int32)
            self._routes.setdefault(call.layer, unforced)[call.position] = call.taken
        self.values = functools.lru_cache(RUNS_KEPT)(self._values)

    @property
    def has_routers(self) -> bool:
        """Whether some router lies between what the engine gave and what the drafter reads."""
        routers, stages = self._simulator.spec.routers, (stretch[-1] for stretch in self._stretches)
        return any(layer in routers for stage in stages for layer in stage.layers)

    def _unknown(self, name: str) -> Values:
        shape = 1, self._simulator.sites[name][1].width
        return Values(np.zeros(shape, np.float32), known=np.zeros(shape, bool))

    def _values(self, profile: Profile | None, seed: int) -> dict[str, np.ndarray]:
        """[1, time, ...] for each name."""
        found, random = {}, np.random.default_rng(seed)
        for name, given in self._given.items():
            lost = given.unit if profile and given.unit > profile.unit else 0.0  # when it was stored
            found[name] = given.array * (1 + lost * random.uniform(-1, 1, given.array.shape))
        for stretch in self._stretches:
            run = self._simulator.start(stretch[-1], Trial(routes=self._routes, profile=profile, seed=seed))
            found |= {each.site or "": np.asarray(run.finished.captured[each.site or ""])[0] for each in stretch}
        shapes = {name: row_shape(self._simulator.sites[name][1], 0) for name in found}
        return {name: each[: self._time].reshape(1, -1, *shapes[name]) for name, each in found.items()}


class DraftSimulator(Simulator):
    """Each of its noisy runs is fed by another noisy run of the target."""

    def __init__(self, executor: DraftExecutor, context: int, target: Target, reading: Reading) -> None:
        super().__init__(executor, context, reading.drafter.first_position - reading.extra_rows)
        self._target, self._reading, self._embedded = target, reading, executor.drafter.ends.table[1]

    def span_of(self, tokens: np.ndarray, *beside: np.ndarray) -> Span:
        span = super().span_of(tokens, *beside)
        if self._reading.first_row != "zeroed":
            return span
        zeros, first = np.zeros((*span.tokens.shape, self._embedded)), np.asarray(span.slots) == 0
        return span.replace(embeddings=jax.device_put(GivenEmbeddings(zeros, first)))  # type: ignore[arg-type]

    def left_for(self, span: Span, trials: Sequence[Trial]) -> list[dict[str, Any]]:
        def placed(values: np.ndarray) -> np.ndarray:
            values = np.concatenate([np.zeros_like(values[:, : self._reading.extra_rows]), values], axis=1)
            return pad_time(values[:, : span.tokens.shape[1]], span.tokens.shape[1])

        runs = (self._target.values(trial.profile, trial.seed if trial.profile else 0) for trial in trials)
        return [from_target(self._reading.drafter, jax.tree.map(placed, values)) for values in runs]
