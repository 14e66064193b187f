"""What the commands write: never over an input, with a word on what is not finite, and alike each time."""

import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

from jaxref.boundary.writing import require_apart
from jaxref.errors import InputError
from jaxref.evaluation.estimates import Quantiles
from tests.evaluation import tiny
from tests.evaluation.tiny import CONFORMANCE, TEXT, WINDOW, refusal, result

PROMPT = TEXT[:20].encode()
WRITERS = ["logits", "grads", "base file", "records", "check", "bake"]


def writing_to(target, writer, model, text, folder):
    """A command, one of whose outputs is `target`. For a folder of outputs, that is through a link in `folder`."""
    if writer in ("records", "bake"):
        folder.mkdir(exist_ok=True)
        (link := folder / {"records": "documents.jsonl", "bake": "report.json"}[writer]).unlink(missing_ok=True)
        link.symlink_to(target)
    return {
        "logits": ("logits", model, text, "--out", target),
        "grads": ("grads", model, text, "--out", target),
        "base file": ("eval", model, text, "--protocol", "llama.cpp", "--kl-divergence-base", target),
        "records": ("eval", model, text, "--out", folder),
        "check": ("check", model, text, "--precision", "f32", "--html", target),
        "bake": ("bake", model, text, "--out", folder),
    }[writer]


@pytest.mark.parametrize("writer", WRITERS)
def test_no_output_replaces_an_input_under_any_name(writer, text, tmp_path):
    model, words = tiny.with_tokenizer(tmp_path / "m"), tiny.with_tokenizer(tmp_path / "words")
    (model / "generation_config.json").write_text("{}")
    skill = shutil.copytree(tiny.DATA / "formats" / "skill-1", tmp_path / "skill")
    (settings := tmp_path / "bake.toml").write_text("")
    flags = "--tokenizer", words, *(("--config", settings) if writer == "bake" else ("--skill", skill))
    own = settings if writer == "bake" else skill / "skill.safetensors"
    for number, victim in enumerate([*model.iterdir(), words / "tokenizer.json", text, own]):
        before, soft, hard = victim.read_bytes(), tmp_path / f"soft{number}", tmp_path / f"hard{number}"
        soft.symlink_to(victim)
        hard.hardlink_to(victim)
        for target in (victim, soft, hard):
            command = writing_to(target, writer, model, text, tmp_path / "out")
            assert f"would overwrite the input {victim}" in refusal(*command, *flags)
        assert victim.read_bytes() == before


@pytest.mark.parametrize("case", ["llama_sharded", "llama_q4_k_m_split"])
def test_every_part_of_a_model_is_an_input(case, text, tmp_path):
    model = shutil.copytree(CONFORMANCE / case, tmp_path / "m")
    parts = [path for path in model.iterdir() if "-of-" in path.name]
    assert len(parts) > 1
    for part in parts + [model / "model.safetensors"] * (case == "llama_sharded"):
        assert "would overwrite" in refusal("logits", model, text, "--out", part)


