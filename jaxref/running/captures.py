"""The names of a model's values, and what a run captured under them."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import jax

from jaxref.boundary.display import as_html


@dataclass(frozen=True)
class SiteInfo:
    """`shape` has None for an axis whose size depends on the call."""

    axes: tuple[str, ...]
    shape: tuple[int | None, ...]
    meaning: str

    def __repr__(self) -> str:
        axes = (axis if size is None else f"{axis}={size}" for axis, size in zip(self.axes, self.shape, strict=True))
        return f"[{', '.join(axes)}] {self.meaning}"


class Captures(OrderedDict):
    """Arrays by their sites' names, in the order of computation. It is a pytree."""

    def __repr__(self) -> str:
        lines = [
            f"  {name}: {getattr(each, 'dtype', '')}{list(getattr(each, 'shape', ()))}" for name, each in self.items()
        ]
        return "\n".join([f"{len(self)} captured", *lines])

    def _repr_html_(self) -> str:
        return as_html(dict(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


jax.tree_util.register_pytree_with_keys(
    Captures,
    lambda captures: ([(jax.tree_util.DictKey(name), each) for name, each in captures.items()], tuple(captures)),
    lambda names, arrays: Captures(zip(names, arrays, strict=True)),
)
