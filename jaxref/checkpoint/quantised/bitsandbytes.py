"""bitsandbytes: int8 with a scale for each row, and four-bit codes whose blocks run on from one row into the next."""

import json
import math
from collections.abc import Callable

import numpy as np

from jaxref.checkpoint.quantised.fields import Fields
from jaxref.checkpoint.quantised.module import ALL, Method, Module, Packed, nibbles, unsigned
from jaxref.weights.scaled_rows import CODE_LEVELS, RowFormat
from jaxref.weights.schemes import Asked, Scale, Scheme, Unhandled

STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
LONGEST_STATE = 1 << 12
HARMLESS = (
    "_load_in_4bit", "_load_in_8bit", "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "bnb_4bit_use_double_quant",
    "llm_int8_enable_fp32_cpu_offload", "llm_int8_skip_modules",
)  # fmt: skip


class BitsAndBytes(Method):
    def __init__(self, fields: Fields) -> None:
        fields.flag("load_in_4bit")
        fields.expect("bnb_4bit_quant_type", "fp4", "nf4")
        fields.expect("llm_int8_has_fp16_weight", False)
        self.rounds_operands = fields.flag("load_in_8bit")
        self._operand: Asked = Scheme("INT8", Scale.LARGEST)
        if fields.number("llm_int8_threshold", 6.0):
            self._operand = Unhandled("int8 with an llm_int8_threshold, which depends on what else is in a batch")
        fields.finish(*HARMLESS)

    def packed(self, module: Module) -> Packed | None:
        if module.has(state := module.first(*STATES)):
            module.reads(None)
            return _four_bits(module, state)
        if module.kind("weight") != "I8":
            return None
        module.reads(self._operand)
        return _eight_bits(module)


def _eight_bits(module: Module) -> Packed:
    shape, codes = module.shape("weight", 2), unsigned(module.take("weight", ("I8",)))
    scales = module.scales("SCB", shape, shape[-1])
    order = module.take("weight_format", ("U8",), ()) if module.has("weight_format") else None

    def read(rows: slice) -> np.ndarray:
        if order and order(ALL) != 0:
            raise module.wrong("weight_format", "should be 0: the tiled orders of old GPUs are not handled")
        return codes(rows)

    layout = RowFormat("INT8", shape[-1], scales.kind, factor="OVER")
    return Packed(shape, layout, read, scales.read, factor=lambda _: np.full(1, 127, np.float32))


def _four_bits(module: Module, state_name: str) -> Packed:
    state = _state(module, state_name)
    state.expect("quant_type", state_name[-3:])
    (rows, columns), block = state.block("shape"), state.choice("blocksize", [1 << n for n in range(4, 13)])
    # The bytes may be stored as a wider type, so that they can be sharded with the other weights.
    stored = module.take("weight", ("U8", "I8", "F16", "BF16", "F32"))
    info = module.source.info(module.tensor("weight"))
    if info.nbytes != -(-rows * columns // 2) or info.shape[1:] != (1,):
        raise module.wrong("weight", f"should be a column of {rows} x {columns} four-bit codes, not {info.shape}")
    per_entry = 2 * info.nbytes // info.shape[0]
    levels, scales = (
        module.finite("weight.quant_map", ("F32",), (16,)),
        _block_scales(module, state, -(-rows * columns // block)),
    )
    module.shared[CODE_LEVELS] = lambda: levels.read(ALL)
    state.finish("dtype", "nested_dtype")
    group = math.gcd(block, columns)  # so that no group lies in two blocks

    def codes(chosen: slice) -> np.ndarray:
        start, stop = (row * columns for row in chosen.indices(rows)[:2])
        raw = stored(slice(start // per_entry, -(-stop // per_entry))).view(np.uint8)
        flat = np.stack([raw >> 4, raw & 15], axis=-1).ravel()
        return nibbles(flat[start % per_entry :][: stop - start].reshape(-1, columns))

    def by_group(chosen: slice) -> np.ndarray:
        return scales()[(np.arange(rows)[chosen, None] * columns + np.arange(0, columns, group)) // block]

    layout = RowFormat("TABLE4", group, "F64" if state.get("nested_blocksize") else "F32")
    return Packed((rows, columns), layout, codes, by_group)


def _state(module: Module, name: str) -> Fields:
    read = module.take(name, ("U8",))
    try:
        if module.shape(name, 1)[0] <= LONGEST_STATE:
            return Fields(json.loads(read(ALL).tobytes()), module.tensor(name))
    except (ValueError, RecursionError):
        pass
    raise module.wrong(name, f"should hold JSON, in at most {LONGEST_STATE} bytes")


def _block_scales(module: Module, state: Fields, blocks: int) -> Callable[[], np.ndarray]:
    """With double quantisation, the scales are themselves codes with scales."""
    if not state.get("nested_blocksize"):
        plain = module.finite("weight.absmax", ("F32",), (blocks,))
        return lambda: plain.read(ALL)
    run, offset = state.group("nested_blocksize") or blocks, state.number("nested_offset", math.nan)
    codes = module.take("weight.absmax", ("U8",), (blocks,))
    levels = module.finite("weight.nested_quant_map", ("F32",), (256,))
    scales = module.finite("weight.nested_absmax", ("F32",), (-(-blocks // run),))
    return lambda: levels.read(ALL).astype(np.float64)[codes(ALL)] * scales.read(ALL)[np.arange(blocks) // run] + offset
