"""Checks a convolution's options and shapes against each other."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxref.errors import InputError

Shape = tuple[int, ...]

_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "channels_first": False}


@dataclasses.dataclass(frozen=True)
class Geometry:
    input_shape: Shape
    weight_shape: Shape
    output_shape: Shape
    stride: Shape
    padding: tuple[tuple[int, int], ...]  # before and after
    dilation: Shape
    groups: int
    channels_first: bool

    def check_out_grad(self, shape: Shape) -> None:
        if shape != self.output_shape:
            raise InputError(
                f"out_grad has shape {shape}, but input {self.input_shape} and weight {self.weight_shape} give an "
                f"output of shape {self.output_shape} with stride {self.stride}, padding {self.padding} and "
                f"dilation {self.dilation}"
            )

    def check_bias(self, shape: Shape) -> None:
        if shape != self.weight_shape[:1]:
            raise InputError(f"bias has shape {shape}, but weight {self.weight_shape} needs {self.weight_shape[:1]}")


def fit(input_shape: Shape, weight_shape: Shape, options: Mapping[str, Any]) -> Geometry:
    def misfit(reason: str) -> InputError:
        return InputError(f"input {input_shape} and weight {weight_shape} do not fit: {reason}")

    if unknown := sorted(options.keys() - _DEFAULTS.keys()):
        raise InputError(f"unknown convolution option {', '.join(unknown)}; the options are {', '.join(_DEFAULTS)}")
    if len(input_shape) != len(weight_shape) or not 3 <= len(input_shape) <= 5:
        raise misfit("expected [batch, *space, in] and [out, *kernel, in / groups], with 1 to 3 spatial dimensions")
    options = {**_DEFAULTS, **options}
    if not isinstance(channels_first := options["channels_first"], bool):
        raise InputError(f"channels_first must be True or False, not {channels_first!r}")
    (batch, *space, in_channels), (out_channels, *kernel, group_channels) = (
        (shape[0], *shape[2:], shape[1]) if channels_first else shape for shape in (input_shape, weight_shape)
    )

    stride = _per_dimension("stride", options["stride"], len(space), least=1)
    padding = _padding(options["padding"], len(space))
    dilation = _per_dimension("dilation", options["dilation"], len(space), least=1)
    groups = options["groups"]
    if not _is_integer(groups, least=1):
        raise InputError(f"groups must be an integer of at least 1, not {groups!r}")

    if 0 in (*space, *weight_shape):
        raise misfit("only the batch may be empty")
    if in_channels != group_channels * int(groups):
        raise misfit(
            f"with groups={groups} the weight reads {group_channels * int(groups)} channels, not {in_channels}"
        )
    if out_channels % int(groups):
        raise misfit(f"groups={groups} does not divide the {out_channels} output channels")
    padded = tuple(size + sum(pad) for size, pad in zip(space, padding, strict=True))
    reach = tuple(gap * (taps - 1) + 1 for taps, gap in zip(kernel, dilation, strict=True))
    out_space = [(size - span) // step + 1 for size, span, step in zip(padded, reach, stride, strict=True)]
    if min(out_space) < 1:
        raise misfit(f"the dilated kernel spans {reach}, more than the padded input's {padded}")
    output_shape = (batch, out_channels, *out_space) if channels_first else (batch, *out_space, out_channels)
    return Geometry(input_shape, weight_shape, output_shape, stride, padding, dilation, int(groups), channels_first)


def as_shape(name: str, value: Any) -> Shape:
    if not _is_sequence(value) or not all(_is_integer(size, least=0) for size in value):
        raise InputError(f"{name} must be a sequence of sizes, not {value!r}")
    return tuple(map(int, value))


def _per_dimension(name: str, value: Any, dimensions: int, least: int) -> Shape:
    values = value if _is_sequence(value) else [value] * dimensions
    if len(values) != dimensions or not all(_is_integer(each, least) for each in values):
        raise InputError(
            f"{name} must be an integer of at least {least}, or one for each spatial dimension "
            f"({dimensions} here), not {value!r}"
        )
    return tuple(map(int, values))


def _padding(value: Any, dimensions: int) -> tuple[tuple[int, int], ...]:
    values = value if _is_sequence(value) else [value] * dimensions
    pairs = [each if _is_sequence(each) else (each, each) for each in values]
    if len(pairs) != dimensions or not all(len(pair) == 2 and all(_is_integer(n, 0) for n in pair) for pair in pairs):
        raise InputError(
            f"padding must be an integer of at least 0, or one for each spatial dimension ({dimensions} here), "
            f"or for each a pair of (before, after), not {value!r}"
        )
    return tuple((int(before), int(after)) for before, after in pairs)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _is_integer(value: Any, least: int) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) >= least
