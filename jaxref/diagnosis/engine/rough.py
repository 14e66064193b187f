"""Rough runs: the noisy runs of a 16-bit engine's floor, made in float32."""

from typing import Any

import jax
import numpy as np

from jaxref.kernels.residues.choice import STRONG_FLOAT64

# Weights times tokens. Below this, compiling the model a second time takes longer than float32 saves.
WORTH_FLOAT32 = 6e10


def float32_pays(work: int) -> bool:
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return work >= WORTH_FLOAT32 and capability not in STRONG_FLOAT64


def in_type(tree: Any, dtype: np.dtype) -> Any:
    """With `dtype` in place of float64."""

    def narrowed(leaf: Any) -> Any:
        if isinstance(leaf, float):
            return dtype.type(leaf)
        return leaf.astype(dtype) if getattr(leaf, "dtype", None) == np.float64 else leaf

    with np.errstate(over="ignore"):
        return tree if dtype == np.float64 else jax.tree.map(narrowed, tree)
