"""Quantised safetensors keep codes and scales in separate tensors. This joins each pair into one packed tensor."""

import math
from typing import Any

import numpy as np

from jaxref.checkpoint.source import Source, TensorInfo
from jaxref.errors import CheckpointError, UnsupportedError
from jaxref.weights.packing import FP8_PREFIX

FP8_SCALE_TYPES = ("F32", "BF16", "F16", "F8_E8M0")


def fp8_block_shape(quantization: Any) -> tuple[int, int] | None:
    """Checks a config's `quantization_config`, and gives the rows and columns that share an FP8 scale."""
    if quantization is None:
        return None
    if not isinstance(quantization, dict):
        raise CheckpointError(f"quantization_config should be an object, not {quantization!r}")
    bitsandbytes = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
    method = quantization.get("quant_method") or ("bitsandbytes" if bitsandbytes else None)
    match method, quantization.get("weight_block_size"):
        case "mxfp4", _:
            return None
        case "fp8", [int(rows), int(columns)] if 0 < rows < 1 << 20 and 0 < columns < 1 << 20:
            return rows, columns
        case "fp8", size:
            raise UnsupportedError(f"FP8 is handled only with block scales, and weight_block_size is {size!r}")
        case None, _ if {"bits", "group_size"} <= quantization.keys():
            raise UnsupportedError("quantization_config has bits and no quant_method: MLX's weights are not handled")
        case None, _:
            raise UnsupportedError("quantization_config has no quant_method, so its weights cannot be read")
    known = {"gptq": "GPTQ", "awq": "AWQ"}.get(str(method), "")
    raise UnsupportedError(
        f"quantization_config has the quant_method {method!r}: {known or method} weights are not handled. "
        "Block-scaled FP8, MXFP4 and GGUF are"
    )


class ScaledSource(Source):
    """`X` with `X_scale_inv` is one FP8 tensor `X`. `X_blocks` with `X_scales` is one MXFP4 tensor `X_blocks`."""

    def __init__(self, inner: Source, fp8_block: tuple[int, int] | None) -> None:
        self._inner, self._fp8_block = inner, fp8_block
        self._scales: dict[str, str] = {}
        tensors = dict(inner.tensors)
        for name, info in inner.tensors.items():
            if info.kind == "F8_E4M3" and fp8_block and len(info.shape) >= 2:
                scales, tensors[name] = f"{name}_scale_inv", self._fp8_info(name, info, *fp8_block)
            elif info.kind == "U8" and name.endswith("_blocks"):
                scales, tensors[name] = name.removesuffix("blocks") + "scales", self._mxfp4_info(name, info)
            else:
                continue
            self._scales[name] = scales
            del tensors[scales]
        self.tensors = tensors

    def _fp8_info(self, name: str, codes: TensorInfo, block_rows: int, block_columns: int) -> TensorInfo:
        *stack, rows, columns = codes.shape
        grid = (*stack, -(-rows // block_rows), -(-columns // block_columns))
        self._require(f"{name}_scale_inv", grid, FP8_SCALE_TYPES)
        size = min(block_columns, columns)
        return TensorInfo(codes.shape, f"{FP8_PREFIX}{size}", math.prod(stack) * rows * grid[-1] * (size + 4))

    def _mxfp4_info(self, name: str, codes: TensorInfo) -> TensorInfo:
        if len(codes.shape) < 3 or codes.shape[-1] != 16:
            raise CheckpointError(
                f"the tensor {name!r} should hold blocks of 16 bytes, but has the shape {codes.shape}"
            )
        self._require(name.removesuffix("blocks") + "scales", codes.shape[:-1], ("U8",))
        return TensorInfo((*codes.shape[:-2], 32 * codes.shape[-2]), "MXFP4", codes.nbytes // 16 * 17)

    def _require(self, name: str, shape: tuple[int, ...], kinds: tuple[str, ...]) -> None:
        found = self._inner.info(name)
        if found.shape != shape or found.kind not in kinds:
            raise CheckpointError(
                f"the tensor {name!r} should be {' or '.join(kinds)} {shape}, not {found.kind} {found.shape}"
            )

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        codes = self._inner.read(name, start, stop)
        if name not in self._scales:
            return codes
        if self.tensors[name].kind == "MXFP4":
            return pack_mxfp4(codes, self._inner.read(self._scales[name], start, stop))
        assert self._fp8_block
        first_row = start if codes.ndim == 2 else 0
        scales = self._inner.read(self._scales[name], *((0, None) if codes.ndim == 2 else (start, stop)))
        of_each_row = scales.take((first_row + np.arange(codes.shape[-2])) // self._fp8_block[0], axis=-2)
        return _pack_fp8(codes, of_each_row, min(self._fp8_block[1], codes.shape[-1]))


def _pack_fp8(codes: np.ndarray, scales: np.ndarray, size: int) -> np.ndarray:
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % size)]
    blocks = np.pad(codes.view(np.uint8), padding).reshape(*scales.shape, size)
    scale_bytes = np.ascontiguousarray(scales, "<f4")[..., None].view(np.uint8)
    return np.concatenate([scale_bytes, blocks], axis=-1).reshape(*codes.shape[:-1], -1)


def pack_mxfp4(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Here a byte holds two neighbours. In ggml's block it holds elements j and j + 16."""
    first, second = codes[..., :8], codes[..., 8:]
    even, odd = (first & 15) | (second << 4), (first >> 4) | (second & 240)
    interleaved = np.stack([even, odd], axis=-1).reshape(codes.shape)
    return np.concatenate([scales[..., None], interleaved], axis=-1).reshape(*codes.shape[:-2], -1)
