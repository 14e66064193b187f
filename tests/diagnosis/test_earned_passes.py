"""Dumps in which every given value is right, and which must not pass for that alone."""

import numpy as np
import pytest
from scipy.special import log_softmax

import jaxref
from jaxref.diagnosis.floors.scores import Floor
from tests.cases import flowing
from tests.diagnosis.engines import TOKENS, arrays_of, dump_with_sites, kept, top_entries, with_weight, without_layers

ROWS, IDS = np.arange(48)[:, None], np.arange(256)


def check(model, dump, **options):
    return jaxref.check(model, **dump, **{"precision": "f32", "cause": False} | options)


UNKNOWN = {
    "from position 4 on": (lambda x: ROWS >= 4, "inconclusive"),
    "at the end": (lambda x: ROWS >= 44, "inconclusive"),
    "at every other position": (lambda x: ROWS % 2 == 0, "inconclusive"),
    "in half the vocabulary": (lambda x: IDS >= 128, "inconclusive"),
    "for the likeliest token": (lambda x: x == x.max(axis=1, keepdims=True), "inconclusive"),
    "at one position": (lambda x: ROWS == 9, "rounding"),
    "for a few banned tokens": (lambda x: IDS < 3, "rounding"),
    "below the top 10": (lambda x: x < np.sort(x)[:, -10:-9], "rounding"),
}


@pytest.mark.parametrize("where", UNKNOWN)
def test_logits_that_are_largely_unknown_are_inconclusive(llama, clean, where):
    hidden, verdict = UNKNOWN[where]
    report = check(llama, {"tokens": TOKENS, "logits": np.where(hidden(clean["logits"]), -np.inf, clean["logits"])})
    assert report.verdict == verdict and bool(report.unjudged) == (verdict == "inconclusive")


def test_the_assertion_raises_and_says_what_to_send(llama, clean):
    clean["logits"][4:] = -np.inf
    with pytest.raises(AssertionError, match="inconclusive") as raised:
        jaxref.testing.assert_matches(llama, **clean, precision="f32")
    assert "4 of 48 positions could be judged, and the first that could not is 4. Give" in flowing(raised.value)


def test_a_rows_only_log_probability_is_not_counted_as_judged(llama, clean):
    values = log_softmax(clean["logits"], axis=1)
    values[4:] = np.where(values[4:] == values[4:].max(axis=1, keepdims=True), -3.0, -np.inf)
    assert check(llama, {"tokens": TOKENS, "logits": values}).verdict == "inconclusive"


def test_scores_that_are_all_masked_are_inconclusive(llama):
    scores = dump_with_sites(llama)["sites"]["0.mixer.scores"]
    assert check(llama, {"tokens": TOKENS, "sites": {"0.mixer.scores": scores}}).verdict == "rounding"
    scores[:, :, 4:] = -np.inf
    assert check(llama, {"tokens": TOKENS, "sites": {"0.mixer.scores": scores}}).verdict == "inconclusive"


def test_a_floor_that_would_pass_constant_logits_is_inconclusive(llama, monkeypatch):
    measured = Floor.measured
    monkeypatch.setattr(Floor, "measured", lambda self: 1e7 * measured(self))  # as if rounding were that much coarser
    assert check(llama, {"tokens": TOKENS, "logits": np.zeros((48, 256))}).verdict == "inconclusive"


def listing(dump, ids):
    values = np.take_along_axis(log_softmax(dump["logits"], axis=1), ids, 1)
    return {"tokens": dump["tokens"], "logits": values, "top_ids": ids}


LISTS = {
    "of half the vocabulary": lambda x: np.argsort(-x[:, :128])[:, :20],
    "of one, of half the vocabulary": lambda x: np.argsort(-x[:, :128])[:, :1],
    "without the likeliest": lambda x: np.argsort(-x)[:, 1:21],
    "without the likeliest, once": lambda x: np.take_along_axis(np.argsort(-x), np.arange(20) + (ROWS == 30), 1),
    "that repeats its last": lambda x: np.argsort(-x)[:, np.arange(20).clip(max=17)],
}


