"""Writes a model in memory as a checkpoint."""

import warnings
from dataclasses import replace

from jaxref.architectures.registry import OTHER_MODALITIES, family_named
from jaxref.boundary.writing import FileName, new_folder
from jaxref.checkpoint.source import MemorySource, Source
from jaxref.checkpoint.writing import write_gguf
from jaxref.drafter import drafters_of, without_drafters
from jaxref.errors import CheckpointError, InputError, JaxrefError, UnsupportedError
from jaxref.kernels.precision import in_x64
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.constants import with_constants
from jaxref.loading.drafters import is_apart
from jaxref.loading.exporting import write_for_transformers
from jaxref.loading.layout import lay_out
from jaxref.loading.opening import open_checkpoint, reopened
from jaxref.loading.origin import Origin
from jaxref.loading.skill import described
from jaxref.loading.tokenizer_files import companions_of
from jaxref.loading.unstated import with_mlx_gains
from jaxref.model import Model
from jaxref.model_source import KINDS, ModelSource
from jaxref.reference import AnyModel, resolve
from jaxref.spec import ENDS, VISION, Spec, TowerLayer


@in_x64
def save(model: AnyModel, folder: FileName, *, dtype: str | None = None) -> None:
    """Writes a model with its config and tokenizer, so that transformers computes the same by default.

    An adapter or a skill is merged in, and quantised weights are written as floats. By default no value is
    rounded, so a weight that float32 cannot hold is written as float64. A model that came from a GGUF is written as
    `model.gguf`, in which such a weight is rounded to float32, and quantised ones stay so. Parts that it does not
    hold, such as a vision tower, are copied from the files that the model came from.

    Args:
        model: A model from `jaxref.load` or `jaxref.init`, with any changes to its weights.
        folder: A new or empty folder. It is written whole or not at all.
        dtype: "bfloat16", "float16" or "float32", to round the weights to, for a smaller file.

    Examples:
        >>> jaxref.save(jaxref.load("HuggingFaceTB/SmolLM2-135M-Instruct"), "copy")
    """
    if dtype not in (None, *KINDS):
        raise InputError(f"dtype should be one of {', '.join(map(repr, KINDS))}, not {dtype!r}")
    with new_folder(folder) as partial:
        written = checkpoint_of(model := resolve(model, "save", ()).executor.in_memory(), dtype)
        origin, source = written.origin, written.source
        if origin.location.is_gguf:
            write_gguf(partial, origin.settings, source, origin.location)
        else:
            write_for_transformers(partial, origin.settings, source, model.spec, companions_of(origin))
        open_checkpoint(partial)


def checkpoint_of(model: Model, dtype: str | None = None) -> Checkpoint:
    """The model as it would be saved. It no longer has the name of files, from which its weights may differ."""
    origin = replace(model.origin, name=Origin.name, skill=None, adapter=None)
    if not origin.settings:
        raise InputError("only a model that has a config can be written, as from jaxref.load or jaxref.init")
    if any(map(is_apart, drafters_of(model.spec))):
        raise UnsupportedError("one checkpoint is written, and this model has a separate drafter: load it without")
    if model.spec.format == "gguf" and TowerLayer(VISION, ENDS) in model.towers:
        raise UnsupportedError("an mmproj is not written, so a GGUF model must be given without `with_vision`")
    source = ModelSource(model, _not_run(model), KINDS.get(dtype or ""))
    stated = described(Checkpoint(model.spec, model.layout, source, origin), origin.settings)
    if with_mlx_gains(with_constants(stated, source)[0], source) != _as_configured(model, stated):
        raise InputError("this model's spec is not the one that its config describes: load it with overrides")
    return Checkpoint(spec := without_drafters(model.spec), lay_out(spec, source), source, origin)


def _as_configured(model: Model, stated: Spec) -> Spec:
    """Its spec without what other files add: a drafter, or a GGUF's vision tower."""
    spec = without_drafters(model.spec)
    return replace(spec, vision=stated.vision) if spec.format == "gguf" else spec


def _not_run(model: Model) -> Source:
    """The tensors of its files, if the config speaks of parts that a Model does not hold."""
    is_declared = model.spec.draft_layers or any(map(OTHER_MODALITIES.fullmatch, model.origin.settings))
    if is_declared or ((drafts := family_named(model.spec.family).drafts) and drafts.module):  # as Qwen's need not
        try:
            spec, source = reopened(model.origin)
            if with_constants(spec, source)[0] != _as_configured(model, spec):
                raise CheckpointError("they now hold another model")
            return source
        except JaxrefError as error:
            if is_declared:
                warnings.warn(f"only the text model is saved, for lack of its original files: {error}", stacklevel=5)
    return MemorySource({})
