"""The public names of the installed jaxref, each with a line that says how it is used."""

import abc
import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import json
import re
import tempfile
import typing
from pathlib import Path

import gguf
import jax
import numpy as np
from safetensors.numpy import save_file

import jaxref
from tests.release.commands import ROOT

MODELS = ROOT / "tests" / "data" / "conformance"
MODULES = (
    "jaxref",
    "jaxref.errors",
    "jaxref.lora",
    "jaxref.ops",
    "jaxref.ops.pure",
    "jaxref.testing",
    "jaxref_training",
)
# It can be imported only with the `lm-eval` extra, so its names are checked in tests/peers.
LM_EVAL = "jaxref.evaluation.lm_eval"
# The line of a name that need only exist, such as a class that users receive but never make.
PRESENT = "present"


def resolve(dotted):
    """As `from a.b import c` and then attributes would."""
    first, *parts = dotted.split(".")
    found = importlib.import_module(first)
    for part in parts:
        is_submodule = inspect.ismodule(found) and not hasattr(found, part)
        found = importlib.import_module(f"{found.__name__}.{part}") if is_submodule else getattr(found, part)
    return found


def exported(module):
    found = resolve(module)
    names = getattr(found, "__all__", None) or [name for name in vars(found) if not name.startswith("_")]
    return [f"{module}.{name}" for name in names]


def uses(dotted):
    """The line of a name, and those of its members."""
    found = resolve(dotted)
    if not inspect.isclass(found):
        return {dotted: "module" if inspect.ismodule(found) else _call(found) if callable(found) else "attribute"}
    if issubclass(found, enum.Enum):
        lines = {dotted: "enum"} | {f"{dotted}.{member.name}": f"= {member.value!r}" for member in found}
    else:
        lines = {dotted: "error" if issubclass(found, Exception) else _call(found)} | _members(dotted, found)
    if issubclass(found, Exception | enum.Enum):
        bases = [base for base in found.__mro__[1:] if issubclass(base, Exception | str)]
        lines |= {f"{dotted} derives from {base.__name__}": "yes" for base in bases}
    if isinstance(found, abc.ABCMeta):
        lines[f"{dotted} leaves to a subclass"] = " ".join(sorted(found.__abstractmethods__)) or "nothing"
    return lines


def results(folder):
    """The members of what public functions return, where its class has no public name. `folder` has a tokenizer."""
    spec, source = jaxref.open(MODELS / "qwen4_exp")
    blocks = jaxref.init_state(spec, capacity=8, dtype="float32").blocks
    parts = {name: next(filter(None, (getattr(b, name) for b in blocks))) for name in ("cache", "delta", "ngram")}
    model = jaxref.load(MODELS / "qwen3_moe")
    run = functools.partial(jaxref.forward, arithmetic=jaxref.Arithmetic(kv="f16"), margins=True)
    with jax.enable_x64(True):
        margins = jax.eval_shape(run, model, jaxref.init_state(model.spec, capacity=8), np.array([[3]])).margins[0]
    samples = {
        "Output.margins[][] of a site": margins[0],
        "Output.margins[][] of a router": margins[-1],
        "load_tokenizer()": jaxref.load_tokenizer(folder),
        "sites()[]": jaxref.sites(spec)["0.out"],
        "Source.tensors[]": next(iter(source.tensors.values())),
        "State.blocks[]": blocks[0],
        **{f"State.blocks[].{name}": part for name, part in parts.items()},
    }
    kinds = {label: type(each) for label, each in samples.items()}
    kinds["Report.routing_calls[]"] = typing.get_args(typing.get_type_hints(jaxref.Report)["routing_calls"])[0]
    return {name: line for label, kind in kinds.items() for name, line in _members(label, kind).items()}


def _members(prefix, kind):
    lines = {}
    for base in (base for base in reversed(kind.__mro__) if base.__module__.startswith("jaxref")):
        for name in (name for name in (*inspect.get_annotations(base), *vars(base)) if not name.startswith("_")):
            stored = inspect.getattr_static(kind, name, None)
            is_field = name in getattr(kind, "__dataclass_fields__", ())
            if not is_field and isinstance(stored, classmethod | staticmethod):
                lines[f"{prefix}.{name}"] = _call(getattr(kind, name))
            elif not is_field and inspect.isfunction(stored):
                lines[f"{prefix}.{name}"] = _call(functools.partial(stored, None))
            else:
                lines[f"{prefix}.{name}"] = "attribute"
    return lines


