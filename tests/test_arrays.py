"""Other libraries' arrays, as far as their behaviour can be imitated without them. tests/peers has the real ones."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np

from jaxref.boundary.arrays import as_numpy

VALUES = np.array([1.5, -0.375], np.float32)


class BrainFloats:
    """Like torch's and MLX's bfloat16 arrays, it gives NumPy nothing until it is widened."""

    def __init__(self, library):
        self.dtype = f"{library}.bfloat16"

    def __array__(self, *_, **__):
        raise RuntimeError("unsupported type")

    def __array_namespace__(self):
        return np

    def astype(self, dtype):
        return VALUES.astype(dtype)

    def detach(self):
        return SimpleNamespace(cpu=lambda: SimpleNamespace(float=lambda: SimpleNamespace(numpy=lambda: VALUES)))


def test_bfloat16_keeps_its_values_and_its_type():
    array = as_numpy("rows", [BrainFloats("torch"), BrainFloats("mlx.core")])
    assert array.dtype == ml_dtypes.bfloat16 and (array == VALUES).all()
