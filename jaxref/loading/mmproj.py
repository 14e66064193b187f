"""llama.cpp keeps a vision tower in a second GGUF, which it calls an mmproj."""

import contextlib
import os
from dataclasses import replace

from jaxref.architectures.vision import with_mmproj
from jaxref.checkpoint.folders import LocalFolder
from jaxref.checkpoint.gguf_file import open_gguf
from jaxref.checkpoint.locate import Location, ModelName, is_only_model, locate
from jaxref.errors import InputError, JaxrefError
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.vision import lay_out_tower


def with_named_mmproj(checkpoint: Checkpoint, mmproj: ModelName | None) -> Checkpoint:
    """Without a name, it is the one that lies alone beside the model, if that fits."""
    location = checkpoint.origin.location
    if mmproj is not None:
        if not location.is_gguf or not (named := locate(mmproj)).is_gguf:
            raise InputError("mmproj names a GGUF, and goes with a model that is a GGUF too")
        return _joined(checkpoint, named)
    if not (location.is_gguf and (name := _beside(location))):
        return checkpoint
    try:
        return _joined(checkpoint, Location(location.folder, name, is_gguf=True))
    except JaxrefError as error:
        vision = checkpoint.spec.vision and replace(checkpoint.spec.vision, absence=str(error))
        return replace(checkpoint, spec=replace(checkpoint.spec, vision=vision))


def _beside(location: Location) -> str | None:
    """Nothing in an mmproj says which model it is of, so there must be no other that it could be of."""
    names = list[str]()
    if isinstance(location.folder, LocalFolder):
        with contextlib.suppress(OSError):
            names = os.listdir(location.folder.path)
    found = [name for name in names if "mmproj" in name.lower() and name.lower().endswith(".gguf")]
    return found[0] if len(found) == 1 and is_only_model(location.file or "", names) else None


def _joined(checkpoint: Checkpoint, mmproj: Location) -> Checkpoint:
    metadata, source = open_gguf(mmproj.folder, file := mmproj.file or "")
    spec = with_mmproj(checkpoint.spec, checkpoint.origin.settings, metadata, source.tensors, file)
    lay_out_tower(spec, source)
    checkpoint.source.mmproj = source
    return replace(checkpoint, spec=spec)
