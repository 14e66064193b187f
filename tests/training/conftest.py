import shutil
from types import SimpleNamespace

import pytest

from jaxref_training import bake, baking
from tests.training.cases import LLAMA, MASK, write_tokens


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("corpus") / "tokens.npy")


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, corpus):
    """The shared bake, which no test may change."""
    folder = tmp_path_factory.mktemp("unbroken")
    other = write_tokens(folder / "other.npy", seed=1, count=48)
    return SimpleNamespace(
        out=folder / "out", other=other, report=bake(LLAMA, corpus, folder / "out", eval=other, **MASK)
    )


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy of its folder."""
    return shutil.copytree(unbroken.out, tmp_path / "out")


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing takes longer than a tiny bake does."""
    monkeypatch.setattr(baking, "plot_curves", lambda path, record: None)
