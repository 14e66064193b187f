"""Opens a model by name: its spec and its tensors, with no weight read."""

from dataclasses import dataclass
from typing import Any

from jaxref.architectures.layout import Layout, lay_out, refuse_surplus
from jaxref.architectures.registry import spec_from_config, spec_from_gguf
from jaxref.architectures.tables import with_tables
from jaxref.checkpoint.files import CONFIG_LIMIT, read_json
from jaxref.checkpoint.gguf_file import open_gguf
from jaxref.checkpoint.locate import Location, ModelName, locate
from jaxref.checkpoint.safetensors_file import open_safetensors
from jaxref.checkpoint.scaled_tensors import ScaledSource, fp8_block_shape
from jaxref.checkpoint.source import Source
from jaxref.errors import CheckpointError, InputError
from jaxref.spec import Spec


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    settings: dict[str, Any]  # config.json, or GGUF's metadata
    spec: Spec
    source: Source


def open_checkpoint(model: ModelName, *, headers_only: bool = False) -> Checkpoint:
    location = locate(model, headers_only=headers_only)
    folder, file = location.folder, location.file
    source: Source
    if location.is_gguf:
        assert file
        settings, source = open_gguf(folder, file)
        spec = spec_from_gguf(settings, source.tensors, file)
    else:
        if (config := folder.find(location.config_name)) is None:
            raise CheckpointError(
                f"{location.config_name} is missing from {folder}. A GGUF on the hub is named as owner/repo:file.gguf"
            )
        settings = read_json(config, limit=CONFIG_LIMIT)
        # Both can refuse the model before any weights are fetched.
        inner = settings.get("text_config")
        nested = inner.get("quantization_config") if isinstance(inner, dict) else None
        fp8_block = fp8_block_shape(settings.get("quantization_config") or nested)
        spec = spec_from_config(settings, config.name)
        source = ScaledSource(open_safetensors(folder, file), fp8_block)
    return Checkpoint(location, settings, bind(spec, source)[0], source)


def open(model: ModelName) -> tuple[Spec, Source]:
    """The spec and the tensors of a folder, a file or a hub id. Names and shapes are checked; no weight is read.

    >>> spec, source = jaxref.open("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> source.tensors["model.norm.weight"].shape
    (576,)
    """
    checkpoint = open_checkpoint(model)
    return checkpoint.spec, checkpoint.source


def bind(spec: Spec, source: Source) -> tuple[Spec, Layout]:
    """Checks that `source` holds exactly the tensors that `spec` needs, and says where each weight is."""
    if not isinstance(spec, Spec) or not isinstance(source, Source):
        found = f"{type(spec).__name__} and {type(source).__name__}"
        raise InputError(f"expected a Spec and a Source, as from jaxref.open or jaxref.MemorySource; got {found}")
    spec, tables = with_tables(spec, source)
    layout = lay_out(spec, source)
    refuse_surplus(spec, source, layout, tables)
    return spec, layout
