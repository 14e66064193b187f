"""The fixtures of tests/evaluation and tests/cli."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.evaluation import tiny


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.with_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def model_with_bos(tmp_path_factory):
    return tiny.with_tokenizer(tmp_path_factory.mktemp("model_with_bos"), bos=True)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_bytes(tiny.TEXT.encode())
    return tmp_path / "text.txt"


@pytest.fixture
def python(tmp_path_factory):
    """Starts Python on the CPU. The processes share their compiled programs, and none outlives its test."""
    started = []

    def start(*arguments, **variables):
        own = {"XDG_CACHE_HOME": str(tmp_path_factory.getbasetemp() / "cache"), "JAX_PLATFORMS": "cpu"}
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=Path(__file__).parents[2],
            env=os.environ | own | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()
