"""What a kernel needs to know of whoever watches a run, in order to choose its form. A layer's `Scope` is one."""

from typing import Any, Protocol

from jax import Array

from jaxref.kernels.span import Span


class Watcher(Protocol):
    def __call__(self, name: str, value: Array, **context: Any) -> Array: ...

    def watched(self, *names: str) -> bool: ...

    @property
    def span(self) -> Span: ...

    @property
    def by_tile(self) -> "Watcher": ...

    @property
    def whole(self) -> "Watcher": ...

    @property
    def late_cache(self) -> Any: ...


def unwatched(name: str, value: Array, **context: Any) -> Array:
    """Stands for a scope where a kernel runs outside any model."""
    return value
