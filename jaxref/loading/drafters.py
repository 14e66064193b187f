"""Adds a drafter to a checkpoint, from its own tensors or from other files, and takes one out as a model by itself."""

import functools
import os
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.architectures.drafters import eagle3, gemma4_assistant, own_layers
from jaxref.architectures.drafters.separate import Separate
from jaxref.architectures.gguf_settings import architecture_settings
from jaxref.architectures.registry import settings_of_config, settings_of_gguf
from jaxref.architectures.settings import Reading, Settings
from jaxref.checkpoint.files import CONFIG_LIMIT, read_json
from jaxref.checkpoint.gguf_file import open_gguf
from jaxref.checkpoint.locate import Location, ModelName, locate
from jaxref.checkpoint.quantised.methods import CONFIG_KEYS, method_beside, method_of
from jaxref.checkpoint.quantised.source import joined
from jaxref.checkpoint.safetensors_file import open_safetensors
from jaxref.checkpoint.source import Source
from jaxref.drafter import Drafter
from jaxref.errors import CheckpointError, InputError, UnsupportedError
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.constants import with_constants
from jaxref.loading.layout import Layout, layer_prefix
from jaxref.spec import ENDS, Spec, TowerLayer

KINDS = eagle3.KIND, gemma4_assistant.KIND
APART = "drafter/"  # before the names of the tensors of a drafter that has files of its own


class WithDrafter(Source):
    def __init__(self, target: Source, drafter: Source, names: Collection[str]) -> None:
        self._target, self._drafter, self.low_rank = target, drafter, target.low_rank
        self.tensors = {**target.tensors, **{APART + name: drafter.info(name) for name in names}}

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        return (self._drafter if name.startswith(APART) else self._target).read(name.removeprefix(APART), start, stop)


def with_drafter(target: Checkpoint, drafter: bool | ModelName) -> Checkpoint:
    """True means the checkpoint's own draft layers."""
    if drafter is True:
        return _with_own_layers(target)
    if not isinstance(drafter, str | os.PathLike):
        raise InputError(f"drafter is True, for a checkpoint's own draft layers, or a drafter's path; not {drafter!r}")
    location = locate(drafter)
    config, source = _opened(location)
    origin = (location.file or "") if location.is_gguf else os.path.join(drafter, location.config_name)
    if location.is_gguf and any(".nextn." in name for name in source.tensors):
        drafters, unread = _draft_layers_apart(config, source, target.spec, origin)
    else:
        drafters = (separate_drafter(config, origin, target.spec, source),)
        unread = set(kind_of(config, origin).tables)
    towers = list(target.spec.towers)
    for each in drafters:
        filled, constants = with_constants(each.alone(target.spec), source)
        towers.append(apart(replace(each, blocks=filled.blocks)))
        unread = (unread | constants.keys()) - {name for *_, name in each.tensors}
    both = WithDrafter(target.source, source, [name for name in source.tensors if name not in unread])
    return Checkpoint.of(replace(target.spec, towers=tuple(towers)), both, target.origin)


def _opened(location: Location) -> tuple[dict[str, Any], Source]:
    if location.is_gguf:
        return open_gguf(location.folder, location.file or "")
    config = read_drafters_config(location)
    method, stored = method_of(config), open_safetensors(location.folder, location.file, list)
    return config, joined(stored, method or method_beside(location.folder, stored))


def read_drafters_config(location: Location) -> dict[str, Any]:
    if location.is_gguf:
        raise UnsupportedError(f"{location.file} is a GGUF, which has no config.json: name what it was made from")
    if (file := location.folder.find(location.config_name)) is None:
        raise CheckpointError(f"the drafter's {location.config_name} is missing from {location.folder}")
    kind_of(config := read_json(file, limit=CONFIG_LIMIT), file.name)  # before any weights are fetched
    return config


def kind_of(config: dict[str, Any], origin: str) -> Separate:
    if kind := next((kind for kind in KINDS if kind.recognises(config)), None):
        return kind
    stated = next(filter(None, map(config.get, ("general.architecture", "architectures", "model_type"))), "unnamed")
    raise UnsupportedError(
        f"{origin} describes no drafter that jaxref handles, but {stated}. Handled are "
        f"{', '.join(kind.name for kind in KINDS)}, a GGUF of draft layers, and a model's own, with drafter=True"
    )


