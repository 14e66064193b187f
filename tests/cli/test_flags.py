"""Flags that many commands share, and the advice that names them."""

import ast
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import jaxref
import jaxref_training
from jaxref.cli import app
from jaxref.cli.options import overrides_of
from jaxref.corpus import encoder
from jaxref.errors import InputError
from jaxref.evaluation.tally import Tally
from tests.evaluation import tiny
from tests.evaluation.tiny import BOS, TEXT, WINDOW, flags_in, flags_of, oracle_logits, refusal, result

PROMPT = TEXT[:20]
# Those that take a model.
COMMANDS = [*(command.name for command in app.registered_commands if command.name != "selftest"), "bake"]


def arguments_of(command, model, text, out):
    rest = {
        "logits": [text, "--out", out],
        "grads": [text, "--out", out],
        "bake": [text, "--out", out],
        "check": [text, "--precision", "f32"],
        "compare": [model, text],
        "inspect": [],
        "prompt": [],
        "golden": ["--precision", "bf16", "--out", out.with_suffix(".safetensors")],
        "tiny": ["--out", out],
        "slice": ["--layers", 1, "--out", out],
    }
    return command, model, *rest.get(command, [text])


def edited(folder, **changes):
    tiny.with_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


def test_a_value_is_json_or_else_a_string():
    given = ["a=1e-5", "b=true", "c=silu", 'd="7"', "e=[1, 2]", "f=x=y", "g="]
    assert list(overrides_of(given).values()) == [1e-5, True, "silu", "7", [1, 2], "x=y", ""]
    for bad in (["a"], ["=1"], ["a=1", "a=2"], ["a=NaN"], ["a=1e999"], ["a=" + "[" * 100_000]):
        with pytest.raises(InputError, match="--set"):
            overrides_of(bad)


def test_every_command_applies_overrides_and_states_them(model, text, tmp_path):
    odd, dump, grads = edited(tmp_path / "odd", rms_norm_eps=0.5, twist=2), tmp_path / "dump", tmp_path / "grads"
    flags = "--set", "rms_norm_eps=1e-5", "--ignore-key", "twist"
    stated = {"overrides": {"rms_norm_eps": 1e-5}, "ignored_keys": ["twist"]}
    logits = result("logits", odd, "-", "--out", dump, *flags, stdin=PROMPT.encode())
    gradients = result("grads", odd, "-", "--out", grads, "--only", "*norm.weight", *flags, stdin=PROMPT.encode())
    scored = result("eval", odd, text, "--window", WINDOW, *flags)
    generated = result("generate", odd, PROMPT, "--max-tokens", 1, *flags)
    checked = result("check", odd, dump, "--precision", "f32", *flags)
    both = result("compare", odd, odd, text, "--window", WINDOW, *flags)
    for found in (logits, gradients, scored, generated, checked, both["a"], both["b"]):
        assert {key: found[key] for key in stated} == stated
    with np.load(dump) as arrays, safe_open(grads, "numpy") as file:
        np.testing.assert_allclose(arrays["logits"], oracle_logits(PROMPT.encode()), rtol=0, atol=1e-11)
        assert {key: json.loads(str(arrays[key])) for key in stated} == stated
        assert {key: json.loads(file.metadata()[key]) for key in stated} == stated
    assert scored["nll"] == pytest.approx(tiny.oracle_nll(TEXT.encode())) and checked["verdict"] == "rounding"
    assert "rms_norm_eps set to 1e-05, twist ignored" in tiny.run("eval", odd, text, "--window", WINDOW, *flags).out

    assert "--b-ignore-key" in refusal("compare", model, odd, text, "--ignore-key", "twist")
    one = "--b-set", "rms_norm_eps=1e-5", "--b-ignore-key", "twist"
    assert result("compare", model, odd, text, "--window", WINDOW, *one)["kl"] == 0
    assert result("compare", model, model, "--weights", "--a-set", "rms_norm_eps=0.5")["settings"]


def test_a_run_with_other_overrides_is_another_run(model, text, tmp_path):
    command = "eval", model, text, "--window", WINDOW, "--out", tmp_path / "out"
    flags = ["--ignore-key=use_cache", "--ignore-key=pad_token_id", "--set=rms_norm_eps=1e-5", "--set=eos_token_id=3"]
    result(*command, *flags)
    assert "ignored_keys was" in refusal(*command, *flags[1:]) and "overrides was" in refusal(*command, *flags[:-1])
    assert result(*command, *reversed(flags))["resumed_windows"]


