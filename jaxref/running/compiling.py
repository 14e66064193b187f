"""`jax.jit`, as the drivers use it."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import jax

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def compiled(function: Callable[Parameters, Result], *static: str) -> Callable[Parameters, Result]:
    return cast(Callable[Parameters, Result], jax.jit(function, static_argnames=static))
