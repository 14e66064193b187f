"""Every projection: y = x Wᵀ + b."""

from collections.abc import Callable

from jax import Array

from jaxref.kernels.product import product
from jaxref.layers.declaration import Declarations, Holds, Initial, Parts, Scope, Use, site, weight
from jaxref.weights.matrix import Matrix

BOUNDS = "input_min", "input_max", "output_min", "output_max"  # which a projection may have, after its role


def linear(x: Array, role: str, at: Scope, multiply: Callable[[Array, Matrix], Array] = product) -> Array:
    matrix = at.weights[role]
    y = matrix.through(multiply, at(f"{role}.operand", _clipped(x, f"{role}_input", at), weight=matrix))
    if (bias := at.weights.get(f"{role}_bias")) is not None:
        y += bias.astype(y.dtype)
    return at(f"{role}.product", _clipped(y, f"{role}_output", at), weight=matrix)


def _clipped(x: Array, side: str, at: Scope) -> Array:
    if f"{side}_min" not in at.weights:
        return x
    return x.clip(at.weights[f"{side}_min"].astype(x.dtype), at.weights[f"{side}_max"].astype(x.dtype))


def projection(
    role: str,
    rows: int,
    columns: int,
    reads: str | None = None,
    *,
    bias: bool | Initial = False,
    trained: bool = True,
    axes: tuple[str, str] = ("outputs", "inputs"),
    heads: int = 1,
    stack: int | None = None,
    parts: Parts = (),
) -> Declarations:
    """`reads` names its operand in near calls. Without that, no declared arithmetic rounds the operand.

    The rows are divided among so many `heads`. With `stack`, each of so many heads has a matrix of its own.
    """
    each, sizes = {"heads": stack} if stack else {}, dict(zip(axes, (rows, columns), strict=True))
    yield weight(role, Use.PROJECTION, **each, **sizes).given(trained=trained, heads=heads, parts=parts)
    if bias:
        initial = bias if isinstance(bias, Initial) else None
        yield weight(f"{role}_bias", Use.BIAS, initial, **{axes[0]: rows}).given(
            trained=trained, heads=heads, parts=parts
        )
    operand = site(f"{role}.operand", "what this matrix reads", Holds.OPERAND, **each, columns=columns)
    yield operand.given(call=reads, role=role, spared=not trained)
    yield site(f"{role}.product", "and what it gives", Holds.PRODUCT, **each, rows=rows).given(call=reads)
