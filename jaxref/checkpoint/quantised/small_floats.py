"""FP8 and FP4 weights, which several libraries store in the same way under other names."""

from jaxref.checkpoint.quantised.module import Module, Packed
from jaxref.weights.matrix import FLOAT_KINDS
from jaxref.weights.scaled_rows import RowFormat

POWERS_OF_TWO = ("U8", "F8_E8M0")


def fp8_weight(module: Module, scale: str, *, by_row: bool) -> Packed:
    """E4M3 codes, with a scale for each row, or one for the matrix."""
    *_, rows, columns = module.shape("weight", 2, 3)
    return fp8_blocks(module, scale, 1 if by_row else rows, columns)


def fp8_blocks(
    module: Module, scale: str, rows: int, columns: int, kinds: tuple[str, ...] = (*FLOAT_KINDS, "F8_E8M0")
) -> Packed:
    """E4M3 codes, with a scale for each block of `rows` by `columns`."""
    shape = module.shape("weight", 2, 3)
    columns = min(columns, shape[-1])
    scales = module.scales(scale, shape, columns, kinds, rows=rows)
    return Packed(shape, RowFormat("E4M3", columns, scales.kind), module.take("weight", ("F8_E4M3",)), scales.read)


def fp4_weight(
    module: Module, codes: str, scale: str, group: int, kinds: tuple[str, ...], factor: tuple[str, str] | None = None
) -> Packed:
    """Two E2M1 codes a byte. `factor` is TIMES or OVER, and the name of the global scale."""
    stored = module.shape(codes, 2, 3)
    shape = (*stored[:-1], 2 * stored[-1])
    scales = module.scales(scale, shape, group, kinds)
    return Packed(
        shape,
        RowFormat("E2M1", group, scales.kind, factor=factor[0] if factor else None),
        module.take(codes, ("U8", "I8")),
        scales.read,
        factor=module.factor(factor[1], shape) if factor else None,
    )
