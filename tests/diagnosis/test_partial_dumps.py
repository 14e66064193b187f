"""What people have: top log-probabilities, the last positions, and prompts that repeat."""

import json

import numpy as np
import pytest
from scipy.special import log_softmax

import jaxref
from jaxref.diagnosis.dumps import values
from jaxref.diagnosis.floors import judgement as measuring
from jaxref.errors import InputError
from tests.cases import flowing
from tests.diagnosis.engines import TOKENS, float32_dump, top_entries, with_part, with_weight, without_layers
from tests.tiny import model_of


def check(model, dump, **options):
    return jaxref.check(model, **dump, **{"precision": "f32", "cause": False} | options)


@pytest.fixture
def faulty(llama):
    return float32_dump(with_part(llama, 1, "mixer", scale=1.05 * llama.spec.blocks[1].mixer.scale))


@pytest.mark.parametrize("k", [1, 5, 20])
def test_the_top_entries_are_enough(llama, clean, faulty, k):
    assert check(llama, top_entries(clean, k)).verdict == "rounding"
    assert check(llama, top_entries(faulty, k)).verdict == "fault"


def test_top_logits_are_told_from_log_probabilities(llama, clean):
    dump = top_entries(clean, 8)
    report = check(llama, dump | {"logits": np.take_along_axis(clean["logits"], dump["top_ids"], -1)})
    assert report.verdict == "rounding" and "taken as logits" in report.notes[0]


def test_log_probabilities_that_were_normalised_after_truncation_are_a_fault(llama, clean):
    dump = top_entries(clean, 8)
    assert check(llama, dump | {"logits": log_softmax(dump["logits"], axis=-1)}).verdict == "fault"


@pytest.mark.parametrize("normalised", [False, True])
def test_minus_infinity_is_unknown_and_unknown_rows_hide_nothing(llama, clean, faulty, normalised):
    def masked(dump):
        logits = log_softmax(dump["logits"], axis=-1) if normalised else dump["logits"]
        logits = np.where(logits < np.sort(logits)[:, -10:-9], -np.inf, logits)
        logits[np.arange(len(logits)) % 4 != 3] = -np.inf
        return {"tokens": TOKENS, "logits": logits}

    assert check(llama, masked(clean)).verdict == "inconclusive"
    chosen = {"logits": masked(clean)["logits"][3::4], "positions": np.arange(3, 48, 4)}
    assert "over 12 of 48 tokens" in flowing(check(llama, masked(clean) | chosen))
    assert check(llama, masked(faulty)).first_position == 3


@pytest.mark.parametrize("wild", [1e27, np.finfo(np.float32).min])
@pytest.mark.parametrize("layers", [False, True])
def test_a_wild_value_is_the_engines_fault(llama, clean, wild, layers):
    clean["logits"][7, 3] = wild
    report = check(llama, clean if layers else without_layers(clean))
    assert (report.verdict, report.first_position, report.first_layer) == ("fault", 7, None)
    json.dumps(report.as_dict(), allow_nan=False)
    clean["layers"][0, 9, 3] = wild
    assert (check(llama, clean).first_layer, check(llama, clean).first_position) == (0, 9)


def test_layers_of_the_last_positions_name_the_layer(llama, clean, faulty):
    def last(dump):
        return {"tokens": TOKENS, "logits": None, "layers": dump["layers"][:, -9:]}

    assert check(llama, last(clean)).verdict == "rounding"
    report = check(llama, last(faulty))
    assert (report.verdict, report.first_layer, report.first_position) == ("fault", 1, len(TOKENS) - 9)


def test_a_fault_in_the_embedding_is_not_given_to_a_layer(llama, clean):
    embedding = llama.parameters(dtype=np.float32)["embedding"][TOKENS]
    report = check(llama, clean | {"layers": [1.01 * embedding, *clean["layers"]]})
    assert (report.first_layer, report.first_site) == (None, "embedding") and "in the embedding" in str(report)


def test_the_headline_takes_its_layer_and_its_position_from_one_stage(llama, clean):
    clean["layers"][0, 30:] *= 1.01
    clean["logits"][4:] *= 1.01
    report = check(llama, clean)
    assert (report.first_layer, report.first_position) == (0, 30)


