"""What users stored with a release opens whole, and resumes to the result that the release gave."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from tests.release import stored
from tests.release.commands import printed
from tests.release.stored import RECORDS, differences, each

EXACT = 1e-10
# A difference in float64's last places can move a value that is stored as float32 by one place.
FLOAT32 = 1e-6


@pytest.mark.parametrize(("release", "line"), each("unfinished evaluations"))
def test_an_evaluation_killed_within_a_document_resumes(release, line, workplace):
    recorded = RECORDS[release]["unfinished evaluations"][line]
    assert 0 < recorded["summary"]["resumed_windows"] < recorded["summary"]["windows"]
    found = {"summary": printed(line), **stored.rows(line.split()[-1])}
    assert differences(recorded, found, EXACT) == []


@pytest.mark.parametrize(("release", "line"), each("finished evaluations"))
def test_an_evaluation_still_knows_its_model_and_tokenizer(release, line, workplace):
    recorded = RECORDS[release]["finished evaluations"][line]
    assert differences(recorded | {"resumed_windows": recorded["windows"]}, printed(line), EXACT) == []


@pytest.mark.parametrize(
    ("release", "line", "kind"),
    [(*pair, kind) for kind in ("unfinished bakes", "finished bakes") for pair in each(kind)],
    ids=lambda text: text.split()[-1],
)
def test_a_bake_resumes_or_is_exported_again(release, line, kind, workplace):
    recorded, out = RECORDS[release][kind][line], workplace / line.split()[-1]
    if kind == "finished bakes":
        assert differences(recorded["model"], stored.weight_sums(out / "model"), EXACT) == []
    # A bake that began again would end alike. Only one that resumes keeps this mark, in a loss that nothing reads.
    (history,) = out.glob("checkpoints/step-*/history.json")
    first_loss = repr(next(iter(recorded["report"]["phases"].values()))["losses"][0])
    assert history.read_text().count(first_loss) == 1
    history.write_text(history.read_text().replace(first_loss, "123.0"))
    report = printed(line)
    losses = next(iter(report["phases"].values()))["losses"]
    assert losses[0] == 123
    losses[0] = float(first_loss)

    assert report["bytes"].keys() >= recorded["report"]["bytes"].keys() and isinstance(report["verdict"], str)
    promised = {key: value for key, value in recorded["report"].items() if key not in ("bytes", "verdict")}
    assert differences(promised["phases"], report["phases"], EXACT) == []
    assert differences(promised, report, FLOAT32) == []
    assert differences(recorded["model"], stored.weight_sums(out / "model"), FLOAT32) == []


@pytest.mark.parametrize(("release", "pair"), each("skills"))
def test_a_skill_computes_what_it_did(release, pair, workplace):
    assert stored.loss_with(*pair.split()) == pytest.approx(RECORDS[release]["skills"][pair], rel=EXACT)


@pytest.mark.parametrize(("release", "pair"), each("adapters"))
def test_an_adapter_computes_what_it_did(release, pair, workplace):
    loss = stored.loss_with(*pair.split(), "--adapter")
    assert loss == pytest.approx(RECORDS[release]["adapters"][pair], rel=EXACT)


@pytest.mark.parametrize(("release", "line"), each("dumps"))
def test_a_dump_opens_whole(release, line, workplace):
    assert differences(RECORDS[release]["dumps"][line], printed(line), EXACT) == []


@pytest.mark.parametrize("release", RECORDS)
def test_logits_and_gradients_are_written_as_they_were(release, workplace):
    printed(f"{stored.LOGITS} new.npz")
    printed(f"{stored.GRADIENTS} new.safetensors")
    with np.load("logits.npz") as old, np.load("new.npz") as new:
        pairs = [(dict(old), dict(new)), (load_file("grads.safetensors"), load_file("new.safetensors"))]
    if (workplace / "captures.npz").exists():
        printed(f"{stored.CAPTURES} new.npz")
        with np.load("captures.npz") as old, np.load("new.npz") as new:
            pairs.append((dict(old), dict(new)))
    for old, new in pairs:
        for name in old:
            np.testing.assert_allclose(new[name], old[name], rtol=0, atol=EXACT, strict=True)
    with safe_open("grads.safetensors", "np") as old, safe_open("new.safetensors", "np") as new:
        assert new.metadata().keys() >= old.metadata().keys()
        assert float(new.metadata()["loss"]) == pytest.approx(float(old.metadata()["loss"]), rel=EXACT)


@pytest.mark.parametrize(
    ("found", "count"),
    [({"a": [1.0, "x"], "new": 0}, 0), ({"a": [1.001, "y"]}, 2), ({"a": [1.0]}, 1), ({"a": [np.nan, "x"]}, 1), ({}, 1)],
)
def test_only_additions_to_a_result_pass(found, count):
    assert len(differences({"a": [1.0, "x"]}, found, EXACT)) == count