@pytest.mark.parametrize(("flag", "opening"), [("--bos", [BOS]), ("--no-bos", [])])
def test_bos_is_added_or_left_out_against_the_tokenizers_default(model, model_with_bos, text, tmp_path, flag, opening):
    against, alike = (model, model_with_bos) if opening else (model_with_bos, model)
    tokens, out, bos = [*opening, *PROMPT.encode()], tmp_path / "out", BOS if opening else None
    generated = result("generate", against, PROMPT, "--max-tokens", 1, flag)
    assert (generated["prompt_tokens"], generated["bos"]) == (tokens, bos)
    for command, *more in [("logits",), ("grads", "--only", "*norm.weight")]:
        found = result(command, against, "-", "--out", out, flag, *more, stdin=PROMPT.encode())
        assert (found["tokens"], found["bos"]) == (len(tokens), bos)
    expected = result("eval", alike, text, "--window", WINDOW)
    assert result("eval", against, text, "--window", WINDOW, flag) == expected | {"model": str(against)}
    compared = result("compare", against, against, text, "--window", WINDOW, flag)
    assert (compared["a"]["nll"], compared["bos"]) == (pytest.approx(expected["nll"]), bos)


@pytest.mark.parametrize("command", ["eval", "compare", "logits", "grads", "generate", "bake"])
def test_bos_needs_a_token(command, text, tmp_path):
    model = edited(tmp_path / "m", bos_token_id=None)
    assert "names none" in refusal(*arguments_of(command, model, text, tmp_path / "out"), "--bos")


def test_a_run_resumes_with_the_bos_that_it_began_with(model, text, tmp_path, monkeypatch):
    command, add = ("eval", model, text, "--window", WINDOW, "--batch", 1, "--out"), Tally.add
    whole, out = result(*command, tmp_path / "whole", "--bos"), tmp_path / "out"

    def add_two(tally, *arguments):
        if tally.windows == 2:
            raise KeyboardInterrupt
        add(tally, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Tally, "add", add_two)
        assert tiny.run(*command, out, "--bos").status == 130
    assert "bos was 1, and is now null" in refusal(*command, out)
    # As the first release wrote it, had the tokenizer's default then been to add BOS.
    run = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(
        json.dumps({key: run[key] for key in run.keys() - {"asked_bos", "overrides", "ignored_keys"}})
    )
    assert "bos was 1, and is now null" in refusal(*command, out, "--no-bos")
    assert result(*command, out) == whole | {"resumed_windows": 2}


def test_max_tokens_changes_no_token_and_context_chooses_longropes_factors(tmp_path):
    model = shutil.copytree(tiny.CONFORMANCE / "phi3", tmp_path / "phi3")
    np.save(prompt := tmp_path / "prompt.npy", tokens := np.arange(40, 68))
    command = "generate", model, prompt, "--margins", "--max-tokens"

    def margin(reference):
        return pytest.approx(np.diff(np.sort(reference.step(tokens))[-2:])[0], abs=1e-10)

    plain = jaxref.Reference.load(model)
    fitting, outgrown = result(*command, 5), tiny.run(*command, 50, "--json")
    assert (fitting["stop"], fitting["margins"][0]) == ("max_tokens", margin(plain))
    kept = json.loads(outgrown.out)
    assert (kept["tokens"], kept["margins"], kept["stop"]) == (fitting["tokens"], fitting["margins"], "context")
    assert "--context 78" in outgrown.err and "--context 78" in kept["notes"][0]

    declared = json.loads(tiny.run(*command, 50, "--context", 34, "--json").out)
    assert (len(declared["tokens"]), declared["stop"], declared["context"]) == (7, "context", 34)
    assert declared["margins"][0] == margin(plain.with_context(34)) != fitting["margins"][0]
    assert "exceed --context 27" in refusal(*command, 1, "--context", 27)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_huge_count_is_refused(command, model, text, tmp_path):
    flags = re.findall(r"^  (--[a-z-]+) (?:N|INTEGER|<int)\b", tiny.run(command, "--help").out, re.MULTILINE)
    for flag in set(flags) - {"--seed"}:
        done = tiny.run(*arguments_of(command, model, text, tmp_path / "out"), flag, 10**20)
        assert done.status == 2 and flag in done.err
    assert flags or command in ("logits", "grads")


def test_a_temperature_cannot_overflow(model):
    command = "generate", model, PROMPT, "--max-tokens", 2
    assert "--temperature" in refusal(*command, "--temperature", 1e308)
    assert result(*command, "--temperature", 1e-320)["tokens"] == result(*command)["tokens"]


