"""Opens a model by name: its spec and its tensors, with no weight read."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from jaxref.architectures.registry import spec_from_config, spec_from_gguf
from jaxref.architectures.settings import Reading
from jaxref.checkpoint.files import CONFIG_LIMIT, read_json
from jaxref.checkpoint.folders import Folder
from jaxref.checkpoint.gguf_file import open_gguf
from jaxref.checkpoint.locate import Location, ModelName, at_revision, locate
from jaxref.checkpoint.quantised.methods import method_beside, method_of, notes_on
from jaxref.checkpoint.quantised.module import Method
from jaxref.checkpoint.quantised.source import joined
from jaxref.checkpoint.safetensors_file import open_safetensors
from jaxref.checkpoint.source import Source
from jaxref.errors import CheckpointError, UnsupportedError
from jaxref.loading.adapter import with_adapter
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.drafters import with_drafter
from jaxref.loading.first_layers import Selection, before, first_layers, shortened
from jaxref.loading.mmproj import with_named_mmproj
from jaxref.loading.origin import Origin
from jaxref.loading.overrides import Overrides
from jaxref.loading.peft_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter_config
from jaxref.loading.skill import with_skill
from jaxref.loading.unstated import TIED, head_is_tied, with_mlx_gains
from jaxref.spec import Spec


def open_checkpoint(
    model: ModelName,
    *,
    headers_only: bool = False,
    overrides: Mapping[str, Any] | None = None,
    ignore_keys: Iterable[str] = (),
    skill: ModelName | None = None,
    adapter: ModelName | None = None,
    layers: int | None = None,
    drafter: bool | ModelName | None = None,
    mmproj: ModelName | None = None,
) -> Checkpoint:
    """With `layers`, it is of the first so many. Without a skill or an adapter, the others' shards stay shut."""
    changes, drafts = Overrides.of(overrides, ignore_keys), drafter is not None and drafter is not False
    target = _text_model(model, changes, skill, adapter, headers_only and not drafts, None if drafts else layers)
    checkpoint = with_drafter(target, drafter) if drafter is not None and drafts else target
    checkpoint.source.unapplied = target.source.unapplied
    return with_named_mmproj(checkpoint, mmproj)


def _text_model(
    model: ModelName,
    changes: Overrides,
    skill: ModelName | None,
    adapter: ModelName | None,
    headers_only: bool,
    layers: int | None,
) -> Checkpoint:
    location, lora = _base_and_adapter(model, adapter, headers_only)
    if layers and (location.is_gguf or lora or skill is not None):
        return first_layers(_text_model(model, changes, skill, adapter, False, None), layers)
    settings, spec, source = (
        _from_gguf(location, changes) if location.is_gguf else _from_safetensors(location, changes, layers)
    )
    checkpoint = Checkpoint.of(spec, source, Origin(str(model), location, settings, changes.values, changes.ignored))
    if skill is not None:
        checkpoint = with_skill(checkpoint, skill)
    if lora is None:
        return checkpoint
    origin = replace(
        checkpoint.origin, adapter=str(adapter or model), laid_over=(*checkpoint.origin.laid_over, lora[0])
    )
    model_type = settings.get("model_type") or checkpoint.spec.family
    return Checkpoint.of(*with_adapter(checkpoint.spec, checkpoint.source, *lora, model_type), origin)


def _adapters_home(folder: Folder) -> str | None:
    """Where its adapter lies, which tells two revisions of one repository apart. They may share the file itself."""
    config = folder.find(ADAPTER_CONFIG)
    return os.path.realpath(os.path.dirname(config.name)) if config else None


def _base_and_adapter(
    model: ModelName, adapter: ModelName | None, headers_only: bool
) -> tuple[Location, tuple[Folder, dict[str, Any]] | None]:
    """As in transformers, an adapter in the model's own folder is applied, and one that lies alone names its base."""
    location = locate(model, headers_only=headers_only)
    folder = None if adapter is None else locate(adapter).folder
    if not location.is_gguf:
        location.folder.settle(location.config_name, ADAPTER_CONFIG)
    if location.is_gguf or not location.folder.find(ADAPTER_CONFIG):
        return location, None if folder is None else (folder, read_adapter_config(folder))
    if folder is not None and _adapters_home(folder) != _adapters_home(location.folder):
        raise UnsupportedError(f"{model} has an adapter of its own ({ADAPTER_CONFIG}), and only one can be applied")
    config = read_adapter_config(location.folder)
    lora = locate(model).folder, config
    if location.file == ADAPTER_WEIGHTS or location.config_name == ADAPTER_CONFIG:
        location = Location(location.folder)
    if location.folder.find(location.config_name):
        return location, lora
    advice = f"{model} is an adapter without its base: name the base as the model, and this as its adapter"
    if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
        raise CheckpointError(advice)
    try:
        return locate(at_revision(base, config.get("revision")), headers_only=headers_only), lora
    except CheckpointError as error:
        raise CheckpointError(f"{advice}. {error}") from None


