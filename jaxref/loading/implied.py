"""A config with no weights beside it, as the checkpoint that it implies. Such a one can be described, but not run."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.checkpoint.gguf_file import MOST_ENTRIES
from jaxref.checkpoint.locate import Location, ModelName, locate
from jaxref.checkpoint.safetensors_file import NoWeightsError
from jaxref.checkpoint.source import PLAIN_TYPES, MemorySource, Source, TensorInfo
from jaxref.errors import CheckpointError, UnsupportedError
from jaxref.loading.layout import lay_out
from jaxref.loading.opening import Checkpoint, open_checkpoint, read_config
from jaxref.loading.origin import Origin
from jaxref.loading.overrides import Overrides
from jaxref.spec import Spec

KINDS = {"float16": "F16", "float32": "F32", "float64": "F64"}


class ImpliedSource(Source):
    """The names and shapes that a spec needs, all of one type, with no values."""

    def __init__(self, spec: Spec, kind: str) -> None:
        experts = sum(router.experts for router in spec.routers.values())
        if experts > MOST_ENTRIES:
            raise UnsupportedError(f"the config has {experts} experts in all, and the limit is {MOST_ENTRIES}")
        self.layout, size = lay_out(spec, MemorySource({}), check=False), np.dtype(PLAIN_TYPES[kind]).itemsize
        self.tensors = {
            name: TensorInfo(shape, kind, size * math.prod(shape))
            for _, _, placement in self.layout
            for name, shape in zip(placement.names, placement.stored_shapes, strict=True)
        }

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        raise CheckpointError(f"the tensor {name!r} cannot be read, since the model has only a config")


def open_or_imply(model: ModelName, overrides: Mapping[str, Any], ignore_keys: Iterable[str]) -> Checkpoint:
    changes = Overrides.of(overrides, ignore_keys)
    try:
        return open_checkpoint(model, headers_only=True, overrides=changes.values, ignore_keys=changes.ignored)
    except NoWeightsError as absence:
        location = locate(model, headers_only=True)
        config, spec, _ = read_config(location, changes)
        sections = config, config.get("text_config") or {}
        dtypes = [section[key] for section in sections for key in ("dtype", "torch_dtype") if section.get(key)]
        kind = KINDS.get(str(dtypes[0]), "BF16") if dtypes else "BF16"
        note = f"{absence}. The tensors are those that the config implies, each counted as {kind}"
    if any(each.is_matrix and not each.shape[0] for at in range(spec.layers) for each in spec.weights_of(at).values()):
        note += "; n-gram tables are left out, since only the weights say how large they are"
    spec = replace(spec, notes=(*spec.notes, note))
    source = ImpliedSource(spec, kind)
    return Checkpoint(
        spec, source.layout, source, Origin(str(model), location, config, changes.values, changes.ignored)
    )


def config_at(location: Location, changes: Overrides) -> dict[str, Any]:
    """A model's config, which is checked. Nothing else is fetched."""
    if location.is_gguf:
        raise UnsupportedError(
            f"{location.file} is a GGUF, which has no config.json: name the model that it was made from"
        )
    return read_config(location, changes)[0]
