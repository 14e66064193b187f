"""What a check does to save time on a large model changes nothing that it finds."""

from collections import Counter

import numpy as np
import pytest

import jaxref
from jaxref.diagnosis.engine import simulator
from jaxref.diagnosis.floors import routes
from jaxref.diagnosis.forward import verdicts
from jaxref.running import programs
from tests.cases import checkpoint
from tests.diagnosis.engines import float32_dump, with_weight, without_layers
from tests.running.test_streaming import Counting
from tests.tiny import model_of


@pytest.mark.parametrize(
    ("name", "share", "layers"),
    [
        ("llama", 0, True),
        ("llama", 0, False),
        pytest.param("llama", 0.6, False, marks=pytest.mark.thorough),
        pytest.param("qwen3_moe", 0.6, True, marks=pytest.mark.thorough),
        pytest.param("qwen3_moe", 0.6, False, marks=pytest.mark.thorough),
    ],
)
def test_a_streamed_model_is_read_three_times_at_most(name, share, layers):
    model, (spec, source) = model_of(name), jaxref.open(checkpoint(name))
    dump, counting = float32_dump(model) if layers else without_layers(float32_dump(model)), Counting(source)
    size = sum(info.nbytes for info in source.tensors.values())
    streamed = jaxref.Reference(spec, counting).with_cache_budget(int(share * size))
    report, expected = (jaxref.check(each, **dump, precision="f32") for each in (streamed, model))
    assert report.verdict == expected.verdict == "rounding"
    assert report.error_over_floor == pytest.approx(expected.error_over_floor, rel=0.05)
    in_blocks = Counter(name for name, _ in counting.reads if "layers." in name or "blk." in name)
    assert 1 <= max(in_blocks.values()) <= 3
    assert sum(count for _, count in counting.reads) <= 3 * size


@pytest.fixture
def types_run(monkeypatch):
    """Any model counts as large. The list gets the type of each block's output."""
    types, blocks = [], programs.blocks

    def watched(*arguments):
        flow, effects = blocks(*arguments)
        types.append(flow.stream.dtype.name)
        return flow, effects

    monkeypatch.setattr(programs, "blocks", watched)
    monkeypatch.setattr(verdicts, "leaning_in", lambda *_, **__: None)  # its runs are not the floor's
    monkeypatch.setattr(simulator, "float32_pays", lambda work: True)
    return types


def test_a_floor_of_16_bits_is_the_same_from_float32(llama, types_run, monkeypatch):
    dump = without_layers(float32_dump(with_weight(llama, "1.gate", lambda weight: 1.01 * weight)))

    def counted(precision):
        types_run.clear()
        report = jaxref.check(llama, **dump, precision=precision, cause=False)
        return report, {name: count // llama.spec.layers for name, count in Counter(types_run).items()}

    rough, runs = counted("bf16")
    assert runs == {"float64": 1, "float32": 8}
    assert counted("f32")[1].keys() == {"float64"}
    monkeypatch.setattr(routes, "CLOSE", (0, np.inf))
    exact, runs = counted("bf16")
    assert runs == {"float64": 10, "float32": 8}
    assert rough.verdict == exact.verdict
    assert rough.smallest_fault == pytest.approx(exact.smallest_fault, rel=0.05)


def test_values_whose_squares_overflow_float32_still_have_a_floor(llama, clean, types_run):
    layers = clean["layers"].copy()
    layers[0, 5] *= 1e23
    report = jaxref.check(llama, clean["tokens"], layers=layers, precision="bf16", cause=False)
    assert (report.verdict, report.first_layer) == ("fault", 0)
    assert len(report.stages) == llama.spec.layers
