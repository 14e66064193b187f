"""The methods "fp8", with a scale for each block, row or tensor, and "fbgemm_fp8", with one for each row."""

import math

from jaxref.checkpoint.quantised.fields import Fields
from jaxref.checkpoint.quantised.module import Method, Module, Packed
from jaxref.checkpoint.quantised.small_floats import POWERS_OF_TWO, fp4_weight, fp8_weight
from jaxref.weights.scaled_rows import RowFormat
from jaxref.weights.schemes import Asked, Scale, Scheme, Unhandled

HARMLESS = (
    "modules_to_not_convert", "modules_to_convert", "ignored_layers", "packed_modules_mapping", "dequantize",
    "weight_per_tensor", "ignore", "is_checkpoint_fp8_serialized",
)  # fmt: skip


class Fp8(Method):
    """Routed experts that are stored as bytes, as in DeepSeek-V4, are E2M1 with a scale for each 32 columns."""

    rounds_operands = cache_scales_optional = True

    def __init__(self, fields: Fields, *, mixed: bool = False) -> None:
        """In a `mixed` checkpoint, ModelOpt reads the rest of the fields."""
        self.fp8_block = fields.block("weight_block_size") if fields.get("weight_block_size") is not None else None
        self._fp4_experts = fields.choice("expert_dtype", ("fp8", "fp4"), "fp4") == "fp4"
        scheme, powers = fields.get("activation_scheme", "dynamic"), fields.get("scale_fmt", "float")
        self._operand: Asked = Unhandled(f"the activation_scheme {scheme!r} with the scale_fmt {powers!r}")
        if scheme == "static":
            self._operand = Scheme("E4M3", Scale.STORED)
        elif fields.get("act_per_tensor"):
            self._operand = Unhandled("act_per_tensor, whose scale depends on what else is in a batch")
        elif scheme == "dynamic" and powers in ("float", "ue8m0"):
            scale = Scale.POWER_ABOVE if powers == "ue8m0" else Scale.LARGEST
            self._operand = Scheme("E4M3", scale, self.fp8_block[1] if self.fp8_block else None)
        if fields.get("kv_cache_scheme") == "static":
            self.cache = Scheme("E4M3", Scale.STORED)
        if self.fp8_block is None or fields.get("expert_dtype") == "fp4" or mixed:  # else only roundings are refused
            fields.expect("activation_scheme", "dynamic", "static")
            fields.expect("scale_fmt", "float", "ue8m0")
        fields.expect("fmt", "e4m3", "float8_e4m3fn")
        fields.expect("store_dtype", "fp8")
        fields.pass_over(*HARMLESS)
        if not mixed:
            fields.expect("kv_cache_scheme", "static")
            fields.finish()

    def packed(self, module: Module) -> Packed | None:
        scale = module.first("weight_scale_inv", "weight_scale", "scale")
        is_fp4 = self._fp4_experts and module.kind("weight") in ("I8", "U8") and ".experts." in f"{module.name}."
        if not is_fp4 and module.kind("weight") != "F8_E4M3":
            return None
        shape, stored = module.shape("weight", 2, 3), module.first("input_scale", "activation_scale")
        if self._operand == Scheme("E4M3", Scale.STORED) and not module.has(stored):
            module.reads(Unhandled("a static activation_scheme, but stores no input_scale"))
        else:
            module.reads(self._operand, stored, shape[:-2])
        if is_fp4:
            return fp4_weight(module, "weight", scale, 32, (*POWERS_OF_TWO, "F32"))
        if self.fp8_block:
            return None
        count = math.prod(module.source.info(module.tensor(scale)).shape)
        return fp8_weight(module, scale, by_row=count > math.prod(shape[:-2]))


class FbgemmFp8(Method):
    rounds_operands = True

    def __init__(self, fields: Fields) -> None:
        self._operand = Scheme("E4M3", Scale.LARGEST, ceiling=fields.number("activation_scale_ub", 1200.0) or math.inf)
        fields.finish("modules_to_not_convert")

    def packed(self, module: Module) -> Packed | None:
        if module.kind("weight") != "F8_E4M3":
            return None
        module.reads(self._operand)
        module.pass_over("input_scale_ub")  # the config's prevails
        return _llama4_experts(module) if module.bare else fp8_weight(module, "weight_scale", by_row=True)


def _llama4_experts(module: Module) -> Packed:
    """[experts, inputs, outputs], with a scale for each output on either of the last axes."""
    count, columns, rows = module.shape("weight", 3)
    codes = module.take("weight", ("F8_E4M3",))
    scales = module.finite("weight_scale", ("F32", "BF16", "F16"), (count, 1, rows), (count, rows, 1))
    module.bare = False  # turned around, it goes by the name of an ordinary weight
    return Packed(
        (count, rows, columns),
        RowFormat("E4M3", columns, scales.kind),
        lambda experts: codes(experts).swapaxes(1, 2),
        lambda experts: scales.read(experts).reshape(-1, rows, 1),
    )
