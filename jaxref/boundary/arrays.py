"""Takes in the arrays of other libraries, without importing any."""

from typing import Any

import ml_dtypes
import numpy as np

from jaxref.errors import InputError

# NumPy lacks these types, so torch and MLX refuse to hand them over. float32 holds each of their values.
NARROW_FLOATS = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")


def as_numpy(name: str, given: Any) -> np.ndarray:
    """An array of NumPy, JAX, torch or MLX, or a list of them, in the type that it has."""
    try:
        return _converted(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be numbers, in rows of one length: {error}") from None


def _converted(given: Any) -> np.ndarray:
    if isinstance(given, list | tuple) and given and not np.isscalar(given[0]):
        return np.stack([_converted(row) for row in given])
    library, _, type_name = str(getattr(given, "dtype", "")).rpartition(".")
    narrow = getattr(ml_dtypes, type_name) if library and type_name in NARROW_FLOATS else None
    if library == "torch":
        tensor = given.detach().cpu()
        return tensor.float().numpy().astype(narrow) if narrow else tensor.numpy(force=True)
    if narrow:
        return np.asarray(given.astype(given.__array_namespace__().float32)).astype(narrow)
    array = np.asarray(given)
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array  # as np.save keeps bfloat16
