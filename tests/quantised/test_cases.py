"""Checkpoints that each format's own library wrote. They are tried if the environment names their folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxref
from tests.cases import assert_close, for_each


def quantised_cases():
    if not (folder := os.environ.get("JAXREF_QUANTISED")):
        return []
    cases = [
        case | {"folder": Path(folder, case["case"])} for case in json.loads(Path(folder, "cases.json").read_text())
    ]
    return [case for case in cases if not (case["folder"] / "adapter").exists()]


@for_each(quantised_cases())
def test_a_librarys_own_file_has_the_logits_of_its_values(case):
    with np.load(case["folder"] / "expected.npz") as expected:
        logits = jaxref.Reference.load(case["folder"]).step_every(expected["tokens"])
        assert_close(logits, expected["logits"], case["tolerance"])


@pytest.mark.thorough
@for_each([case for case in quantised_cases() if case["case"] == "ct_w4a16_asym_actorder"])
def test_shards_on_two_devices_give_the_same_loss(case, tmp_path):
    with np.load(case["folder"] / "expected.npz") as expected:
        tokens, logits = expected["tokens"], expected["logits"][:-1]
    np.save(ids := tmp_path / "ids.npy", tokens)
    command = [
        sys.executable,
        "-m",
        "jaxref",
        "eval",
        case["folder"],
        ids,
        "--window",
        "40",
        "--shard-weights",
        "--json",
    ]
    devices = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    found = json.loads(subprocess.run(command, env=os.environ | devices, capture_output=True, check=True).stdout)
    losses = np.log(np.exp(logits).sum(axis=-1)) - logits[np.arange(len(logits)), tokens[1:]]
    assert found["devices"] == 2
    assert_close(found["nll"], losses.mean())
