"""Checkpoints that each format's own library wrote. They are tried if the environment names their folder."""

import json
import os
from pathlib import Path

import numpy as np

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
