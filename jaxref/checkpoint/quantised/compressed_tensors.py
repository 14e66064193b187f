"""compressed-tensors, which llm-compressor writes: groups of modules, each with a scheme of its own."""

import re
from dataclasses import dataclass

import numpy as np

from jaxref.checkpoint.quantised.fields import Fields
from jaxref.checkpoint.quantised.module import ALL, Method, Module, Packed, Reader, unsigned, word_fields, words_for
from jaxref.checkpoint.quantised.small_floats import POWERS_OF_TWO, fp4_weight
from jaxref.errors import CheckpointError
from jaxref.weights.matrix import FLOAT_KINDS
from jaxref.weights.scaled_rows import RowFormat
from jaxref.weights.schemes import Asked, Scale, Scheme, Unhandled

FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip
WEIGHT_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")


@dataclass(frozen=True)
class Numbers:
    """How weights, activations or the cache are quantised."""

    codes: str
    symmetric: bool
    strategy: str
    dynamic: bool | str
    rows: int | None  # that share a scale. None is all
    group: int | None  # the same for columns
    microscaling: bool
    regrouped: bool

    @classmethod
    def of(cls, fields: Fields, strategies: tuple[str, ...] = (*WEIGHT_STRATEGIES, "token", "attn_head")) -> "Numbers":
        is_float = fields.choice("type", ("int", "float"), "int") == "float"
        bits = fields.choice("num_bits", (4, 8) if is_float else range(1, 9), 8)
        group = fields.group("group_size", -1)
        implied = "group" if group else "channel" if fields.get("group_size") else "tensor"
        strategy = fields.choice("strategy", strategies, implied)
        if (group is None) == strategy.endswith("group"):
            raise fields.invalid("group_size", f"{'absent' if group else 'positive'} with the strategy {strategy!r}")
        rows, group = fields.block("block_structure") if strategy == "block" else (1, group)
        numbers = cls(
            {4: "E2M1", 8: "E4M3"}[bits] if is_float else f"INT{bits}",
            fields.choice("symmetric", (True,) if is_float else (True, False), True),
            strategy,
            fields.choice("dynamic", (False, True, "local"), False),
            None if strategy == "tensor" else rows,
            group,
            is_float and group == 32 and fields.get("scale_dtype") == "torch.uint8",
            fields.choice("actorder", (False, True, "group", "dynamic", "weight", "static"), False)
            in (True, "group", "dynamic"),
        )
        fields.finish("observer", "observer_kwargs", "scale_dtype", "zp_dtype")
        return numbers

    @property
    def asked(self) -> Asked:
        if self.symmetric and self.codes in ("INT8", "INT4", "E4M3", "E2M1"):
            match self.strategy, self.dynamic:
                case "tensor", False:
                    return Scheme(self.codes, Scale.STORED)
                case "token" | "group", True:
                    return Scheme(self.codes, Scale.MICROSCALING if self.microscaling else Scale.HALF_RANGE, self.group)
                case "tensor_group", "local" if self.codes == "E2M1":
                    return Scheme(self.codes, Scale.TWO_LEVELS, self.group)
        manner = f"{'dynamic' if self.dynamic else 'static'}, {'symmetric' if self.symmetric else 'asymmetric'}"
        return Unhandled(f"{manner} {self.codes} with the strategy {self.strategy!r}")


@dataclass(frozen=True)
class Group:
    weights: Numbers
    operand: Asked

    @classmethod
    def of(cls, fields: Fields) -> "Group":
        fields.expect("format", *FORMATS)
        if not fields.get("weights"):
            raise fields.unsupported("weights", "a group must quantise weights")
        weights = Numbers.of(fields.within("weights"), WEIGHT_STRATEGIES)
        if weights.dynamic:
            raise fields.within("weights").unsupported("dynamic", "the scales of weights must be stored")
        operand = Numbers.of(fields.within("input_activations")).asked if fields.get("input_activations") else None
        if fields.get("output_activations"):
            operand = Unhandled("output_activations")
        fields.finish("targets")
        return cls(weights, operand)


