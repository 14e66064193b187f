"""Weights that come in pieces, from many threads, and while programs compile, are the same weights."""

import dataclasses
import os
import shutil
import threading

import jax
import numpy as np
import pytest

import jaxref
from jaxref.kernels import tiles as tuning
from jaxref.loading.opening import open_checkpoint
from jaxref.model import read_model
from jaxref.running import uploading
from jaxref.running.arriving import Arriving, arrived, on_arrival
from jaxref.running.compiling import compiled
from tests.cases import assert_close, checkpoint, random_tokens
from tests.running.test_streaming import Counting


@pytest.fixture
def in_pieces(monkeypatch):
    monkeypatch.setattr(uploading, "PIECE_BYTES", 1500)
    monkeypatch.setattr(tuning, "CPU", dataclasses.replace(tuning.CPU, stacks=True))


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("name", ["qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.thorough)])
def test_pieces_make_up_each_weight(name, stacked, in_pieces):
    opened = open_checkpoint(checkpoint(name))
    found, expected = arrived(uploading.start_model(opened, stacked=stacked)[0]), read_model(opened)
    for place in (None, *range(opened.spec.layers)):
        jax.tree.map(np.testing.assert_array_equal, found.weights_of(place), expected.weights_of(place))


def test_a_program_is_compiled_once_and_before_its_weights_are_waited_for():
    events = []

    def doubled(x):
        events.append("traced")
        return 2 * x

    late = Arriving(jax.ShapeDtypeStruct((3,), np.int32), lambda: events.append("waited") or jax.numpy.int32([1, 2, 3]))
    assert compiled(doubled)(on_arrival(lambda x: x[1:], late)).tolist() == [4, 6]
    assert events == ["traced", "waited"]


def test_a_read_that_fails_in_another_thread_is_the_callers_error(tmp_path, in_pieces):
    path = shutil.copy(checkpoint("llama") / "model.gguf", tmp_path)
    reference = jaxref.Reference.load(path)
    os.replace(shutil.copy(path, tmp_path / "new"), path)
    for _ in range(2):
        with pytest.raises(jaxref.CheckpointError, match="replaced"):
            reference.step_every([1, 2])


def test_a_users_source_is_read_in_the_users_thread(in_pieces):
    class Bound(Counting):
        def read(self, *arguments):
            assert threading.current_thread() is threading.main_thread()
            return super().read(*arguments)

    spec, source = jaxref.open(checkpoint("llama"))
    own, opened, tokens = (
        jaxref.Reference(spec, Bound(source)),
        jaxref.Reference.load(checkpoint("llama")),
        random_tokens(8),
    )
    assert_close(opened.step_every(tokens), own.step_every(tokens), 0)
