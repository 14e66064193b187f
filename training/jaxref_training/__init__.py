"""Bakes a skill: from a base model and a corpus to a specialised model that other engines load."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxref_training.baking import bake as bake

__all__ = ["bake"]


def __getattr__(name: str) -> Any:
    """`bake` is imported on first use, so that `jaxref-bake --help` does not wait for JAX."""
    if name != "bake":
        raise AttributeError(f"module 'jaxref_training' has no attribute {name!r}")
    from jaxref_training.baking import bake

    return bake
