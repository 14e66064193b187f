import contextlib
import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from jaxref import JaxrefError
from jaxref_training import bake, phases
from jaxref_training.checkpoints import Checkpoints
from jaxref_training.folder import BakeFolder
from tests.evaluation import tiny
from tests.training.cases import DATA, LLAMA, MASK, files_of, tensors_of, write_tokens

pytestmark = pytest.mark.usefixtures("no_plot")


def assert_same_result(out, unbroken, tolerance=0.0):
    report = json.loads((out / "report.json").read_text())
    for key in ("base", "mask", "polish", "masked", "pruned"):
        assert report[key] == pytest.approx(unbroken.report[key], rel=tolerance, abs=0)
    for name, phase in unbroken.report["phases"].items():
        assert report["phases"][name]["losses"] == pytest.approx(phase["losses"], rel=tolerance, abs=0)
    found, expected = tensors_of(out / "model"), tensors_of(unbroken.out / "model")
    assert found.keys() == expected.keys()
    for name in expected:  # a difference in float64's last places can move a float32 by one place
        np.testing.assert_allclose(found[name], expected[name], rtol=2**-23 if tolerance else 0, atol=0)


@contextlib.contextmanager
def largest_file(size):
    """Writing past it fails as writing to a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(scope="module")
def on_four_devices(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("four")
    command = [sys.executable, "-m", "tests.training.four_devices", corpus, folder]
    done = subprocess.run(command, cwd=DATA.parents[1], capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    return folder


@pytest.mark.thorough
def test_four_devices_equal_one(on_four_devices, unbroken):
    assert_same_result(on_four_devices / "whole", unbroken, 1e-11)


@pytest.mark.thorough
def test_a_run_killed_on_four_devices_resumes_on_one(on_four_devices, unbroken, corpus):
    out = on_four_devices / "killed"
    assert (out / ".unfinished").exists() and not (out / "model").exists()
    bake(LLAMA, corpus, out, devices=1, **MASK)
    assert_same_result(out, unbroken, 1e-11)


def test_a_kill_at_any_rename_resumes_to_the_same_bits(unbroken, corpus, tmp_path, monkeypatch):
    out, states, rename = tmp_path / "out", [], Path.rename

    def copy_as_a_kill_leaves_it(path, target):
        if path.is_relative_to(out) and "arrays" not in str(path):
            states.append(shutil.copytree(out, tmp_path / f"killed-{len(states)}"))
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copy_as_a_kill_leaves_it)
        bake(LLAMA, corpus, out, **MASK)
    assert len(states) == 10  # four checkpoints come, three go, and three outputs come
    for state in states:
        bake(LLAMA, corpus, state, **MASK)
        assert_same_result(state, unbroken)
        assert not (state / ".unfinished").exists()


def test_a_finished_bake_exports_again_without_training(finished, unbroken, corpus, monkeypatch):
    monkeypatch.delattr(phases, "train_step")
    report = bake(LLAMA, corpus, finished, **MASK | {"widths": "per-layer"})
    assert report["written"] == pytest.approx(unbroken.report["written"], rel=1e-12)
    assert unbroken.report["pruned"] < report["pruned"] <= report["masked"]


def test_another_base_corpus_or_recipe_is_refused(finished, corpus, tmp_path):
    before = files_of(finished)
    for model, text, changes, named in [
        (LLAMA / "model.gguf", corpus, {}, "another base"),
        (LLAMA, write_tokens(tmp_path / "other.npy", seed=5), {}, "another corpus"),
        (LLAMA, corpus, {"seed": 1}, "other settings: --seed was 0, not 1"),
        (LLAMA, corpus, {"recipe": "lora"}, "--recipe was mask, not lora"),
    ]:
        with pytest.raises(JaxrefError, match=named):
            bake(model, text, finished, **MASK | changes)
    assert files_of(finished) == before


@pytest.mark.parametrize("name", ["report.json", "model/notes.txt", "skill", "checkpoints/step-3/x", "bake.json"])
def test_a_file_in_the_way_of_a_new_bake_is_left_alone(name, corpus, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(JaxrefError, match=f"{name.split('/')[0]} is in the way"):
        bake(LLAMA, corpus, tmp_path, **MASK)
    assert files_of(tmp_path) == {name: b"{}"}


@pytest.mark.parametrize("name", ["model/README.md", "model/config.json", "report.json"])
def test_an_output_that_the_user_changed_is_left_alone(name, finished, corpus):
    (finished / name).write_text("mine")
    before = files_of(finished)
    with pytest.raises(JaxrefError, match=f"{name} is in the way"):
        bake(LLAMA, corpus, finished, **MASK)
    assert files_of(finished) == before


def test_two_bakes_cannot_share_a_folder(corpus, tmp_path):
    with BakeFolder.locked(tmp_path), pytest.raises(JaxrefError, match="another bake is running"):
        bake(LLAMA, corpus, tmp_path, **MASK)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(unbroken, corpus, tmp_path, monkeypatch):
    train_step = phases.train_step

    def spoilt_at_the_third(method, mesh, model, training, lessons):
        spoilt = [(batch._replace(shares=batch.shares * np.nan), aim) for batch, aim in lessons]
        return train_step(method, mesh, model, training, spoilt if int(training.step) == 2 else lessons)

    with monkeypatch.context() as patch, pytest.raises(JaxrefError, match=r"not finite at step 3 .*step-2"):
        patch.setattr(phases, "train_step", spoilt_at_the_third)
        bake(LLAMA, corpus, tmp_path, **MASK)
    bake(LLAMA, corpus, tmp_path, **MASK)
    assert_same_result(tmp_path, unbroken)


def test_a_full_disk_is_named_and_loses_no_checkpoint(unbroken, corpus, tmp_path):
    # The mask's checkpoints fit, and the polish's do not.
    reason = os.strerror(errno.EFBIG)
    with largest_file(50_000), pytest.raises(JaxrefError, match=f"cannot write a checkpoint.*{reason}.*step-4"):
        bake(LLAMA, corpus, tmp_path, **MASK)
    bake(LLAMA, corpus, tmp_path, **MASK)
    assert_same_result(tmp_path, unbroken)

    before = files_of(tmp_path)
    with largest_file(150_000), pytest.raises(JaxrefError, match=f"cannot write the results.*{reason}.*step-8"):
        bake(LLAMA, corpus, tmp_path, **MASK)
    assert files_of(tmp_path) == before


def test_a_damaged_checkpoint_is_named(finished, corpus):
    for path in (finished / "checkpoints").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(JaxrefError, match="step-8 is damaged"):
        bake(LLAMA, corpus, finished, **MASK)


@pytest.mark.parametrize("sample", ["bake-1", "bake-2"])
def test_a_checkpoint_from_before_rehearsal_resumes_without_it(sample, corpus, tmp_path):
    out, fresh = shutil.copytree(DATA / "formats" / sample, tmp_path / "out"), tmp_path / "fresh"
    assert Checkpoints(BakeFolder(out)).load().steps == 2
    as_begun = {name: value for name, value in MASK.items() if name not in ("recipe", "anchor")}
    with pytest.raises(JaxrefError, match="--rehearsal was 0, not 8"):
        bake(LLAMA, corpus, out, **as_begun, rehearsal=8)
    bake(LLAMA, corpus, out, **as_begun)
    report = bake(LLAMA, corpus, fresh, **MASK | {"anchor": 0})
    assert_same_result(out, SimpleNamespace(out=fresh, report=report), 1e-11)


@pytest.mark.thorough
def test_an_anchored_bake_of_records_from_before_packing_ends_as_it_would_have(tmp_path):
    """The sample was begun by 0.2.0, which went on to the figures below."""
    out = shutil.copytree(DATA / "formats" / "bake-1-records", tmp_path / "out")
    records = [{"prompt": f"{number} is", "answer": " odd" if number % 2 else " even"} for number in range(12)]
    settings = {"chunk": 16, "held_out": 3, "batch": 3, "eval_every": 2, "polish_steps": 4, "lora_rank": 2}
    report = bake(tiny.with_tokenizer(tmp_path / "m"), records, out, recipe="lora", anchor=0.5, **settings)
    assert report["phases"]["polish"]["losses"] == pytest.approx(
        [6.817619142434134, 6.545315588532757, 6.971526969115309, 6.593425138085031], rel=1e-10
    )
    assert report["polish"] == pytest.approx(584.9358236239108, rel=1e-10)


def test_a_kept_checkpoint_resumes(unbroken, corpus, tmp_path):
    out = shutil.copytree(DATA / "formats" / "bake-3", tmp_path / "out")
    assert Checkpoints(BakeFolder(out)).load().steps == 2
    bake(LLAMA, corpus, out, **MASK)
    assert_same_result(out, unbroken, 1e-11)


def test_a_later_format_is_refused(finished, corpus):
    manifest = json.loads((finished / "bake.json").read_text())
    (finished / "bake.json").write_text(json.dumps(manifest | {"format_version": 4}))
    with pytest.raises(JaxrefError, match="format version 4"):
        bake(LLAMA, corpus, finished, **MASK)


@pytest.mark.parametrize("name", ["run[1]", "a**b", "a\\b"])
def test_a_folders_name_is_not_taken_for_a_pattern(name, unbroken, tmp_path):
    record = Checkpoints(BakeFolder(unbroken.out)).load()
    with BakeFolder.locked(tmp_path / name) as folder:
        Checkpoints(folder).save(record)
        np.testing.assert_equal(Checkpoints(folder).load().phases["mask"].best, record.phases["mask"].best)


def test_a_checkpoint_that_orbax_left_unmerged_is_read(finished):
    """So 0.2.0 left them in a folder such as run[1]."""
    expected, (saved,) = Checkpoints(BakeFolder(finished)).load(), (finished / "checkpoints").iterdir()
    shutil.rmtree(saved / "arrays" / "d")
    (saved / "arrays" / "manifest.ocdbt").unlink()
    digests = json.loads((saved / "digests.json").read_text())
    kept = {name: digest for name, digest in digests.items() if (saved / "arrays" / name).exists()}
    (saved / "digests.json").write_text(json.dumps(kept))
    np.testing.assert_equal(Checkpoints(BakeFolder(finished)).load().phases["mask"].best, expected.phases["mask"].best)
