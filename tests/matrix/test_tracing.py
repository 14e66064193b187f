"""The features' programs, traced but not compiled. That is cheap, and finds most faults.

CI traces a step and the hooks of enough families to meet every setting of every part of a spec, and the backward
pass of enough to meet every part. `make test-matrix` traces everything.
"""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxref
from jaxref.architectures.registry import FAMILIES, spec_from_config
from jaxref.diagnosis.engine.faults import Faults
from jaxref.diagnosis.engine.noise import Noise
from jaxref.diagnosis.precisions import Precision, Profile
from jaxref.kernels.span import Span
from jaxref.layers.declaration import with_each
from jaxref.loading.opening import open_checkpoint
from jaxref.running.advancing import advanced, grown, laid_out
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from jaxref_training.chunk_file import Chunks
from jaxref_training.loss import Teacher, loss_and_gradient
from jaxref_training.methods import methods_of
from jaxref_training.settings import BakeSettings
from tests.architectures.variants import family_config
from tests.evaluation.test_tpu_export import as_on_a_tpu, assert_lowers_from_residues, assert_lowers_in_float32, span_of  # noqa: F401
from tests.test_precision import faults


@functools.cache
def _settings_in_use(family):
    """Each class of its spec, with each field that is switched on."""
    found = set()

    def note(part):
        for field in dataclasses.fields(part):
            if (value := getattr(part, field.name)) != field.default and value is not None:
                found.add((type(part), field.name, type(value)))
        return part

    with_each(spec_from_config(family_config(family)), note)
    return found


def _parts_in_use(family):
    return {kind for kind, *_ in _settings_in_use(family)}


def _covering(in_use):
    lacking, chosen = {family: in_use(family) for family in FAMILIES}, []
    while new := lacking[family := max(lacking, key=lambda family: len(lacking[family]))]:
        lacking, chosen = {family: own - new for family, own in lacking.items()}, [*chosen, family]
    return chosen


def _families(in_ci):
    marks = {family: pytest.mark.thorough if family in in_ci else pytest.mark.matrix for family in FAMILIES}
    return pytest.mark.parametrize("family", [pytest.param(family, marks=mark) for family, mark in marks.items()])


def _shapes(tree):
    return jax.tree.map(lambda array: (array.shape, array.dtype), tree)


@pytest.mark.usefixtures("x64")
@_families(in_ci=_covering(_settings_in_use))
def test_a_streamed_step_is_in_float64_and_gives_a_state_that_can_grow(family, folder_of):
    executor = Executor(open_checkpoint(folder_of(family)), budget=0)
    small, large = (jax.eval_shape(functools.partial(jaxref.init_state, executor.spec, 2, size)) for size in (24, 64))

    def step(state):
        finished = executor.run(span_of(1), state, Options(24))
        assert _shapes(grown(advanced(finished), 64).blocks) == _shapes(large.blocks)
        return executor.all_logits(finished)

    assert faults(step, small) <= {"narrow pure_callback"}


@pytest.mark.usefixtures("x64")
@_families(in_ci=_covering(_settings_in_use))
def test_the_hooks_of_check_and_of_roundings_fit_every_site(family, folder_of):
    model = jaxref.load(folder_of(family))
    spec, profile = model.spec, Profile(Precision.BF16)
    places = None, *range(spec.layers)
    hooks = {place: (Faults.none(spec, place, 16), Noise.of(profile, spec, place, 0)) for place in places}
    options = Options(16, arithmetic=jaxref.Arithmetic("int8", "f16+from:4", "bf16"), record=True, hooks=hooks)

    def run(model):
        executor = Executor(model)
        return executor.all_logits(executor.run(Span.of([np.zeros(9)], 16), None, options))

    assert _shapes(jax.eval_shape(run, model)) == ((1, 16, spec.vocab), np.float64)


@pytest.mark.usefixtures("as_on_a_tpu")
@_families(in_ci=["glm_moe_dsa"])
def test_decoding_lowers_for_tpu(family, folder_of):
    stacked, options = Executor(open_checkpoint(folder_of(family))).placed, Options(32, np.dtype(np.float32))

    def decode(model, span, state):
        executor = Executor(model)
        finished = executor.run(span, state, options)
        return executor.all_logits(finished), advanced(finished)

    state = jax.eval_shape(
        lambda: laid_out(Executor(stacked), jaxref.init_state(stacked.spec, 2, 32, dtype=np.float32))
    )
    assert_lowers_in_float32(decode, stacked, span_of(1), state)


@pytest.mark.usefixtures("as_on_a_tpu")
@_families(in_ci=[])
def test_float64_lowers_for_tpu(family, folder_of):
    assert_lowers_from_residues(jaxref.load(folder_of(family)))


@pytest.mark.usefixtures("as_on_a_tpu")
@_families(in_ci=_covering(_parts_in_use))
def test_the_backward_pass_of_a_bake_lowers_for_tpu(family, folder_of):
    (method,), model = (
        methods_of(BakeSettings.of({"recipe": "lora", "dtype": "float32"})),
        jaxref.load(folder_of(family)),
    )
    chunks = Chunks(np.ones((1, 16), np.int32), np.ones((1, 16), bool))
    lesson = Teacher(model, method.dtype, None).lesson(chunks)

    def gradient(model, trained, lesson):
        return loss_and_gradient(method, None, model, trained, [lesson])

    assert_lowers_in_float32(gradient, model, method.initial(model), lesson)
