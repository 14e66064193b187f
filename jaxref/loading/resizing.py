"""Changes a config's sizes or layers, by the names of its keys. Its family says which other keys must follow."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxref.architectures.registry import spec_from_config
from jaxref.architectures.settings import HARMLESS, Reading
from jaxref.errors import UnsupportedError
from jaxref.loading.overrides import Describe, Overrides
from jaxref.spec import Block, Spec

NOT_OF_THE_TEXT_MODEL = re.compile(r"(^|\.)(vision|audio|quantization|task_specific|generation)(_config|_params)?\.")
NEURON_KEYS = re.compile(r"\w*(intermediate_size|feed_forward_length)\w*|block_ff_dim|n_inner|share_expert_dims?")
# The ways in which a key speaks of layers, in a config and in GGUF.
COUNT = re.compile(r"num_(hidden_)?layers|n_layer|block_count")
DRAFTS = re.compile(r"(num_)?nextn_predict_layers|num_mtp_(layers|modules)|mtp_num_hidden_layers")
LEADING = re.compile(
    r"first_k_dense_replace|max_window_layers|num_(hash|dense)_layers|(leading_dense_block|hash_layer)_count"
    r"|moe_layer_start_index"
)
TRAILING = re.compile(r"num_kv_shared_layers|shared_kv_layers")
NUMBERED_FROM = {
    "mlp_only_layers": 0, "moe_layers": 0, "full_attn_idxs": 0, "layers": 0, "moe_layers_enum": 0,
    "ple_layer_ids": 1, "kda_layers": 1, "full_attn_layers": 1,
}  # fmt: skip
BY_NUMBER = "per_layer_config"
# Any other list has an entry for each layer, if it is long enough.
OTHER_LISTS = re.compile(
    r"^(tokenizer|general|clip)\.|(vision|audio|ple)\.|mtp_|(_factor|_sections?|_multipliers|_limit)$"
)


@dataclass(frozen=True)
class Described:
    """A config, or GGUF's metadata if it is not `nested`, with what its family made of it."""

    settings: dict[str, Any]
    spec: Spec
    reading: Reading
    describe: Describe
    nested: bool

    @classmethod
    def of(cls, settings: dict[str, Any], describe: Describe = spec_from_config, nested: bool = True) -> "Described":
        reading = Reading()
        return cls(settings, describe(settings, "the config", reading), reading, describe, nested)

    def entries(self) -> Iterator[tuple[str, str, Any]]:
        """The whole name, the last word and the value of each key, and of each size that was left to a default."""
        defaults = {name: size for name, size in self.reading.sizes.items() if size}
        for name, value in (defaults | dict(flattened(self.settings))).items():
            if not NOT_OF_THE_TEXT_MODEL.search(name):
                yield name, name.rpartition(".")[2], defaults.get(name) if value is None else value

    def changed(self, changes: Mapping[str, Any]) -> "Described":
        """Keys that repeat a changed one, or follow from it, change with it."""
        settings, reading = self._with(self.settings, changes), Reading(mended={})
        self.describe(settings, "the config", reading)
        return self.of(self._with(settings, reading.mended or {}), self.describe, self.nested)

    def _with(self, settings: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        return Overrides(dict(changes)).applied(settings, "the config", nested=self.nested)


def flattened(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield key, value
        if isinstance(value, dict):
            yield from ((f"{key}.{inner}", each) for inner, each in flattened(value))


def with_layers(model: Described, kept: Sequence[int], *, drafts: bool = False) -> Described:
    """Only the `kept` layers, and perhaps the `drafts`. It is refused unless each computes what it did."""
    layers, changes = model.spec.layers, dict[str, Any]()
    for name, key, value in model.entries():
        if (new := _for_layers(name, key, value, kept, layers)) != value and not (drafts and DRAFTS.fullmatch(key)):
            changes[name] = new
    cut = model.changed(changes)
    if cut.spec.layers != len(kept):
        raise UnsupportedError(f"the config still has {cut.spec.layers} layers when its lists are cut to {len(kept)}")
    for layer, block in zip(kept, cut.spec.blocks, strict=True):
        if not _is_same(model.spec.blocks[layer], block, model.spec.width):
            raise UnsupportedError(f"layer {layer} would compute something else in a model of {len(kept)} layers")
    return cut


def _for_layers(name: str, key: str, value: Any, kept: Sequence[int], layers: int) -> Any:
    if type(value) is int and key != "scale_depth":
        counts = (
            (COUNT, len(kept)),
            (DRAFTS, 0),
            (LEADING, sum(layer < value for layer in kept)),
            (TRAILING, sum(layer >= layers - value for layer in kept)),
        )
        return next((count for keys, count in counts if keys.fullmatch(key)), value)
    if key == "scale_depth" and type(value) in (int, float):
        return _for_root(value / math.sqrt(layers), len(kept))
    if isinstance(value, str) and key in NUMBERED_FROM:
        numbers = [int(each) for each in value.split(",") if each.strip()]
        return ",".join(map(str, _for_layers(name, key, numbers, kept, layers)))
    if isinstance(value, list) and (first := NUMBERED_FROM.get(key)) is not None:
        return [new + first for new, old in enumerate(kept) if old + first in value]
    if isinstance(value, dict) and key == BY_NUMBER:
        return {str(kept.index(int(old))): own for old, own in value.items() if int(old) in kept}
    is_listed = isinstance(value, list) or (isinstance(value, str) and key.endswith("_pattern"))
    if not is_listed or len(value) < layers or HARMLESS.fullmatch(key) or OTHER_LISTS.search(name):
        return value
    entries = [value[layer] for layer in kept]
    return "".join(entries) if isinstance(value, str) else entries


def _for_root(quotient: float, count: int) -> float:
    """What gives exactly this `quotient`, if anything does, when it is divided by the root of `count`."""
    product = quotient * (root := math.sqrt(count))
    near = product, math.nextafter(product, 0), math.nextafter(product, math.inf)
    return min(near, key=lambda each: abs(each / root - quotient))


def _is_same(before: Block, after: Block, width: int) -> bool:
    """A block need no longer leave values for layers that are gone."""
    if before.shares and not after.shares:
        return list(before.declare(width)) == list(after.declare(width))
    return before == after
