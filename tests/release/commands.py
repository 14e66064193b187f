"""The commands, reached as an installed script reaches them: their flags, and the JSON that they print."""

import contextlib
import enum
import inspect
import io
import json
import os
import pkgutil
import shlex
import signal
import sys
import tomllib
import typing
from pathlib import Path
from unittest import mock

import jax
import typer
from typer.main import get_command

ROOT = Path(__file__).parents[2]
SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
FAULT = 1
# Together they print every key. The files are those of `stored.workplace`.
LINES = [
    "jaxref eval llama text.txt --window 40 --audit 1",
    "jaxref eval llama text.txt --window 40 --kv f16 --breakdown",
    "jaxref eval llama text.txt --window 40 --protocol llama.cpp --kl-divergence-base new.kld",
    "jaxref compare llama llama text.txt --window 40 --kv f16",
    "jaxref compare base.kld llama",
    "jaxref compare llama models/qwen3_moe --weights",
    "jaxref compare llama models/llama/model.gguf --weights",
    "jaxref logits llama ids.npy --layers --out new.npz",
    "jaxref generate llama The --max-tokens 2 --margins",
    "jaxref grads llama ids.npy --only model.norm.weight --out new.safetensors",
    "jaxref check llama logits.npz --precision f32",
    "jaxref check llama nan.npz --precision f32 --no-cause",
    "jaxref inspect llama --tensors",
    "jaxref inspect llama --sites --set rms_norm_eps=0.001 --ignore-key use_cache",
    "jaxref eval llama questions.jsonl --window 40",
    "jaxref check llama gradients.npz --precision f32",
    *(f"jaxref inspect models/{case}" for case in ("deepseek_v3", "gpt_oss", "llama4", "phi3", "qwen4_exp")),
]


@contextlib.contextmanager
def _as_a_process(arguments):
    """Gives standard output and error. This process's handlers and JAX's settings stay as they were."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    least = "jax_persistent_cache_min_compile_time_secs"
    with (
        mock.patch.multiple(sys, argv=arguments, stdout=out, stderr=err),
        mock.patch.dict(os.environ, XDG_CACHE_HOME=os.devnull),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.callback(jax.config.update, least, jax.config.values[least])
        yield out.buffer, err.buffer


def printed(line):
    """What a command line prints with --json."""
    arguments = shlex.split(line)
    with _as_a_process([*arguments, "--json"]) as (out, err):
        try:
            pkgutil.resolve_name(SCRIPTS[arguments[0]])()
        except SystemExit as end:
            assert end.code in (None, 0, FAULT), err.getvalue().decode()
        return json.loads(out.getvalue())


def key_paths(value, prefix=""):
    """Such as "worst[].kl"."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    paths = {f"{prefix}.{key}".removeprefix("."): item for key, item in value.items()}
    return set(paths).union(*(key_paths(item, path) for path, item in paths.items()))


def flags():
    """For each flag or argument, such as "jaxref eval --window" or "jaxref eval #0", what a caller can rely on."""
    found = {}
    for script, entry in SCRIPTS.items():
        stopped = mock.patch.object(typer.Typer, "__call__", autospec=True, side_effect=SystemExit(0))
        with stopped as call, _as_a_process([script]), contextlib.suppress(SystemExit):
            pkgutil.resolve_name(entry)()
        top = get_command(call.call_args.args[0])
        commands = {script: top} | {f"{script} {name}": each for name, each in getattr(top, "commands", {}).items()}
        for name, command in commands.items():
            arguments = [each for each in command.params if each.param_type_name == "argument"]
            found |= {f"{name} #{place}": _terms(command, each) for place, each in enumerate(arguments)}
            for option in (each for each in command.params if each not in arguments):
                found |= {f"{name} {flag}": _terms(command, option) for flag in option.opts + option.secondary_opts}
    return found


def _terms(command, parameter):
    terms = ["required" if parameter.required else f"default {getattr(parameter.default, 'value', parameter.default)}"]
    # What typer's own objects say of a type differs between its versions.
    kind = inspect.signature(command.callback, eval_str=True).parameters[parameter.name].annotation
    while typing.get_origin(kind) not in (None, typing.Literal):
        kind = typing.get_args(kind)[0]
    if choices := typing.get_args(kind) or (isinstance(kind, enum.EnumType) and [each.value for each in kind]):
        terms += [f"takes {choice}" for choice in choices]
    else:
        terms.append("takes " + {int: "a whole number", float: "a number", bool: "nothing"}.get(kind, "text"))
    return terms + ["many"] * (parameter.multiple or parameter.nargs == -1)


def broken_flags(recorded, current):
    """What was required may become optional."""
    problems = [f"{name} is gone" for name in recorded if name not in current]
    for name, terms in current.items():
        if name in recorded:
            problems += [f"{name}: no longer '{term}'" for term in recorded[name] if term not in (*terms, "required")]
        command = name.rpartition(" ")[0]
        was_released = any(old.rpartition(" ")[0] == command for old in recorded)
        if was_released and "required" in terms and "required" not in recorded.get(name, ()):
            problems.append(f"{name} is now required")
    return problems
