"""A quick trial of a device's float64, against NumPy on the host. A TPU must pass it before it runs a model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxref.errors import UnsupportedError
from jaxref.kernels.residues.primitive import product

TOLERANCE = 1e-12


def _results(xp: Any, a: Any, b: Any) -> dict[str, Any]:
    """The angles are those of a position of a few thousand."""
    sizes = xp.abs(a)
    named = {name: getattr(xp, name)(sizes) for name in ("exp", "log", "log1p", "sqrt", "tanh")}
    turned = {name: getattr(xp, name)(16 * xp.floor(64 * a)) for name in ("cos", "sin")}
    return {"product": product(a, b) if xp is jnp else a @ b.T, "quotient": a / (1 + sizes), **named, **turned}


@jax.enable_x64(True)
def errors() -> dict[str, float]:
    """Of each operation, the largest error over the largest result."""
    operands = np.random.default_rng(0).standard_normal((2, 48, 320))
    # A compiled program runs at once, even while a caller's is being traced.
    found = jax.jit(functools.partial(_results, jnp)).lower(*operands).compile()(*operands)
    expected = _results(np, *operands)
    return {
        name: float(np.abs(np.asarray(found[name]) - own).max() / np.abs(own).max()) for name, own in expected.items()
    }


def failures(errors: dict[str, float]) -> list[str]:
    return [name for name, error in errors.items() if not error <= TOLERANCE]


@functools.cache
def require_agreement() -> None:
    if failed := failures(errors()):
        raise UnsupportedError(
            f"this device's float64 is off by more than {TOLERANCE:g} in: {', '.join(failed)}. "
            "Compute in float32, or set JAX_PLATFORMS=cpu to compute in float64 on the host"
        )
