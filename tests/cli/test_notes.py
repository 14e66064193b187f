"""Every command says what was assumed of a model, and which of its roundings were not made."""

import json

import numpy as np
import pytest

from tests.checkpoint.test_scaled_tensors import fp8_twins
from tests.evaluation.tiny import WINDOW, result, run

ASSUMED, UNMADE = "use_cache is ignored", "asks an engine to round its activations"
LINES = {
    "eval": f"ids.npy --window {WINDOW}",
    "compare": f"MODEL ids.npy --window {WINDOW}",
    "compare --weights": "MODEL",
    "logits": "ids.npy --out out.npz",
    "grads": "ids.npy --out out.safetensors --only model.norm.weight",
    "generate": "ids.npy --max-tokens 1",
    "check": "dump.npz --precision f32",
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Its config asks for FP8 activations."""
    monkeypatch.chdir(tmp_path)
    np.save("ids.npy", np.arange(WINDOW))
    np.savez("dump.npz", tokens=np.arange(4), logits=np.full((4, 256), np.nan))  # a fault before anything is run
    return fp8_twins(tmp_path, "llama", [8, 16])[0]


@pytest.mark.parametrize("command", LINES)
def test_a_command_and_its_json_show_the_models_notes(model, command):
    rest = [model if word == "MODEL" else word for word in LINES[command].split()]
    line = *command.split(), model, *rest, "--ignore-key", "use_cache"
    plain = run(*line)
    for shown in (plain.out + plain.err, " ".join(json.loads(run(*line, "--json").out)["notes"])):
        assert ASSUMED in " ".join(shown.split()) and UNMADE in " ".join(shown.split())


def test_roundings_that_are_made_need_no_note_and_are_part_of_a_run(model):
    line = "eval", model, *LINES["eval"].split(), "--activations", "checkpoint", "--out", "out"
    assert result(*line)["notes"] == []
    with open("out/run.json") as file:
        assert json.load(file)["asked_roundings"]
    assert result(*line)["resumed_windows"] == 1
