"""The names of a model's values, and what a run captured under them."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import jax

from jaxref.boundary.display import as_html
from jaxref.errors import InputError
from jaxref.running.watching import named_sites
from jaxref.spec import Spec


@dataclass(frozen=True)
class SiteInfo:
    """`shape` has None for an axis whose size depends on the call."""

    axes: tuple[str, ...]
    shape: tuple[int | None, ...]
    meaning: str

    def __repr__(self) -> str:
        axes = (axis if size is None else f"{axis}={size}" for axis, size in zip(self.axes, self.shape, strict=True))
        return f"[{', '.join(axes)}] {self.meaning}"


def sites(spec: Spec) -> dict[str, SiteInfo]:
    """Lists a model's sites: the values that can be captured or hooked.

    Args:
        spec: The model's description, such as `model.spec`.

    Returns:
        For each name, in the order of computation, its `axes`, `shape` and `meaning`. The shape has None for an axis
        whose size depends on the call.

    Examples:
        >>> jaxref.sites(model.spec)["3.mixer.pattern"]
        [batch, heads=9, time, keys] the softmax. Column j is position j
    """
    if not isinstance(spec, Spec):
        raise InputError(f"sites takes a Spec, such as model.spec; got a {type(spec).__name__}")
    return {
        name: SiteInfo(tuple(axis for axis, _ in site.axes), tuple(size for _, size in site.axes), site.meaning)
        for name, (_, site) in named_sites(spec).items()
    }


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