def _from_gguf(location: Location, changes: Overrides) -> tuple[dict[str, Any], Spec, Source]:
    file = location.file or ""
    stored, source = open_gguf(location.folder, file)
    spec = changes.described(stored, file, lambda own, *rest: spec_from_gguf(own, source.tensors, *rest), nested=False)
    return changes.applied(stored, file, nested=False), spec, source


def _from_safetensors(
    location: Location, changes: Overrides, layers: int | None = None
) -> tuple[dict[str, Any], Spec, Source]:
    config, spec, method = read_config(location, changes)
    wanted = before(spec, layers) if layers else list
    stored: Source = open_safetensors(location.folder, location.file, wanted)
    if layers:
        spec, stored = shortened(spec, layers), Selection(stored, wanted(stored.tensors))
    method = method or method_beside(location.folder, stored)
    source = joined(stored, method)
    spec = with_mlx_gains(replace(spec, notes=(*spec.notes, *notes_on(method))), source)
    if (tied := head_is_tied(config, spec, source)) != spec.head.tied:
        note = (
            f"the outer {TIED} and text_config's are at odds; as in transformers, the head is "
            f"{'the embedding, since no other is stored' if tied else 'the one that is stored'}"
        )
        config = config | {TIED: tied}
        spec = replace(spec, head=replace(spec.head, tied=tied), notes=(*spec.notes, note))
    return config, spec, source


def reopened(origin: Origin) -> tuple[Spec, Source]:
    """The files that a model came from, as they are now, without any skill or adapter."""
    opening = _from_gguf if origin.location.is_gguf else _from_safetensors
    return opening(origin.location, Overrides(origin.overrides, origin.ignored_keys))[1:]


def spec_of(model: ModelName, overrides: Mapping[str, Any] | None = None, ignore_keys: Iterable[str] = ()) -> Spec:
    """From the settings alone. No shard is fetched."""
    return spec_at(_base_and_adapter(model, None, True)[0], overrides, ignore_keys)


def spec_at(location: Location, values: Any, ignored: Any, reading: type[Reading] = Reading) -> Spec:
    """What the settings alone describe, under other changes."""
    changes = replace(Overrides.of(values, ignored), reading=reading)
    return (_from_gguf if location.is_gguf else read_config)(location, changes)[1]


def read_config(location: Location, changes: Overrides) -> tuple[dict[str, Any], Spec, Method | None]:
    """The config, its spec and its quantisation: all that can refuse a model before any weights are fetched."""
    file = location.folder.find(location.config_name)
    if file is None:
        raise CheckpointError(
            f"{location.config_name} is missing from {location.folder}. "
            "A GGUF on the hub is named as owner/repo:file.gguf"
        )
    stored = read_json(file, limit=CONFIG_LIMIT)
    config = changes.applied(stored, file.name, nested=True)
    method = method_of(config)
    return config, changes.described(stored, file.name, spec_from_config, nested=True), method


def open(
    model: ModelName,
    *,
    overrides: Mapping[str, Any] | None = None,
    ignore_keys: Iterable[str] = (),
    skill: ModelName | None = None,
    adapter: ModelName | None = None,
    mmproj: ModelName | None = None,
) -> tuple[Spec, Source]:
    """Opens a checkpoint. It checks the settings and the tensors' names and shapes, and reads no weight.

    Args:
        model: A folder, a file or a hub id, such as "owner/repo" or "owner/repo:file.gguf".
        overrides: Other values for keys of the config, or of a GGUF's metadata. A nested key has dots, as in
            "text_config.rope_parameters.factor".
        ignore_keys: Keys to leave out, as if the file lacked them.
        skill: The `skill` folder that a bake wrote, to lay over the model.
        adapter: A PEFT LoRA, as a folder or a hub id. It stays unmerged, so `source.values` gives the base's tensors.
        mmproj: The GGUF that holds a GGUF model's vision tower. By default it is one that lies alone beside the model.

    Returns:
        The model's description and its tensors, as `Reference` and `Model.from_source` take them.

    Raises:
        CheckpointError: The files are missing, damaged or inconsistent.
        UnsupportedError: The model has a family, a key or a format that jaxref does not compute.

    Examples:
        >>> spec, source = jaxref.open("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> source.tensors["model.norm.weight"].shape
        (576,)
    """
    checkpoint = open_checkpoint(
        model, overrides=overrides, ignore_keys=ignore_keys, skill=skill, adapter=adapter, mmproj=mmproj
    )
    return checkpoint.spec, checkpoint.source
