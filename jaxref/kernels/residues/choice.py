"""Which form a float64 product takes."""

import contextlib
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np

from jaxref.errors import InputError
from jaxref.kernels.residues.probe import require_agreement

Product = Literal["auto", "native", "residues"]

_asked = jax.make_user_context("auto")  # it is part of the key of jit's cache


class Rates(NamedTuple):
    """A GPU's speeds, each over that of its float64 multiplications in a product."""

    int8: float
    bytes: float  # that its memory moves


# By compute capability. The first two have no fast int8. Only 9.0 is measured: the rest are from data sheets.
STRONG_FLOAT64 = {
    "6.0": Rates(1, 0.3),
    "7.0": Rates(4, 0.25),
    "8.0": Rates(28, 0.2),
    "9.0": Rates(24, 0.095),
    "10.0": Rates(90, 0.35),
}
WEAK_FLOAT64 = Rates(200, 1.0)
WORTH_COMPILING = 0.9  # of the native product's time


def products(form: Product | None) -> contextlib.AbstractContextManager:
    """Chooses how float64 matrix products are computed, within a `with` block, and in the thread that enters it.

    It holds for whatever is called there, under your own `jit` too. Products in float32 are always native.

    Args:
        form: "native" for the device's own float64, "residues" for sums of int8 products, or "auto" for whichever is
            the faster on this device for each shape. Outside any block it is "auto". None changes nothing.

    Examples:
        >>> with jaxref.products("residues"):
        ...     value = jaxref.loss(model, tokens)
    """
    if form is None:
        return contextlib.nullcontext()
    if form not in get_args(Product):
        raise InputError(f"product must be auto, native or residues, not {form!r}")
    return _asked(form)


def asked() -> Product:
    """What is asked for. On a TPU, which has no float64 products, "auto" can only mean residues."""
    return "residues" if _asked.value == "auto" and jax.default_backend() == "tpu" else _asked.value


def taken(dtype: Any) -> Product:
    """For a result to record. It stays "auto" only where each shape decides."""
    return "native" if np.dtype(dtype) != np.float64 or (asked() == "auto" and not _rates()) else asked()


def takes_residues(tokens: int, rows: int, columns: int, moduli: int) -> bool:
    """For [tokens, columns] times a matrix of [rows, columns]."""
    if asked() == "residues" and jax.default_backend() == "tpu":
        require_agreement()
    if asked() != "auto":
        return asked() == "residues"
    if (rates := _rates()) is None or not tokens * rows * columns:
        return False
    # Bytes for each multiplication: the sums are read, and the matrix and the input are split.
    moved = (4 * moduli + 8) / columns + (moduli + 6) / tokens + (moduli + 16) / rows
    return moduli / rates.int8 + moved / rates.bytes < WORTH_COMPILING


def _rates() -> Rates | None:
    """None unless the device is one of NVIDIA's."""
    device = jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
    capability = str(getattr(device, "compute_capability", ""))
    return STRONG_FLOAT64.get(capability, WEAK_FLOAT64) if capability[:1].isdigit() else None
