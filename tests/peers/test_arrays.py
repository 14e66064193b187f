"""The arrays of torch and MLX are taken as they come."""

import mlx.core as mx
import numpy as np
import pytest
import torch

import jaxref
from tests.cases import assert_close, random_tokens
from tests.diagnosis.engines import float32_dump
from tests.tiny import model_of

VALUES = [[1.5, -0.375], [3.0, 0.0]]


@pytest.mark.parametrize(
    "array",
    [
        torch.tensor(VALUES, dtype=torch.bfloat16, requires_grad=True),
        torch.tensor(VALUES, requires_grad=True) * 1,
        torch.tensor(VALUES).to(torch.float8_e4m3fn),
        list(torch.tensor(VALUES, dtype=torch.bfloat16)),
        mx.array(VALUES, mx.bfloat16),
    ],
)
def test_ops_take_them(array):
    assert_close(jaxref.ops.mul(array, 2)[0], 2 * np.array(VALUES), 0)


def test_check_takes_mlx_bfloat16_and_allows_for_its_rounding():
    model, tokens = model_of("llama"), random_tokens(16)
    logits = mx.array(float32_dump(model, tokens)["logits"]).astype(mx.bfloat16)
    assert jaxref.check(model, mx.array(tokens), logits, precision="f32").verdict == "rounding"