class CompressedTensors(Method):
    def __init__(self, fields: Fields) -> None:
        if not str(fields.get("version", "0.")).startswith("0."):
            raise fields.unsupported("version", "handled are those before 1.0")
        fields.choice("format", FORMATS)
        fields.expect("quantization_status", "compressed", "frozen")
        fields.within("sparsity_config").expect("format", "dense")
        targets: dict[str, Group] = {}
        for section in fields.sections("config_groups").values():
            targets |= dict.fromkeys(section.names("targets"), Group.of(section))
        if not targets:
            raise fields.invalid("config_groups", "at least one group with targets")
        self._targets = targets
        self._patterns: dict[re.Pattern[str], Group] = {
            fields.pattern(target[3:]): targets[target] for target in sorted(targets) if target.startswith("re:")
        }
        self._groups = set(targets.values())
        self.rounds_operands = any(group.operand for group in self._groups)
        if fields.get("kv_cache_scheme"):
            cache = Numbers.of(fields.within("kv_cache_scheme"))
            self.cache = Unhandled("a dynamic kv_cache_scheme") if cache.dynamic else cache.asked
        fields.finish("ignore", "global_compression_ratio")

    def _group_of(self, name: str) -> Group:
        """As in the library, a name prevails over an expression, and that over a class."""
        if len(self._groups) == 1:
            return next(iter(self._groups))
        matching = (group for pattern, group in self._patterns.items() if pattern.match(name))
        its_class = "Embedding" if name.endswith("embed_tokens") else "Linear"
        if group := self._targets.get(name) or next(matching, None) or self._targets.get(its_class):
            return group
        raise CheckpointError(f"{name!r} is quantised, but is the target of none of the config_groups")

    def packed(self, module: Module) -> Packed | None:
        if module.bare or (module.kind("weight") in FLOAT_KINDS and not module.has("weight_scale")):
            return None
        group = self._group_of(module.name)
        packed = _fp4(module, group.weights) if group.weights.codes == "E2M1" else _scaled(module, group.weights)
        two_levels = isinstance(group.operand, Scheme) and group.operand.scale is Scale.TWO_LEVELS
        module.reads(group.operand, "input_global_scale" if two_levels else "input_scale", packed.shape[:-2])
        if isinstance(group.operand, Unhandled):
            module.pass_over("input_scale", "input_zero_point", "input_global_scale", "output_scale")
        return packed


def _fp4(module: Module, weights: Numbers) -> Packed:
    if weights.strategy == "tensor_group":
        over = "OVER", "weight_global_scale"
        return fp4_weight(module, "weight_packed", "weight_scale", weights.group or 16, ("F8_E4M3",), over)
    return fp4_weight(module, "weight_packed", "weight_scale", weights.group or 32, POWERS_OF_TWO)


def _scaled(module: Module, weights: Numbers) -> Packed:
    """Integers in words or in bytes, or FP8."""
    if weights.codes == "E4M3":
        codes, shape, read = "E4M3", module.shape("weight", 2, 3), module.take("weight", ("F8_E4M3",))
    elif module.has("weight_packed"):
        codes, (shape, read) = weights.codes, _words(module, weights)
    else:
        codes, shape, read = "INT8", module.shape("weight", 2, 3), unsigned(module.take("weight", ("I8",)))
    group, rows = min(weights.group or shape[-1], shape[-1]), weights.rows or shape[-2]
    scales = module.scales(
        "weight_scale", shape, group, POWERS_OF_TWO if weights.microscaling else FLOAT_KINDS, rows=rows
    )
    if indexed := weights.regrouped or module.has("weight_g_idx"):
        module.regroup("weight_g_idx", shape[-1], group)
    zeros = None if weights.symmetric else _zero_points(module, int(codes[-1]), shape, group, rows)
    return Packed(
        shape, RowFormat(codes, group, scales.kind, "ZERO" if zeros else None, None, indexed), read, scales.read, zeros
    )


def _words(module: Module, weights: Numbers) -> tuple[tuple[int, ...], Reader]:
    """Only `weight_shape` says how much of a row's last word is padding, but whole groups leave none."""
    stored, bits = module.shape("weight_packed", 2, 3), int(weights.codes[-1])
    words, stated = module.take("weight_packed", ("I32",)), module.take("weight_shape", ("I64", "I32"), (len(stored),))
    columns = stored[-1] * 32 // bits
    if not weights.group or columns % weights.group or weights.group * bits % 32:
        columns = int(stated(ALL)[-1])
    shape = (*stored[:-1], columns)
    if words_for(columns, bits) != stored[-1]:
        raise module.wrong(
            "weight_shape", f"has {columns} columns, which are not {stored[-1]} words of {bits}-bit codes"
        )

    def read(rows: slice) -> np.ndarray:
        if (found := tuple(stated(ALL).tolist())) != shape:
            raise module.wrong("weight_shape", f"says {found}, but the codes make {shape}")
        return words(rows)

    return shape, read


def _zero_points(module: Module, bits: int, shape: tuple[int, ...], group: int, rows: int) -> Reader:
    """Packed along the rows, or as signed bytes."""
    *stack, height, width = shape
    grid, half = (*stack, -(-height // rows), -(-width // group)), 1 << (bits - 1)
    in_words = module.kind("weight_zero_point") == "I32"
    shapes = [(*stack, words_for(grid[-2], bits), grid[-1])] if in_words else [grid, *[(1,)] * (max(grid) == 1)]
    stored = module.take("weight_zero_point", ("I32", "I8"), *shapes)

    def read(chosen: slice) -> np.ndarray:
        if in_words:
            zeros = word_fields(stored(ALL).swapaxes(-1, -2), bits, grid[-2]).swapaxes(-1, -2)
        else:
            zeros = stored(ALL).reshape(grid).astype(np.int16) + half
            if zeros.min() < 0 or zeros.max() >= 2 * half:
                raise module.wrong("weight_zero_point", f"should hold numbers from {-half} to {half - 1}")
        return zeros.astype(np.uint8).take(np.arange(height) // rows, axis=-2)[chosen]

    return read