def test_the_hubs_cache_is_an_input(text, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    blobs = tiny.with_tokenizer(tmp_path / "models--owner--repo" / "blobs")
    (tmp_path / "hard").hardlink_to(blobs / "model.safetensors")
    for target in (blobs / "model.safetensors", tmp_path / "hard"):
        assert "would overwrite" in refusal("grads", "owner/repo", text, "--out", target)


def test_files_that_are_read_without_being_named_are_inputs(model, text, tmp_path):
    for name in ("run.bin", "run-tokens.bin"):
        (tmp_path / name).write_bytes(b"1234")
    for named, other in [("run.bin", "run-tokens.bin"), ("run-tokens.bin", "run.bin")]:
        assert "would overwrite" in refusal(*writing_to(tmp_path / other, "check", model, tmp_path / named, None))
    assert "would overwrite" in refusal(*writing_to(text, "base file", model, tmp_path, None))
    inside = tiny.with_tokenizer(tmp_path / "out" / ".unfinished")
    assert "would overwrite" in refusal(
        "bake", model, text, "--out", tmp_path / "out", "--eval", inside / "config.json"
    )


def test_two_outputs_cannot_be_one_file(model, text, tmp_path):
    command = writing_to(tmp_path / "out" / "summary.json", "records", model, text, tmp_path / "out")
    assert "would overwrite the output" in refusal(*command)


def test_redirected_streams_count(text, monkeypatch):
    with open(text) as stream:
        with pytest.raises(InputError, match="standard input"):
            require_apart([text], [], stream)
        monkeypatch.setattr(sys, "stdout", stream)
        with pytest.raises(InputError, match="standard output"):
            require_apart([text], [])


def test_an_earlier_result_beside_the_model_is_replaced_by_equal_bytes(tmp_path):
    model, written = tiny.with_tokenizer(tmp_path), set()
    for _ in range(4):
        flags = "--only", "*norm.weight", "--bos", "--ignore-key", "use_cache"
        assert result("grads", model, "-", "--out", model / "grads.safetensors", *flags, stdin=PROMPT)["finite"]
        written.add((model / "grads.safetensors").read_bytes())
    assert len(written) == 1


@pytest.fixture
def broken(tmp_path):
    model = tiny.with_tokenizer(tmp_path / "broken")
    tensors = load_file(model / "model.safetensors")
    tensors["model.norm.weight"][3] = np.nan
    save_file(tensors, model / "model.safetensors")
    return model


@pytest.mark.parametrize(("command", "name", "count"), [("logits", "logits", 20 * 256), ("grads", "loss", 1)])
def test_a_file_that_is_not_finite_is_written_with_a_warning(broken, tmp_path, command, name, count):
    arguments = command, broken, "-", "--out", tmp_path / "out", *("--only", "*norm.weight") * (command == "grads")
    done = tiny.run(*arguments, stdin=PROMPT)
    assert done.status == 0 and "not finite" in done.err and (tmp_path / "out").exists()
    found = json.loads(tiny.run(*arguments, "--json", stdin=PROMPT).out)
    assert (found["finite"], found["non_finite"][name]) == (False, count)


def test_the_other_commands_say_when_nan_reaches_them(broken, model):
    assert "not finite" in refusal("generate", broken, PROMPT.decode())
    assert "not finite" in tiny.run("compare", model, broken, "--weights").err


def disk_is_full(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_names_its_path(model, text, tmp_path, monkeypatch):
    out, sync = tmp_path / "out", os.fsync
    with monkeypatch.context() as patch:
        records = out / "documents.jsonl"
        patch.setattr(
            os, "fsync", lambda file: (disk_is_full if records.exists() and records.stat().st_size else sync)(file)
        )
        assert f"{records}: No space left" in refusal("eval", model, text, "--window", WINDOW, "--out", out)
    monkeypatch.setattr(shutil, "copyfileobj", disk_is_full)
    assert f"{tempfile.gettempdir()}: No space left" in refusal("eval", model, "-", "--out", out, stdin=PROMPT)
    monkeypatch.setattr(Quantiles, "add", disk_is_full)
    assert f"{tempfile.gettempdir()}: No space left" in refusal("compare", model, model, text, "--window", WINDOW)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="only Linux has a device that is always full")
def test_a_full_standard_output_is_named(model):
    with open("/dev/full", "w") as full:
        done = subprocess.run([sys.executable, "-m", "jaxref", "inspect", model], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2
    assert done.stderr == b"jaxref: error: cannot write to standard output: No space left on device\n"


def test_a_compiled_program_that_was_cut_short_is_replaced(python, tmp_path):
    script = "import jax\nfrom jaxref.cli.process import computing\nwith computing(): jax.jit(lambda x: x + 1)(1.0)"

    def errors():
        return python("-c", script, JAX_COMPILATION_CACHE_DIR=str(tmp_path)).communicate()[1]

    errors()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:50])
    assert errors() == "" and entry.stat().st_size > 50
