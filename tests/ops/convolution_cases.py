"""Seeded convolution problems, and their answers from direct loops."""

import dataclasses

import numpy as np


@dataclasses.dataclass
class Case:
    input: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    out_grad: np.ndarray
    options: dict
    remainder: np.ndarray  # padded input positions, in each dimension, that the last window does not reach


def random_case(seed):
    rng = np.random.default_rng(seed)
    dimensions, groups = seed % 3 + 1, seed // 3 % 3 + 1
    kernel, stride, dilation, out_space = rng.integers(1, 4, (4, dimensions))
    remainder = rng.integers(0, stride)
    padded = (out_space - 1) * stride + (kernel - 1) * dilation + 1 + remainder
    padding = rng.integers(0, np.minimum((padded - 1) // 2, 3) + 1)
    batch, group_in, group_out = rng.integers(1, 4, 3)
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    return Case(
        input=rng.normal(size=(batch, *(padded - 2 * padding), groups * group_in)),
        weight=rng.normal(size=(groups * group_out, *kernel, group_in)),
        bias=rng.normal(size=groups * group_out),
        out_grad=rng.normal(size=(batch, *out_space, groups * group_out)),
        options={name: tuple(value.tolist()) for name, value in options.items()} | {"groups": groups},
        remainder=remainder,
    )


def by_loops(case):
    """The output and the gradients of input and weight, one kernel tap at a time."""
    stride, padding, dilation = (np.array(case.options[name]) for name in ("stride", "padding", "dilation"))
    out_channels, *kernel, group_in = case.weight.shape
    output = np.zeros_like(case.out_grad) + case.bias
    input_grad, weight_grad = np.zeros_like(case.input), np.zeros_like(case.weight)
    for place in np.ndindex(*output.shape[1:-1]):
        for tap in np.ndindex(*kernel):
            source = place * stride + tap * dilation - padding
            if (source < 0).any() or (source >= case.input.shape[1:-1]).any():
                continue
            for channel in range(out_channels):
                first = channel // (out_channels // case.options["groups"]) * group_in
                read, written = np.s_[:, *source, first : first + group_in], np.s_[:, *place, channel]
                output[written] += case.input[read] @ case.weight[channel, *tap]
                input_grad[read] += np.outer(case.out_grad[written], case.weight[channel, *tap])
                weight_grad[channel, *tap] += case.out_grad[written] @ case.input[read]
    return output, input_grad, weight_grad
