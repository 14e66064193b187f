import contextlib
import json
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pytest
from typer.testing import CliRunner

from jaxref import JaxrefError
from jaxref.boundary.figures import plus_or_minus
from jaxref_training import bake, cli
from jaxref_training.settings import BakeSettings, flag
from tests.training.cases import DATA, LLAMA, LORA, MASK, as_flags


@pytest.fixture
def command(monkeypatch, no_plot):
    """In this process, without the command's change to JAX's cache settings."""
    monkeypatch.setattr(cli, "computing", contextlib.nullcontext)
    return lambda *arguments: CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)


def test_flags_win_over_the_file_and_json_is_the_report(command, unbroken, corpus, tmp_path):
    (tmp_path / "bake.toml").write_text("mask-steps = 99\nchunk = 16\nshuffle = true")
    flags = as_flags({name: value for name, value in MASK.items() if name not in ("chunk", "shuffle")})
    done = command(LLAMA, corpus, "--out", tmp_path / "out", "--config", tmp_path / "bake.toml", "--json", *flags)
    assert json.loads(done.stdout) == json.loads((tmp_path / "out" / "report.json").read_text())
    assert json.loads(done.stdout)["written"] == unbroken.report["written"]
    assert "polish 4/4  loss " in done.stderr and " left" in done.stderr


def test_the_printed_report_has_the_figures_and_the_verdict(command, finished, unbroken, corpus):
    printed = command(LLAMA, corpus, "--out", finished, "--eval", unbroken.other, *as_flags(MASK)).stdout
    assert plus_or_minus(unbroken.report["written"], unbroken.report["written_stderr"]) in printed
    assert unbroken.report["verdict"] in printed
    figures = unbroken.report["eval"][0]
    assert f"{plus_or_minus(figures['after'], figures['after_stderr'])} after" in printed
    assert "{base:,} before, {model:,} after, -".format(**unbroken.report["parameters"]) in printed
    assert "PEFT" not in printed and "other text" in printed


def test_the_printed_report_names_an_adapter(command, corpus, tmp_path):
    printed = command(LLAMA, corpus, "--out", tmp_path / "out", *as_flags(LORA)).stdout
    assert "PEFT LoRA" in printed and (tmp_path / "out" / "adapter" / "adapter_config.json").exists()


def test_every_setting_is_a_flag_and_is_in_the_manual(command):
    usage, manual = command("--help").stdout, (DATA.parents[1] / "docs/reference/baking.md").read_text()
    for setting in fields(BakeSettings):
        assert flag(setting.name) in usage and f"`{flag(setting.name)}`" in manual


def test_bad_input_is_one_line_and_exit_2(tmp_path):
    arguments = [sys.executable, "-m", "jaxref_training", LLAMA, "text", "--out", tmp_path / "out", "--chunk", "1"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "--chunk must be a whole number from 2" in done.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mask_step": 3}, "did you mean 'mask_steps'"),
        ({"anchor": float("nan")}, "--anchor must be a number from 0 up"),
        ({"batch": True}, "--batch must be a whole number"),
        ({"target_sparsity": 5}, "--target-sparsity must be a fraction"),
        ({"recipe": "full"}, "--recipe must be prune, lora or mask"),
        ({"devices": 999}, "--devices is 999"),
        ({"export_type": "q8_0"}, "needs a GGUF base"),
        ({"config": LLAMA / "config.json"}, "not valid TOML"),
        ({"epochs": 2, "polish_steps": 2}, "not both"),
        ({"rehearsal": 2}, "--rehearsal must be 0, or"),
        ({"rehearsal": 999, "chunk": 8}, "reads at most 512"),
        ({}, "too short"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, message, corpus, tmp_path):
    with pytest.raises(JaxrefError, match=message):
        bake(LLAMA, corpus, tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_each_recipe_has_its_own_defaults_and_names_what_it_ignores():
    mask, lora = BakeSettings.of({"recipe": "mask"}), BakeSettings.of({"mask_steps": 5})
    assert (mask.polish_steps, mask.polish_rate, mask.warm_up, lora.recipe) == (120, 1e-5, 0, "lora")
    assert (mask.unread(), lora.unread()) == ([], ["--mask-steps"])
    prune = BakeSettings.of({"recipe": "prune"}).for_rows(100, packed=False)
    assert (prune.target_sparsity, prune.heal_steps, prune.unread(), mask.target_sparsity) == (0.1, 67, [], 0)


@pytest.mark.parametrize(
    ("given", "rows", "packed", "steps"),
    [
        ({}, 20, False, 40),
        ({}, 44, True, 160),
        ({}, 5, True, 40),
        ({"batch": 4}, 8000, True, 2000),
        ({"epochs": 1.5, "batch": 2}, 20, True, 15),
        ({"epochs": 1, "recipe": "mask"}, 20, False, 20),
    ],
)
def test_the_length_follows_the_corpus_and_the_rate_the_length(given, rows, packed, steps):
    settled = BakeSettings.of(given).for_rows(rows, packed)
    assert settled.polish_steps == steps and settled.for_rows(rows, packed) == settled
    assert settled.polish_rate == (
        1e-5 if "recipe" in given else pytest.approx(np.clip(0.08 * (1 + packed) / steps, 1e-4, 1e-3))
    )
