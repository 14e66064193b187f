"""The package as users get it: in a fresh environment outside the checkout. `make test-package` runs these."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import jaxref
from tests.evaluation import tiny

ROOT = Path(__file__).resolve().parents[2]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def assert_works(requirement, folder):
    run(sys.executable, "-m", "venv", "environment", cwd=folder)
    programs = folder / "environment" / "bin"
    run(programs / "python", "-m", "pip", "install", "--quiet", "--no-compile", requirement, cwd=folder)
    model, text = tiny.with_tokenizer(folder / "model"), folder / "text.txt"
    text.write_text(tiny.TEXT, "utf-8")

    assert run(programs / "jaxref", "--version", cwd=folder) == f"jaxref {jaxref.__version__}\n"
    scored = json.loads(run(programs / "jaxref", "eval", model, text, "--window", tiny.WINDOW, "--json", cwd=folder))
    assert scored["nll"] == pytest.approx(tiny.oracle_nll(list(tiny.TEXT.encode())), abs=1e-12)
    settings = "--chunk", 16, "--held-out", 2, "--polish-steps", 2
    baked = json.loads(run(programs / "jaxref-bake", model, text, "--out", "baked", *settings, "--json", cwd=folder))
    assert baked["written"] == pytest.approx(baked["polish"], rel=1e-2)


def test_wheel(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {"jaxref/py.typed", "jaxref_training/py.typed"} <= set(names)
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"jaxref", "jaxref_training"}
    assert_works(wheel, tmp_path)


def test_git(tmp_path):
    assert_works(f"git+{ROOT.as_uri()}", tmp_path)