class _Shown(str):
    __repr__ = str.__str__


def _call(function):
    """Such as "(model, tokens, *, dtype=float64)", which is also valid as the parameters of a `def`."""

    def plain(parameter):
        value = parameter.default
        if isinstance(value, enum.Enum):
            value = value.value
        elif inspect.isclass(value) and value is not parameter.empty:
            value = _Shown(value.__name__)
        elif inspect.isfunction(value) or repr(value) == "<factory>":
            value = _Shown("...")
        elif dataclasses.is_dataclass(value):
            value = _Shown(f"{type(value).__name__}()")
        return parameter.replace(annotation=parameter.empty, default=value)

    return str(inspect.Signature([plain(each) for each in inspect.signature(function).parameters.values()]))


def _parameters(line):
    """By name: the place, if it can be given by place; whether it can be given by name; and the default."""
    parsed = ast.parse(f"def f{line}: ...").body[0].args
    placed = parsed.posonlyargs + parsed.args
    defaults = [None] * (len(placed) - len(parsed.defaults)) + parsed.defaults + parsed.kw_defaults
    found = {
        each.arg: (place if each in placed else None, each not in parsed.posonlyargs, default and ast.unparse(default))
        for place, (each, default) in enumerate(zip(placed + parsed.kwonlyargs, defaults, strict=True))
    }
    rests = {"*": (parsed.vararg, len(placed)), "**": (parsed.kwarg, None)}
    return found | {stars: (place, False, "none") for stars, (rest, place) in rests.items() if rest}


def serves(old, new):
    """Whether every use that the line `old` allowed means the same under the line `new`."""
    if not (old.startswith("(") and new.startswith("(")):
        return old in (new, PRESENT)
    before, after = _parameters(old), _parameters(new)
    for name, (place, by_name, default) in before.items():
        if name not in after:
            return False
        new_place, new_by_name, new_default = after[name]
        if place not in (None, new_place) or by_name > new_by_name or default not in (None, new_default):
            return False
    return all(default is not None for name, (_, _, default) in after.items() if name not in before)


def site_shapes(family):
    sites = jaxref.sites(jaxref.open(MODELS.parent / "families" / family)[0])
    return {name: list(site.shape) for name, site in sites.items()}


def parameter_keys(checkpoint):
    return sorted(jaxref.load(MODELS / checkpoint).parameters(dtype="float32"))


class _Quantised(jaxref.Source):
    """Only a quantised weight has its input rounded."""

    def __init__(self, source):
        self._source = source
        self.tensors = {
            name: dataclasses.replace(info, kind="Q8_0", nbytes=int(np.prod(info.shape)) // 32 * 34)
            if len(info.shape) > 1 and info.shape[-1] % 32 == 0
            else info
            for name, info in source.tensors.items()
        }

    def read(self, name, start=0, stop=None):
        if self.tensors[name].kind != "Q8_0":
            return self._source.read(name, start, stop)
        return gguf.quants.quantize(self._source.values(name, start, stop), gguf.GGMLQuantizationType.Q8_0)


def _with_whole_blocks(checkpoint, folder):
    """The same model with 32 neurons in each feed-forward, since blocks of 32 are what is quantised."""
    config, source = json.loads((MODELS / checkpoint / "config.json").read_text()), jaxref.open(MODELS / checkpoint)[1]
    sizes = {"intermediate_size": 32, "moe_intermediate_size": 32, "n_shared_experts": 1}
    (folder / "config.json").write_text(json.dumps({key: sizes.get(key, value) for key, value in config.items()}))
    tensors = {name: source.values(name).astype(np.float32) for name in source.tensors}
    for name in filter(re.compile(r"\.mlp\..*_proj").search, tensors):
        width = config["hidden_size"]
        tensors[name] = np.resize(tensors[name], (width, 32) if "down_proj" in name else (32, width))
    save_file(tensors, folder / "model.safetensors")
    return folder


def sites(checkpoint):
    with tempfile.TemporaryDirectory() as folder:
        spec, source = jaxref.open(_with_whole_blocks(checkpoint, Path(folder)))
        reference = jaxref.Reference(spec, _Quantised(source)).with_activations("int8_two_pass").with_kv_storage("f16")
        reference.step_every(np.arange(3, 67))
        named = [call.site for call in reference.near_calls() if isinstance(call, jaxref.RoundingCall)]
    return sorted({re.sub(r"\.\d+$", ".E", site) for site in named})
