"""A source under a budget, which decides where its weights reside."""

import functools
from dataclasses import dataclass

from jaxref.checkpoint.source import Source, TensorInfo
from jaxref.kernels.precision import in_x64
from jaxref.loading.layout import Layout
from jaxref.running.budget import default_budget, model_bytes
from jaxref.running.executor import Executor
from jaxref.running.residence import read_into_memory
from jaxref.running.streaming import Streaming
from jaxref.spec import Spec


@dataclass(frozen=True)
class WeightStore:
    """Nothing is read until `executor` is first used."""

    spec: Spec
    layout: Layout
    source: Source
    budget: int | None = None

    @functools.cached_property
    @in_x64
    def executor(self) -> Executor:
        budget = default_budget() if self.budget is None else self.budget
        if model_bytes(self.layout, self.source) <= budget:
            return Executor(read_into_memory(self.spec, self.layout, self.source))
        return Executor(Streaming(self.spec, self.layout, self.source, budget))

    def info_of(self, layer: int | None, role: str) -> TensorInfo:
        return self.source.info(self.layout.of(layer)[role].names[0])