def test_the_error_shows_which_sublayer_is_suspect(llama, faulty):
    assert check(llama, faulty).suspect == "mixer"
    for label, suspect in (("1.output", "mixer"), ("1.down", "ffn")):
        assert check(llama, float32_dump(with_weight(llama, label, lambda w: 1.1 * w))).suspect == suspect


def test_a_first_position_whose_rounding_hides_the_fault_does_not_blame_the_mixer(llama):
    """Trained models keep a huge vector there."""
    tokens = np.append(0, TOKENS[1:].clip(1))  # the first is unlike any other
    model = with_weight(llama, "embedding", lambda table: table.at[tokens[0]].multiply(2.0**24))
    report = check(model, float32_dump(with_weight(model, "1.down", lambda w: 1.1 * w), tokens))
    assert (report.first_layer, report.first_position) == (1, 1) and report.suspect != "mixer"


def test_logits_in_tiles_give_the_verdict_of_all_at_once(llama, clean, faulty, monkeypatch):
    whole = check(llama, without_layers(faulty))
    monkeypatch.setattr(values, "TILE_ELEMENTS", 1)
    monkeypatch.setattr(measuring, "KEPT_ELEMENTS", 1)
    monkeypatch.setattr(measuring, "FEWEST_KEPT_CHANNELS", 40)
    tiled = check(llama, without_layers(faulty))
    assert tiled.first_position == whole.first_position
    assert tiled.error_over_floor == pytest.approx(whole.error_over_floor, rel=0.1)
    clean["logits"][:, 101] += 1e-3
    assert check(llama, without_layers(clean)).verdict == "fault"


@pytest.mark.thorough
def test_statistics_that_are_compiled_equal_numpys(llama, faulty, monkeypatch):
    dumps = [faulty, top_entries(faulty, 5)]
    expected = [check(llama, dump) for dump in dumps]
    monkeypatch.setattr("jaxref.diagnosis.numpy_or_jax.on_accelerator", lambda: True)
    for dump, report in zip(dumps, expected, strict=True):
        assert check(llama, dump).stages[-1].scores == pytest.approx(report.stages[-1].scores, rel=0.02)


def test_one_error_made_again_and_again_is_no_fault(llama):
    tokens = np.full(48, 5)
    dump = float32_dump(llama, tokens)
    alike = {"tokens": tokens, "logits": np.repeat(dump["logits"][:1], 48, axis=0)}
    report = check(llama, alike)
    assert report.verdict == "rounding" and "tokens repeat" in report.notes[-1]
    assert check(llama, alike | {"logits": 1.001 * alike["logits"]}).verdict == "fault"


def test_a_report_says_what_a_wider_floor_cost(llama, clean):
    report = check(llama, without_layers(clean), kv="f16")
    assert report.rounding_cost > 20 and f"{report.rounding_cost:.2g} times as large" in str(report.notes)
    assert check(llama, clean).rounding_cost is None


@pytest.mark.thorough
def test_blas_can_be_declared():
    model = model_of("llama_q8_0")
    exact = without_layers(float32_dump(model))
    wide = check(model, exact, precision="llama.cpp-no-blas")
    jolts = np.random.default_rng(0).normal(size=exact["logits"].shape)
    dump = exact | {"logits": exact["logits"] + 0.6 * wide.smallest_fault * jolts}
    undeclared = check(model, dump, precision="llama.cpp")
    assert undeclared.verdict == "fault" and "declare llama.cpp-no-blas" in undeclared.notes[-1]
    assert check(model, dump, precision="llama.cpp-no-blas").verdict == "rounding"
    assert check(model, dump, precision="llama.cpp-blas").verdict == "fault"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"top_ids": np.zeros((48, 4), int)}, "one shape"),
        ({"top_ids": np.full((48, 3), 9999)}, "holds 9999"),
        ({"top_ids": np.zeros((48, 3))}, "whole numbers"),
        ({"top_ids": None}, "lacks its top_ids"),
        ({"logits": None}, "needs their log-probabilities"),
        ({"logits": np.full((48, 3), -np.inf)}, "nothing can be judged"),
        ({"logits": None, "top_ids": None}, "nothing to judge"),
    ],
)
def test_top_entries_that_do_not_fit_are_refused(llama, clean, change, words):
    with pytest.raises(InputError, match=words):
        check(llama, top_entries(clean, 3) | change)