@pytest.mark.parametrize("command", ["logits", "grads", "generate"])
def test_a_text_too_long_for_one_sequence_is_refused_before_it_is_all_tokenised(command, model, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "LONGEST_SEQUENCE", 1000)
    monkeypatch.setattr(encoder.Tokenizer, "encode", None)
    arguments = arguments_of(command, model, "-", tmp_path / "out")
    assert "at most 1000 tokens" in refusal(*arguments, stdin=TEXT.encode() * 100_000)


@pytest.mark.parametrize("command", COMMANDS)
def test_advice_on_memory_names_the_commands_own_flags(command, model, text, tmp_path, monkeypatch):
    def exhausted(*_, **__):
        raise MemoryError

    monkeypatch.setattr("jaxref.checkpoint.locate.Location.__init__", exhausted)
    message = refusal(*arguments_of(command, model, text, tmp_path / "out"))
    assert "out of memory" in message and flags_in(message) <= flags_of(command)
    assert flags_in(message) or command in ("tiny", "slice")  # which run no model


# The commands that can meet a module's messages. Those of any other module must suit every command.
TEXT_READERS = ["eval", "compare", "logits", "grads", "generate", "bake"]
DECLARERS = ("Option", "Argument", "_column", "mode_option")
AUDIENCES = {
    "jaxref_training/": ["bake"],
    **{f"jaxref/cli/{command}.py": [command] for command in COMMANDS},
    "jaxref/cli/__init__.py": [],  # it declares --version
    "jaxref/cli/process.py": [],  # it picks among the running command's flags
    **{f"jaxref/text/{name}.py": [*TEXT_READERS, "check"] for name in ("tokenizer", "gguf_vocabulary")},
    "jaxref/diagnosis/golden/": ["golden"],
    "jaxref/diagnosis/": ["check"],
    "jaxref/cli/checker.py": ["check"],
    "jaxref/corpus/files.py": TEXT_READERS,
    **{
        f"jaxref/corpus/{name}.py": ["eval", "compare", "bake"]
        for name in ("columns", "csv_records", "folders", "formats", "json_records", "unread")
    },
    **{f"jaxref/{name}.py": [*TEXT_READERS, "check"] for name in ("corpus/encoder", "evaluation/documents")},
    "jaxref/generation/settings.py": [],  # it speaks of the harness's flags
    "jaxref/evaluation/generating.py": ["generate"],
    "jaxref/cli/run_flags.py": ["eval", "generate"],
    **{f"jaxref/{name}.py": ["eval", "compare"] for name in ("corpus/corpus", "running/devices", "corpus/windows")},
    **{f"jaxref/evaluation/{name}.py": ["eval"] for name in ("evaluating", "same_tokens")},
    **{f"jaxref/evaluation/{name}.py": ["eval", "generate"] for name in ("hosts", "records")},
    "jaxref/comparison/": ["compare"],
}
OF_OTHER_PROGRAMS = {"--chunks", "--enable-prompt-tokens-details", "--enable-cache-report"}


def messages_in(file):
    """Its strings, but for docstrings and the declarations of flags."""

    def strings(node):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        declares = isinstance(node, ast.Call) and getattr(node.func, "id", "") in DECLARERS
        if not declares and not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            for child in ast.iter_child_nodes(node):
                yield from strings(child)

    # A page's style sheet has variables that look like flags.
    return [text for text in strings(ast.parse(file.read_text())) if "var(--" not in text]


def test_no_message_names_a_flag_that_its_command_lacks():
    named = {}
    for package in (Path(module.__file__).parent for module in (jaxref, jaxref_training)):
        for file in package.rglob("*.py"):
            named[file.relative_to(package.parent).as_posix()] = flags_in(" ".join(" ".join(messages_in(file)).split()))
    wrong = [
        (name, command, flag)
        for name, flags in named.items()
        for command in next((commands for start, commands in AUDIENCES.items() if name.startswith(start)), COMMANDS)
        for flag in flags - flags_of(command) - OF_OTHER_PROGRAMS
    ]
    assert wrong == []
    assert "--encoding" in named["jaxref/corpus/files.py"]


def test_the_form_of_products_is_chosen_and_recorded(tmp_path):
    np.save(ids := tmp_path / "ids.npy", np.arange(12))
    native, residues = (
        result("eval", tiny.CONFORMANCE / "llama", ids, "--product", form) for form in ("native", "residues")
    )
    in_python = jaxref.evaluate(tiny.CONFORMANCE / "llama", ids, product="residues")
    assert [each["product"] for each in (native, residues, in_python)] == ["native", "residues", "residues"]
    assert in_python["nll"] == residues["nll"] == pytest.approx(native["nll"], abs=1e-12)
