"""The first layers of a checkpoint as a checkpoint of their own, with the bytes of their tensors unchanged."""

from pathlib import Path

from jaxref.architectures.registry import spec_from_gguf
from jaxref.checkpoint.gguf_file import open_gguf
from jaxref.checkpoint.locate import Location
from jaxref.checkpoint.quantised.methods import GPTQ_FILE, MODELOPT_FILE
from jaxref.checkpoint.safetensors_file import open_safetensors
from jaxref.checkpoint.writing import read_files, write_files, write_gguf, write_safetensors
from jaxref.errors import InputError, JaxrefError, UnsupportedError
from jaxref.loading.first_layers import Selection, before
from jaxref.loading.opening import open_checkpoint, read_config
from jaxref.loading.overrides import Overrides
from jaxref.loading.peft_files import ADAPTER_CONFIG
from jaxref.loading.resizing import Described, with_layers
from jaxref.loading.tokenizer_files import BESIDE_WEIGHTS
from jaxref.spec import Spec


def write_slice(folder: Path, location: Location, layers: int, changes: Overrides) -> Spec:
    if location.is_gguf:
        _slice_gguf(folder, location, layers, changes)
    else:
        _slice_safetensors(folder, location, layers, changes)
        write_files(folder, read_files(location.folder, (*BESIDE_WEIGHTS, GPTQ_FILE, MODELOPT_FILE)))
    return open_checkpoint(folder).spec


def _slice_safetensors(folder: Path, location: Location, layers: int, changes: Overrides) -> None:
    if location.folder.has(ADAPTER_CONFIG):
        raise UnsupportedError(f"{location.folder} has an adapter ({ADAPTER_CONFIG}): slice its base")
    whole = Described.of(read_config(location, changes)[0])
    config, wanted = _first(whole, layers).settings, before(whole.spec, layers)
    source = open_safetensors(location.folder, location.file, wanted)
    write_safetensors(folder, config, Selection(source, wanted(source.tensors)))


def _slice_gguf(folder: Path, location: Location, layers: int, changes: Overrides) -> None:
    stored, source = open_gguf(location.folder, location.file or "")
    metadata = changes.applied(stored, location.file or "", nested=False)
    whole = Described.of(metadata, lambda own, *rest: spec_from_gguf(own, source.tensors, *rest), nested=False)
    kept = Selection(source, before(whole.spec, layers)(source.tensors))
    write_gguf(folder, _first(whole, layers).settings, kept, location)


def _first(whole: Described, layers: int) -> Described:
    if not 0 < layers <= whole.spec.layers:
        raise InputError(f"the model has {whole.spec.layers} layers, so a slice cannot have {layers}")
    reasons = []
    for count in range(layers, whole.spec.layers + 1):
        try:
            cut = _cut(whole, count)
        except JaxrefError as error:
            reasons.append(error)
            continue
        if not reasons:
            return cut
        break
    longer = layers + len(reasons)
    advice = f" The next slice that can be written has {longer} layers." if longer < whole.spec.layers else ""
    raise UnsupportedError(f"the first {layers} layers make no model of this family: {reasons[0]}.{advice}")


def _cut(whole: Described, layers: int) -> Described:
    cut = with_layers(whole, range(layers))
    if cut.spec.weights_of(None) != whole.spec.weights_of(None):
        raise UnsupportedError("its embedding has a part for every layer, which would have to be cut")
    return cut
