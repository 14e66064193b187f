"""Every family, of which CI takes a few that between them have each feature that matters here."""

import pytest

import jaxref
from tests.cases import DATA

FOLDER = DATA / "families"


def stored_model(family):
    return jaxref.load(FOLDER / family)


def every_family(*in_ci):
    names = sorted(folder.name for folder in FOLDER.iterdir())
    assert set(in_ci) <= set(names)
    return [pytest.param(name, marks=pytest.mark.thorough if name in in_ci else pytest.mark.matrix) for name in names]