def separate_drafter(config: dict[str, Any], origin: str, target: Spec, source: Source) -> Drafter:
    kind, reading = kind_of(config, origin), Reading()
    if "general.architecture" in config:
        settings = architecture_settings(config, source.tensors, origin, reading)
    else:
        settings = Settings(config, origin, defaults=kind.defaults, reading=reading)
    settings.ignore(*CONFIG_KEYS)
    drafter = kind.describe(settings, target, source)
    reading.refuse_unknown(origin, "remove it from a copy of the drafter's config")
    return drafter


def apart(drafter: Drafter) -> Drafter:
    tensors = tuple((layer, role, APART + name) for layer, role, name in drafter.tensors)
    return replace(drafter, prefix=APART + drafter.prefix, tensors=tensors)


def is_apart(drafter: Drafter) -> bool:
    return drafter.prefix.startswith(APART)


def _draft_layers_apart(
    metadata: dict[str, Any], source: Source, target: Spec, origin: str
) -> tuple[tuple[Drafter, ...], set[str]]:
    """llama.cpp's converter can write them to a file of their own. With them come the file's other tensors."""
    family, settings = settings_of_gguf(metadata, source.tensors, origin)
    described = family.describe(settings)
    settings.reading.refuse_unknown(origin)
    if any(getattr(described, size) != getattr(target, size) for size in ("layers", "width", "vocab")):
        raise CheckpointError(f"{origin} has the draft layers of another model: {str(described).splitlines()[0]}")
    ends = {"embedding": "token_embd.weight", "head": "token_embd.weight" if described.head.tied else "output.weight"}
    drafters = tuple(
        replace(
            each,
            stored_as=(described.family, "gguf"),
            ends=replace(each.ends, borrowed=()),
            tensors=(*each.tensors, *((ENDS, role, ends[role]) for role in each.ends.borrowed)),
        )
        for each in own_layers.describe(family, settings, described, source.tensors, "blk.{}.".format)
    )
    return drafters, {name for name in source.tensors if not name.startswith(tuple(each.prefix for each in drafters))}


def own_drafters(stored: dict[str, Any], spec: Spec, source: Source, origin: str) -> tuple[Drafter, ...]:
    """From a config, or a GGUF's metadata. For a source without tensors, they are those that a release would have."""
    gguf = spec.format == "gguf"
    family, settings = settings_of_gguf(stored, source.tensors, origin) if gguf else settings_of_config(stored, origin)
    return own_layers.describe(family, settings, spec, source.tensors, functools.partial(layer_prefix, spec, source))


def _with_own_layers(target: Checkpoint) -> Checkpoint:
    spec, source, name = target.spec, target.source, target.origin.name
    if not (drafters := own_drafters(target.origin.settings, spec, source, name)):
        raise CheckpointError(f"{name} has no tensors of draft layers. Many conversions leave them out")
    if drafters[0].ends.head.norm != spec.head.norm:
        raise UnsupportedError(
            f"{name} was converted by MLX, so whether its drafter's gains include their 1 is unknown"
        )
    checkpoint = Checkpoint.of(replace(spec, towers=(*spec.towers, *drafters)), source, target.origin)
    used = {tensor for _, _, placement in checkpoint.layout for tensor in placement.names}
    modules = tuple(re.sub(r"(?<=mtp\.)layers.*", "", each.prefix) for each in drafters)
    idle = tuple(module + copy for module in modules for copy in own_layers.COPIES)
    for tensor, info in source.tensors.items():
        is_idle = tensor.startswith(idle) or tensor.endswith("rotary_emb.inv_freq") or not info.nbytes
        if tensor.startswith(modules) and tensor not in used and not is_idle:
            raise CheckpointError(f"the draft layers of a {spec.family} model do not use the tensor {tensor!r}")
    return checkpoint


def drafter_alone(weights: Any, drafter: Drafter) -> Any:
    """Of a `Checkpoint` or a `Model`. Its embedding and its head may be the target's."""
    lent = {"embedding": "embedding", "head": weights.spec.head.role}

    def parts(of: Any) -> tuple[dict[str, Any], tuple[Any, ...]]:
        borrowed = {role: of(None)[lent[role]] for role in drafter.ends.borrowed}
        return of(TowerLayer(drafter.name, ENDS)) | borrowed, tuple(map(of, weights.spec.places(drafter.name)))

    held: dict[str, Any] = {}
    if not isinstance(weights, Checkpoint):
        held["outer"], held["blocks"] = parts(weights.weights_of)
        held["towers"] = {}
    return replace(weights, spec=drafter.alone(weights.spec), layout=Layout(*parts(weights.layout.of)), **held)
