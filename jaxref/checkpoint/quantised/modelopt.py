"""NVIDIA's ModelOpt: one algorithm for the model, one for each module, or only one for the cache."""

from typing import Any, NamedTuple, TypeVar

from jaxref.checkpoint.quantised.fields import Fields
from jaxref.checkpoint.quantised.module import Method, Module, Packed
from jaxref.checkpoint.quantised.small_floats import POWERS_OF_TWO, fp4_weight, fp8_blocks, fp8_weight
from jaxref.weights.matrix import FLOAT_KINDS
from jaxref.weights.schemes import Asked, Scale, Scheme, Unhandled

MIXED = "MIXED_PRECISION"
SQUARE_BLOCKS = ("FP8_PB_WO", "FP8_BLOCK_SCALES")
# How each algorithm rounds activations.
OPERANDS: dict[str, Asked] = {
    "FP8": Scheme("E4M3", Scale.STORED),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("E4M3", Scale.LARGEST),
    "FP8_PB_WO": None,
    "FP8_BLOCK_SCALES": Scheme("E4M3", Scale.LARGEST, 128),
    "MXFP8": Scheme("E4M3", Scale.POWER_ABOVE, 32),
    "NVFP4": Scheme("E2M1", Scale.TWO_LEVELS, 16),
    "W4A16_NVFP4": None,
}
# How many columns share a scale. Only FP8_PB_WO may have another size.
GROUPS = {"FP8_PB_WO": 128, "FP8_BLOCK_SCALES": 128, "MXFP8": 32, "NVFP4": 16, "W4A16_NVFP4": 16}
FP8_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}
HARMLESS = (
    "producer", "ignore", "exclude_modules", "group_size", "moe_quant_algo", "kv_cache_deployment_supported",
    "config_groups",  # which restates the algorithms in the words of compressed-tensors
)  # fmt: skip

Entry = TypeVar("Entry")


class Algorithm(NamedTuple):
    name: str
    group: int


class ModelOpt(Method):
    """`others` reads the modules that a mixed checkpoint does not list, as when only its experts were converted."""

    cache_scales_optional = True

    def __init__(self, fields: Fields, others: Method | None = None) -> None:
        stated = fields.get("quant_algo")
        self._usual = None if stated in (None, MIXED) else _algorithm(fields, MIXED)
        self._special, self._others = {}, others
        for name, section in fields.sections("quantized_layers").items():
            self._special[name] = _algorithm(section)
            section.finish()
        if stated == MIXED and not self._special:
            raise fields.invalid("quantized_layers", "the algorithm of each quantised module")
        self.rounds_operands = any(OPERANDS[each.name] for each in (self._usual, *self._special.values()) if each)
        self.rounds_operands |= bool(others and others.rounds_operands)
        self.fp8_block = others.fp8_block if others else None
        spellings = fields.get("kv_cache_quant_algo"), fields.get("kv_cache_scheme")
        self.cache, self._caches = _cache(next(filter(None, spellings), None)), {}
        for name, section in fields.sections("kv_cache_quantized_layers").items():
            self._caches[name] = _cache(section.get("quant_algo"))
            section.finish()
        fields.expect("kv_cache_schema_version", 1)
        fields.finish(*HARMLESS)

    def cache_of(self, attention: str) -> Asked:
        return _entry_for(attention, self._caches) if self._caches else self.cache

    def packed(self, module: Module) -> Packed | None:
        if module.bare or (algorithm := self._usual or _entry_for(module.name, self._special)) is None:
            return self._others.packed(module) if self._others else None
        scale = module.first("weight_scale", "weight_scale_inv")
        if module.kind("weight") in FLOAT_KINDS and not module.has(scale):
            return None
        if is_fp4 := algorithm.name.endswith("NVFP4"):
            packed = fp4_weight(module, "weight", scale, algorithm.group, ("F8_E4M3",), ("TIMES", "weight_scale_2"))
        elif algorithm.name in SQUARE_BLOCKS:
            packed = fp8_blocks(module, scale, algorithm.group, algorithm.group)
        elif algorithm.name == "MXFP8":
            packed = fp8_blocks(module, scale, 1, algorithm.group, POWERS_OF_TWO)
        else:
            packed = fp8_weight(module, scale, by_row=algorithm.name != "FP8")
        module.reads(OPERANDS[algorithm.name], stack=packed.shape[:-2], inverted=is_fp4)
        module.pass_over("input_scale")
        return packed


def _algorithm(fields: Fields, *also: str) -> Algorithm:
    name = fields.choice("quant_algo", (*OPERANDS, *also, "fp8_pb_wo")).upper()  # which older versions write so
    if name == "FP8_PB_WO":
        if (group := fields.group("group_size", GROUPS[name])) is None:
            raise fields.invalid("group_size", "the side of a block")
        return Algorithm(name, group)
    if name in GROUPS:
        fields.expect("group_size", GROUPS[name])
    return Algorithm(name, GROUPS.get(name, 0))


def _cache(algorithm: Any) -> Asked:
    if not algorithm:
        return None
    return Scheme("E4M3", Scale.STORED) if algorithm in ("FP8", FP8_CACHE) else Unhandled(f"a {algorithm} cache")


def _entry_for(name: str, entries: dict[str, Entry]) -> Entry | None:
    """An entry may name a module that holds others, such as all of a layer's experts."""
    parts = name.split(".")
    runs = (".".join(parts[start:stop]) for stop in range(len(parts), 0, -1) for start in range(stop))
    return next((entries[run] for run in runs if run in entries), None)
