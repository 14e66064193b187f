"""Checks token ids on the host. JAX would clamp one that is out of range, and give a plausible wrong answer."""

from typing import Any

import numpy as np

from jaxref.boundary.arrays import as_numpy
from jaxref.errors import InputError


def whole_numbers(name: str, values: Any) -> np.ndarray:
    try:
        array = np.array(as_numpy(name, values))
    except InputError:
        raise InputError(f"{name} must be whole numbers, in rows of one length") from None
    if array.size == 0:
        raise InputError(f"{name} is empty: at least one is needed")
    if array.dtype.kind not in "iu":
        hint = " (tokenise text first)" if array.dtype.kind in "US" else ""
        raise InputError(f"{name} must be whole numbers, not {array.dtype}{hint}")
    return array


def check_range(tokens: np.ndarray, vocab: int, start: int = 0, *, spared: int | None = None) -> None:
    """`start` is the index of the first, if they are a piece of a longer sequence. One id may be `spared`."""
    if len(outside := np.argwhere((tokens < 0) | ((tokens >= vocab) & (tokens != (spared or 0))))):
        index = tuple(outside[0].tolist())
        token = f"the token id {tokens[index]} at index {start + index[0] if len(index) == 1 else index}"
        raise InputError(f"{token} is out of range: the vocabulary has {vocab} entries")


def as_sequence(tokens: Any, vocab: int, spared: int | None = None) -> np.ndarray:
    """One token or one sequence, as a copy in int32."""
    array = np.atleast_1d(whole_numbers("tokens", tokens))
    if array.ndim != 1:
        raise InputError(f"tokens must be one sequence, not an array of shape {array.shape}")
    check_range(array, vocab, spared=spared)
    return array.astype(np.int32)


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)
