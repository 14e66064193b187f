"""Opens a model by name: its spec and its tensors, with no weight read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxref.architectures.registry import spec_from_config, spec_from_gguf
from jaxref.checkpoint.files import CONFIG_LIMIT, read_json
from jaxref.checkpoint.gguf_file import open_gguf
from jaxref.checkpoint.locate import Location, ModelName, locate
from jaxref.checkpoint.safetensors_file import open_safetensors
from jaxref.checkpoint.scaled_tensors import ScaledSource, fp8_block_shape
from jaxref.checkpoint.source import Source
from jaxref.errors import CheckpointError, InputError, UnsupportedError
from jaxref.loading.layout import Layout, lay_out, refuse_surplus
from jaxref.loading.overrides import Overrides
from jaxref.loading.tables import with_tables
from jaxref.loading.tied_head import TIED, head_is_tied
from jaxref.spec import Spec

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    settings: dict[str, Any]  # config.json, or GGUF's metadata, after the overrides
    spec: Spec
    source: Source
    overrides: dict[str, Any] = field(default_factory=dict)
    ignored_keys: tuple[str, ...] = ()


def open_checkpoint(
    model: ModelName,
    *,
    headers_only: bool = False,
    overrides: Mapping[str, Any] | None = None,
    ignore_keys: Iterable[str] = (),
) -> Checkpoint:
    changes = Overrides.of(overrides, ignore_keys)
    location = locate(model, headers_only=headers_only)
    settings, spec, source = _from_gguf(location, changes) if location.is_gguf else _from_safetensors(location, changes)
    return Checkpoint(location, settings, bind(spec, source)[0], source, changes.values, changes.ignored)


def _from_gguf(location: Location, changes: Overrides) -> tuple[dict[str, Any], Spec, Source]:
    file = location.file or ""
    stored, source = open_gguf(location.folder, file)
    spec = changes.described(
        stored, file, lambda metadata, reading: spec_from_gguf(metadata, source.tensors, file, reading), nested=False
    )
    return changes.applied(stored, file, nested=False), spec, source


def _from_safetensors(location: Location, changes: Overrides) -> tuple[dict[str, Any], Spec, Source]:
    config, spec, fp8_block = read_config(location, changes)
    source = ScaledSource(open_safetensors(location.folder, location.file), fp8_block)
    if (tied := head_is_tied(config, spec, source)) != spec.head.tied:
        note = (
            f"the outer {TIED} and text_config's are at odds; as in transformers, the head is "
            f"{'the embedding, since no other is stored' if tied else 'the one that is stored'}"
        )
        config = config | {TIED: tied}
        spec = replace(spec, head=replace(spec.head, tied=tied), notes=(*spec.notes, note))
    return config, spec, source


def read_config(location: Location, changes: Overrides) -> tuple[dict[str, Any], Spec, tuple[int, int] | None]:
    """The config, its spec and its FP8 block shape: all that can refuse a model before any weights are fetched."""
    file = location.folder.find(location.config_name)
    if location.folder.find(ADAPTER_CONFIG):
        raise UnsupportedError(
            f"{location.folder} holds a PEFT adapter ({ADAPTER_CONFIG}), which transformers would apply, and jaxref "
            "cannot. Merge it into its base with PEFT's merge_and_unload, or name a copy of the base that is without it"
        )
    if file is None:
        raise CheckpointError(
            f"{location.config_name} is missing from {location.folder}. "
            "A GGUF on the hub is named as owner/repo:file.gguf"
        )
    stored = read_json(file, limit=CONFIG_LIMIT)
    config = changes.applied(stored, file.name, nested=True)
    inner = config.get("text_config")
    nested = inner.get("quantization_config") if isinstance(inner, dict) else None
    fp8_block = fp8_block_shape(config.get("quantization_config") or nested)
    spec = changes.described(
        stored, file.name, lambda config, reading: spec_from_config(config, file.name, reading), nested=True
    )
    return config, spec, fp8_block


def open(
    model: ModelName, *, overrides: Mapping[str, Any] | None = None, ignore_keys: Iterable[str] = ()
) -> tuple[Spec, Source]:
    """The spec and the tensors of a folder, a file or a hub id. Names and shapes are checked; no weight is read.

    `overrides` gives keys of the config or of GGUF's metadata other values, and `ignore_keys` leaves keys out.
    A nested key has dots, as in "text_config.rope_parameters.factor".

    >>> spec, source = jaxref.open("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> source.tensors["model.norm.weight"].shape
    (576,)
    """
    checkpoint = open_checkpoint(model, overrides=overrides, ignore_keys=ignore_keys)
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
