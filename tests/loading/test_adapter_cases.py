"""Adapters that PEFT wrote, with transformers' logits in true float64, if the environment names their folder."""

import os
from pathlib import Path

import numpy as np
import pytest

import jaxref
from tests.cases import assert_close

CASES = sorted(Path(folder).glob("*/adapter")) if (folder := os.environ.get("JAXREF_QUANTISED")) else []


@pytest.mark.parametrize("adapter", CASES, ids=[each.parent.name for each in CASES])
def test_an_adapter_gives_the_expected_logits(adapter):
    with np.load(adapter.with_name("expected.npz")) as expected:
        found = jaxref.Reference.load(adapter.with_name("base"), adapter=adapter).step_every(expected["tokens"])
        assert_close(found, expected["logits"], 1e-10)
