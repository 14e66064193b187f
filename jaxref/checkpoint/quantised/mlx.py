"""MLX. Each row is a stream of bits, and the config may give any module a width and a mode of its own."""

from dataclasses import dataclass

from jaxref.checkpoint.quantised.fields import Fields
from jaxref.checkpoint.quantised.module import Method, Module, Packed
from jaxref.weights.scaled_rows import RowFormat

# The codes, their bits, the group and the type of the scales.
FLOAT_MODES = {"mxfp4": ("E2M1", 4, 32, "E8M0"), "mxfp8": ("E4M3", 8, 32, "E8M0"), "nvfp4": ("E2M1", 4, 16, "E4M3")}


@dataclass(frozen=True)
class Mode:
    codes: str
    bits: int
    group: int
    scale_bytes: str | None = None  # an affine mode has floats instead

    @classmethod
    def of(cls, fields: Fields) -> "Mode":
        """What a module's entry leaves out is MLX's default, and not the model's."""
        if (name := fields.choice("mode", ("affine", *FLOAT_MODES), "affine")) == "affine":
            bits, group = fields.choice("bits", range(1, 9), 4), fields.group("group_size", 64)
            if group is None:
                raise fields.invalid("group_size", "a positive whole number")
            return cls(f"INT{bits}", bits, group)
        mode = cls(*FLOAT_MODES[name])
        fields.expect("bits", mode.bits)
        fields.expect("group_size", mode.group)
        return mode


class Mlx(Method):
    def __init__(self, fields: Fields) -> None:
        self._usual, self._special = Mode.of(fields), {}
        for name, entry in fields.values.items():
            if isinstance(entry, dict):
                self._special[name] = Mode.of(section := fields.within(name))
                section.finish()
            elif isinstance(entry, bool) and ("." in name or name == "lm_head"):
                fields.get(name)  # the tensors say whether it is quantised
        fields.finish()

    def packed(self, module: Module) -> Packed | None:
        if module.bare or not (module.has("scales") or module.kind("weight") == "U32"):
            return None
        mode, stored = self._special.get(module.name, self._usual), module.shape("weight", 2, 3)
        if stored[-1] * 32 % (mode.bits * mode.group):
            raise module.wrong("weight", f"has {stored[-1]} words a row: no whole groups of {mode.group} {mode.codes}")
        shape, codes = (*stored[:-1], stored[-1] * 32 // mode.bits), module.take("weight", ("U32",))
        module.reads(None)
        if mode.scale_bytes:
            scales = module.scales("scales", shape, mode.group, ("U8",), bytes_are=mode.scale_bytes)
            return Packed(shape, RowFormat(mode.codes, mode.group, scales.kind), codes, scales.read)
        scales = module.scales("scales", shape, mode.group)
        biases = module.scales("biases", shape, mode.group, (scales.kind,))
        return Packed(shape, RowFormat(mode.codes, mode.group, scales.kind, "BIAS"), codes, scales.read, biases.read)
