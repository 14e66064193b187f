"""How the commands start and end."""

import json
import re
import socket

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxref.cli import app
from jaxref.evaluation.tally import Tally
from tests.evaluation import tiny
from tests.evaluation.tiny import CONFORMANCE, WINDOW, refusal

COMMANDS = [command.name for command in app.registered_commands]
NORM = "model.norm.weight"


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


DAMAGE = {
    "model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "config.json": lambda folder: (folder / "config.json").unlink(),
    "cut short": lambda folder: cut(folder / "model.safetensors"),
    "mamba9": lambda folder: edit_config(folder, model_type="mamba9"),
    "logit_twist": lambda folder: edit_config(folder, logit_twist=2),
    NORM: lambda folder: edit_tensors(folder, **{NORM: None}),
    "[bold]extra": lambda folder: edit_tensors(folder, **{"[bold]extra": np.zeros(2)}),
}


@pytest.mark.parametrize("named", DAMAGE)
def test_a_damaged_model_is_one_message_from_every_command(tmp_path, text, named):
    DAMAGE[named](folder := tiny.with_tokenizer(tmp_path / "m"))
    out = "--out", tmp_path / "out"
    rest = {"eval": [text], "logits": [text, *out], "grads": [text, *out], "generate": ["a"]}
    rest |= {} if named == "model.safetensors" else {"inspect": []}  # which describes a config that has no weights
    for command, arguments in (rest | {"compare": [folder, text]}).items():
        assert named in refusal(command, folder, *arguments)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["eval", "logits", "grads", "generate"])
def test_bad_input_is_one_message(model, tmp_path, command):
    flags = ("--out", tmp_path / "out") if command in ("logits", "grads") else ()
    np.save(tmp_path / "ids.npy", [5, 6, 256])
    assert "token id 256 at index 2" in refusal(command, model, tmp_path / "ids.npy", *flags)
    assert "standard input is empty" in refusal(command, model, "-", *flags)
    assert "cannot read" in refusal(command, model, tmp_path / "absent.npy", *flags)
    assert "--encoding" in refusal(command, model, "-", *flags, stdin=b"caf\xe9 au lait")
    assert "not a known text encoding" in refusal(command, model, "-", "--encoding", "hex", *flags, stdin=b"ab")
    assert "--tokenizer" in refusal(command, CONFORMANCE / "llama", "-", *flags, stdin=b"ab")


@pytest.mark.parametrize(
    "flags", ["--window 1", "--stride 513", "--max-windows 0", "--breakdown", "--stride 4 --protocol llama.cpp"]
)
def test_an_impossible_flag_is_named(model, text, flags):
    assert flags.split()[0] in refusal("eval", model, text, *flags.split())


def test_weights_that_hold_nan_give_no_number(tmp_path, text):
    folder = tiny.with_tokenizer(tmp_path / "m")
    edit_tensors(folder, **{NORM: load_file(folder / "model.safetensors")[NORM] * np.nan})
    assert "not finite" in refusal("eval", folder, text, "--window", WINDOW)
    assert "not finite" in refusal("compare", folder, folder, text, "--window", WINDOW)


def test_escape_codes_and_brackets_in_a_name_print_as_text(model, tmp_path):
    assert "[red]\\x1b[2J.txt" in refusal("eval", model, tmp_path / "[red]\x1b[2J.txt")


def test_a_hub_that_cannot_be_reached_is_one_message(python, text, tmp_path):
    without_waiting = "import time; time.sleep = lambda seconds: None; from jaxref.cli import main; main()"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "no_proxy": "*", "NO_PROXY": "*"}
        hub |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        process = python("-c", without_waiting, "eval", "nobody/nothing", text, **hub)
        out, err = process.communicate()
    assert (process.returncode, out, err.count("\n")) == (2, "", 1)
    assert "hub cannot be reached" in err


def test_a_closed_pipe_ends_quietly(python, model):
    process = python("-m", "jaxref", "inspect", model, "--tensors")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)


def test_ctrl_c_leaves_the_old_file_and_no_other(model, text, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    (tmp_path / "out").write_text("old")
    monkeypatch.setattr(np, "savez", interrupt)
    monkeypatch.setattr(Tally, "add", interrupt)
    base = "--window", WINDOW, "--protocol", "llama.cpp", "--kl-divergence-base"
    for arguments in [("logits", model, "-", "--out"), ("eval", model, text, *base)]:
        done = tiny.run(*arguments, tmp_path / "out", stdin=tiny.TEXT[:20].encode())
        assert (done.status, done.out, done.err.strip()) == (130, "", "")
        assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "text.txt"]
        assert (tmp_path / "out").read_text() == "old"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_an_example_and_the_json_flag(command):
    done = tiny.run(command, "--help")
    assert done.status == 0 and re.search(rf"  jaxref {command}\s", done.out) and "--json" in done.out


def test_help_imports_neither_jax_nor_numpy(python):
    _, imports = python("-X", "importtime", "-m", "jaxref", "eval", "--help").communicate()
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "jaxref.cli.eval" in modules and not {"jax", "numpy"} & modules
