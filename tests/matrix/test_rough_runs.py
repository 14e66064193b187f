"""The noisy runs that are meant to be in float32 stay so, in every kind of layer."""

import jax
import numpy as np
import pytest

import jaxref
from jaxref.diagnosis.dumps.values import Values
from jaxref.diagnosis.engine import simulator
from jaxref.diagnosis.engine.simulator import Simulator, Stage, Trial
from jaxref.diagnosis.precisions import Precision, Profile
from jaxref.running.executor import Executor
from tests.matrix.test_tracing import _families


@pytest.mark.usefixtures("x64")
@_families(in_ci=["qwen3_next"])
def test_no_hook_widens_a_rough_run(family, folder_of, monkeypatch):
    def only_traced(executor, program, part, common, rows):
        shapes = jax.eval_shape(lambda *operands: program(part, None, *operands), common, rows)
        return jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), shapes)

    monkeypatch.setattr(Executor, "_call", only_traced)
    monkeypatch.setattr(simulator, "float32_pays", lambda work: True)
    model = jaxref.load(folder_of(family))
    stage = Stage(np.zeros(9, np.int32), range(model.spec.layers), "logits", Values(np.zeros((9, model.spec.vocab))))
    outcome = Simulator(Executor(model), 16).run(stage, Trial(profile=Profile(Precision.BF16), rough=True))
    assert outcome.values.dtype == np.float32
