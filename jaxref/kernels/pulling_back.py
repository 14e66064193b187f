"""A linear map that names its own transpose. With it a function has a fused backward pass, and keeps its forward mode.

`jax.custom_vjp` would forbid `jvp`, and `linear_call` can be neither mapped nor differentiated again.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def linear_map(
    forward: Callable[[Any, Any], Array], backward: Callable[[Any, Array], Any], like: Array, kept: Any, tangents: Any
) -> Array:
    """`forward(kept, tangents)`, shaped `like` so, whose transpose is `backward`. Neither may close over a tracer."""
    leaves, structure = jax.tree.flatten((kept, tangents))
    count = len(jax.tree.leaves(kept))

    def of_leaves(*leaves: Array) -> Array:
        return forward(*jax.tree.unflatten(structure, leaves))

    def transposed(cotangent: Array, *leaves: Any) -> list[Array | None]:
        pulled = [None] * count + jax.tree.leaves(backward(jax.tree.unflatten(structure, leaves)[0], cotangent))
        return [each if ad.is_undefined_primal(leaf) else None for each, leaf in zip(pulled, leaves, strict=True)]

    return _linear_map.bind(*leaves, forward=of_leaves, backward=transposed, like=jax.typeof(like))


def _applied(*leaves: Array, forward: Callable[..., Array], **_: Any) -> Array:
    return forward(*leaves)


def _jvp(primals: Any, tangents: Any, *, forward: Callable[..., Array], **_: Any) -> tuple[Array, Array]:
    return jax.jvp(forward, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


_linear_map = Primitive("linear_map")
_linear_map.def_impl(_applied)
_linear_map.def_abstract_eval(lambda *_, like, **__: like)
mlir.register_lowering(_linear_map, mlir.lower_fun(jax.enable_x64(True)(_applied), multiple_results=False))
ad.primitive_jvps[_linear_map] = _jvp
ad.primitive_transposes[_linear_map] = lambda cotangent, *leaves, backward, **_: backward(
    ad.instantiate_zeros(cotangent), *leaves
)
batching.primitive_batchers[_linear_map] = lambda leaves, axes, forward, **_: (
    jax.vmap(forward, tuple(axes))(*leaves),
    0,
)