@pytest.mark.parametrize("kind", LISTS)
def test_a_top_k_that_lacks_likely_tokens_is_a_fault(llama, clean, kind):
    report = check(llama, listing(clean, LISTS[kind](clean["logits"])), cause=True)
    assert (report.verdict, report.mismatch) == ("fault", "top_k") and "lacks token" in flowing(report)
    assert (report.first_position == 30) == kind.endswith("once")


@pytest.mark.parametrize("k", [0, 5])
def test_the_token_that_came_next_may_be_listed_beside_the_top_k(llama, clean, k):
    ids = np.concatenate([np.roll(TOKENS, -1)[:, None], np.argsort(-clean["logits"])[:, :k]], axis=1)
    assert check(llama, listing(clean, ids)).verdict == "rounding"


def test_rounding_may_change_which_tokens_are_in_the_top_k():
    case = kept("d026")
    model, dump = jaxref.load(case["checkpoint"]), without_layers(arrays_of(case))
    exact = jaxref.Reference.load(case["checkpoint"]).step_every(dump["tokens"])
    top = top_entries(dump, 20)
    assert (np.sort(top["top_ids"]) != np.sort(np.argsort(-exact)[:, :20])).any()
    assert check(model, top, precision="bf16").verdict == "rounding"


@pytest.mark.parametrize("sides", [(5, 0), (0, 5), (3, 2)])
def test_padding_is_left_out_whatever_it_holds(llama, clean, sides):
    def padded(array, *axes, value=np.nan):
        return np.pad(array, [sides if axis in axes else (0, 0) for axis in range(array.ndim)], constant_values=value)

    scores = dump_with_sites(llama)["sites"]["1.mixer.scores"]
    top, mask = top_entries(clean, 5), padded(np.ones(48, int), 0, value=0)
    common = {"tokens": padded(TOKENS, 0, value=0), "attention_mask": mask[None], "positions": mask.cumsum() - 1}
    whole = {"logits": padded(clean["logits"], 0), "layers": padded(clean["layers"], 1)}
    assert check(llama, common | whole) == check(llama, clean)
    last = {"logits": padded(top["logits"], 0)[-20:], "top_ids": padded(top["top_ids"], 0, value=-1)[-20:]}
    assert check(llama, common | last | {"sites": {"1.mixer.scores": padded(scores, 2, 3)}}).verdict == "rounding"
    whole["layers"][1, sides[0] + 7] *= 1.01
    assert check(llama, common | whole).first_position == 7


def test_an_engine_may_count_the_padding_and_so_round_larger_angles(llama):
    def logits(model):
        turned = np.float32(4000) * model.spec.blocks[0].mixer.rope.frequencies().astype(np.float32)
        state = jaxref.init_state(model.spec, capacity=64, dtype=np.float32)
        return jaxref.forward(model, state, TOKENS[None], hooks={"*.angle": lambda angle: angle + turned}).logits

    padded = {"tokens": np.pad(TOKENS, (4000, 0)), "attention_mask": np.arange(4048) >= 4000}
    assert check(llama, {"tokens": TOKENS, "logits": logits(llama)}).verdict == "fault"
    assert check(llama, padded, logits=logits(llama)).verdict == "rounding"
    assert check(llama, padded, logits=logits(with_weight(llama, "1.down", lambda w: 1.01 * w))).verdict == "fault"


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"attention_mask": np.arange(48) != 9}, "a 0 between two tokens"),
        ({"attention_mask": np.ones(47)}, "each of the 48 tokens"),
        ({"attention_mask": np.arange(48) // 16}, "a 0 or a 1"),
        ({"attention_mask": np.arange(48) < 40, "logits": np.zeros((1, 256))}, "calls padding"),
        ({"positions": np.arange(48) % 24}, "must count the tokens from 0"),
        ({"positions": np.arange(48) + 100}, "must count the tokens from 0"),
        ({"sites": {"0.out": np.zeros((48, 64))}}, "0.out is given twice"),
        ({"sites": {"logits": np.zeros((48, 256))}}, "logits is given twice"),
    ],
)
def test_what_could_not_be_used_is_refused(llama, clean, more, words):
    with pytest.raises(jaxref.JaxrefError, match=words):
        check(llama, clean | more)
