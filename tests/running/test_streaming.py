"""A budget changes what is held, and not the result."""

import os
import shutil

import jax
import numpy as np
import pytest

import jaxref
from jaxref.evaluation.scoring import row_scores
from jaxref.loading.checkpoint import Checkpoint
from jaxref.running import budget as budgets
from jaxref.running.batching import default_batch
from jaxref.running.budget import parse_bytes
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from jaxref.running.reader import Reader
from tests.cases import assert_close, checkpoint, random_tokens


class Counting(jaxref.Source):
    def __init__(self, inner):
        self.inner, self.tensors, self.reads = inner, inner.tensors, []

    def read(self, name, start=0, stop=None):
        data = self.inner.read(name, start, stop)
        self.reads.append((name, data.nbytes))
        return data


@pytest.mark.parametrize(
    ("name", "budget"),
    [pytest.param("qwen4_exp", 0, marks=pytest.mark.thorough), ("gpt_oss", 150_000), ("llama_q4_k_m_split", 100_000)],
)
def test_results_do_not_depend_on_the_budget(name, budget):
    resident, tokens = jaxref.Reference.load(checkpoint(name)), random_tokens(24)
    streamed = resident.with_cache_budget(budget)
    found = np.concatenate([streamed.step_every(piece) for piece in np.split(tokens, [12])])
    assert_close(found, resident.step_every(tokens), 1e-12)


@pytest.mark.thorough
def test_roundings_flips_and_calls_are_the_same_when_streamed():
    resident = jaxref.Reference.load(checkpoint("../arithmetic/hybrid_moe_q8_0.gguf"))
    resident = resident.with_activations("int8").with_kv_storage("f16").with_state_storage("bf16")
    resident.flip(jaxref.RoutingCall(0, 2))
    resident.flip(jaxref.RoundingCall(2, "head_in", 4, 9, 0))
    streamed, tokens = resident.with_cache_budget(1), random_tokens(40)
    assert_close(streamed.step_every(tokens), resident.step_every(tokens), 1e-12)
    assert any(getattr(call, "site", "").startswith("expert_hidden") for call in resident.near_calls())
    assert streamed.near_calls() == resident.near_calls()


def test_only_the_chosen_experts_and_rows_are_read_and_nothing_stays():
    spec, source = jaxref.open(checkpoint("qwen3_moe"))
    counting = Counting(source)
    reference = jaxref.Reference(spec, counting).with_cache_budget(40_000)
    assert counting.reads == []
    before = {id(array) for array in jax.live_arrays()}
    reference.step(5)
    assert sum(".experts." in name for name, _ in counting.reads) == spec.layers * 2 * 3
    assert [size for name, size in counting.reads if "embed" in name] == [2 * spec.width]
    assert max(size for name, size in counting.reads if "lm_head" in name) < source.tensors["lm_head.weight"].nbytes
    held = [array for array in jax.live_arrays() if id(array) not in before and array.dtype.name == "bfloat16"]
    assert sum(array.nbytes for array in held) == 2 * spec.width  # the last norm's gain


def test_windows_that_do_not_fit_together_still_share_one_reading(monkeypatch):
    spec, source = jaxref.open(checkpoint("llama"))
    counting, options, rows = Counting(source), Options(16), list(random_tokens(5, 17))
    streamed, resident = Executor(Checkpoint.of(spec, counting), budget=0), Executor(Checkpoint.of(spec, source))
    monkeypatch.setattr(budgets, "accelerator_memory", lambda: None)  # or a GPU's size would decide the batch
    monkeypatch.setattr(budgets, "HOST_BATCH_BYTES", 8 * budgets.activation_elements(spec, 40))
    assert default_batch(streamed, 16) == 2 < len(rows) <= default_batch(streamed, 16, options)
    with jax.enable_x64(True):
        assert_close(*(row_scores(Reader(each), rows, options) for each in (streamed, resident)), 1e-12)
    names = [name for name, _ in counting.reads if "layers." in name or "blk." in name]
    assert len(names) == len(set(names)) > 0


def test_a_file_replaced_while_streaming_is_an_error_that_keeps_the_state(tmp_path):
    path = shutil.copy(checkpoint("llama") / "model.gguf", tmp_path)
    reference = jaxref.Reference.load(path).with_cache_budget(140_000)
    reference.step(1)
    keys = reference.cached(0)[0]
    os.replace(shutil.copy(path, tmp_path / "new"), path)
    with pytest.raises(jaxref.CheckpointError, match="replaced"):
        reference.step(2)
    assert_close(reference.cached(0)[0], keys, 0)


def test_sizes_are_read_as_people_write_them():
    assert [parse_bytes(size) for size in (7, "7", "2GiB", "1.5 gb", "256mib", "3K")] == [
        7,
        7,
        2 << 30,
        1_500_000_000,
        256 << 20,
        3000,
    ]
    for size in (-1, "lots", "2 GiBs", 1.5, True, ""):
        with pytest.raises(jaxref.InputError):
            parse_bytes(size)
