"""A packed row is judged as its sequences, and the report counts in the row."""

import numpy as np
import pytest

import jaxref
from tests.cases import checkpoint, flowing
from tests.diagnosis.engines import TOKENS, top_entries
from tests.evaluation.tiny import result
from tests.packed_rows import ids_of, scores_of
from tests.tiny import model_of

IDS = ids_of([20, 1, 27])


def dump_of(model, ids=IDS, **given):
    state = jaxref.init_state(model, capacity=64, dtype=np.float32)
    out = jaxref.forward(model, state, TOKENS[None], position_ids=ids, residuals=True, **given)
    return {"tokens": TOKENS, "logits": np.array(out.logits[0]), "layers": np.array(out.residuals[:, 0])}, out.captured


def check(model, **given):
    return jaxref.check(model, **{"position_ids": IDS, "precision": "f32", "cause": False} | given)


def forms_of(model, ids):
    dump, captured = dump_of(model, ids, capture=["0.mixer.pattern", "0.mixer.scores", "0.mixer.out"])
    logits, rows = dump["logits"], np.array([3, 19, 30, 31, 45])
    scores = np.where(IDS[1:] > 0, scores_of(logits.astype(float), TOKENS, IDS), 99).astype(np.float32)
    padded = {"tokens": TOKENS, "logits": logits, "position_ids": IDS, "attention_mask": np.ones(48, int)}
    return {
        "whole": (dump, 20),
        "last rows": ({"tokens": TOKENS, "logits": logits[25:]}, 25),
        "some rows": ({"tokens": TOKENS, "logits": logits[rows], "positions": rows}, 30),
        "top": (top_entries(dump, 5), 20),
        "rollout": ({"tokens": TOKENS, "log_probs": scores}, 21),
        "sites": ({"tokens": TOKENS, "sites": dict(captured)}, 20),
        "padded": ({name: np.pad(each, [(3, 2), (0, 0)][: each.ndim]) for name, each in padded.items()}, 20),
    }


@pytest.mark.parametrize(
    "form",
    ["whole", "some rows", "rollout", "sites"]
    + [pytest.param(form, marks=pytest.mark.thorough) for form in ("last rows", "top", "padded")],
)
def test_a_sound_row_passes_and_one_that_is_read_straight_through_does_not(llama, form):
    assert check(llama, **forms_of(llama, IDS)[form][0]).verdict == "rounding"
    dump, first = forms_of(llama, np.arange(48))[form]
    report = check(llama, **dump)
    assert (report.verdict, report.first_position, report.packed_row, report.mismatch) == ("fault", first, 0, None)


def test_a_batch_may_mix_packed_rows_with_others(llama):
    plain, packed = (dump_of(llama, ids)[0]["logits"] for ids in (np.arange(48), IDS))
    batch = {"tokens": [TOKENS] * 2, "position_ids": [np.arange(48), IDS]}
    assert check(llama, **batch, logits=[plain, packed]).verdict == "rounding"
    packed[40, 7] = np.nan
    report = check(llama, **batch, logits=[plain, packed])
    assert (report.packed_row, report.sequence, report.first_position, report.non_finite.position) == (1, 3, 40, 40)
    assert "of packed row 1, at position 40" in flowing(report)


def test_what_a_packed_row_leaves_unclear_is_refused(llama):
    dump = dump_of(llama)[0]
    with pytest.raises(jaxref.InputError, match="Token 23 of row 0 has 3, where 2 would go on"):
        check(llama, **dump, position_ids=IDS + (np.arange(48) == 23))
    with pytest.raises(jaxref.InputError, match="greedy_from must lie after"):
        check(llama, **dump, greedy_from=10)


def test_gradients_of_a_packed_row(tmp_path):
    model = model_of(name := "qwen3_moe")
    sound, crossing = (
        {tensor: each.astype(np.float32) for tensor, each in jaxref.grads(model, TOKENS, "*.1.*", **given).items()}
        for given in ({"position_ids": IDS}, {"mask": IDS > 0})
    )
    for grads, verdict in ((sound, "rounding"), (crossing, "fault")):
        assert (
            jaxref.check_grads(model, TOKENS, grads, position_ids=IDS, precision="f32", cause=False).verdict == verdict
        )
    arrays = {f"grad/{tensor}": each for tensor, each in sound.items()}
    np.savez(tmp_path / "dump.npz", **dump_of(model)[0], position_ids=IDS, **arrays)
    report = result("check", checkpoint(name), tmp_path / "dump.npz", "--precision", "f32")
    assert report["verdict"] == report["gradients"]["verdict"] == "rounding"
