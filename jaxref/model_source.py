"""A model in memory as a source of tensors, under the names and in the layouts of its checkpoint."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.checkpoint.source import PLAIN_TYPES, MemorySource, Source, TensorInfo
from jaxref.errors import InputError
from jaxref.kernels.precision import in_x64
from jaxref.layers.declaration import Constant
from jaxref.loading.adapter import NamesOnly
from jaxref.loading.constants import with_constants
from jaxref.loading.layout import lay_out
from jaxref.loading.placement import Placement
from jaxref.loading.transformers_layout import widest
from jaxref.model import Model, merged
from jaxref.spec import Place
from jaxref.weights.matrix import Matrix
from jaxref.weights.packing import row_bytes

KINDS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
Held = list[tuple[Any, Placement]]  # the weights that share a tensor


class ModelSource(Source):
    """It also has the tensors of the `original` that the model does not hold. Floats are rounded to any `kind`."""

    def __init__(self, model: Model, original: Source, kind: str | None = None) -> None:
        self._original, self._asked, self._is_gguf = original, kind, model.spec.format == "gguf"
        stored = dict.fromkeys(name for _, _, at in model.layout for name in at.names)
        # Without its packed name to go by, an MXFP4 weight takes the place that it has in an unquantised checkpoint.
        plain = NamesOnly(name for name in stored if not name.endswith("_blocks"))
        layout = model.layout if len(plain.tensors) == len(stored) else lay_out(model.spec, plain, check=False)
        groups: dict[tuple[str, ...], Held] = {}
        for place, role, at in layout:
            groups.setdefault(at.names, []).append((model.weights_of(place)[role], at))
        self._held = {name: held for names, held in groups.items() for name in names}
        self._latest: dict[str, np.ndarray] = {}  # the members of a stack are asked for in turn
        self._constants = MemorySource(with_constants(model.spec, original if original.tensors else plain, _values)[1])

        others = (name for name in original.tensors if name not in stored and name != model.layout.head_copy)
        own = {name: info for held in groups.values() for name, info in self._infos(held).items()}
        self.tensors = (
            own | {name: self._carried(original.info(name)) for name in others} | dict(self._constants.tensors)
        )

    def _carried(self, info: TensorInfo) -> TensorInfo:
        """A config declares one quantisation for all its projections, so none can stay quantised."""
        return info if self._is_gguf or info.kind in PLAIN_TYPES else widest(info.shape, {"F32"})

    def _infos(self, held: Held) -> dict[str, TensorInfo]:
        first, at = held[0]
        shapes = dict(zip(at.names, at.stored_shapes, strict=True))
        if self._is_gguf and all(
            isinstance(each, Matrix) and each.packed and each.low_rank is None for each, _ in held
        ):
            size = row_bytes(first.kind, first.columns)
            return {name: TensorInfo(shape, first.kind, math.prod(shape[:-1]) * size) for name, shape in shapes.items()}
        kinds = {self._plain_kind(weight) for weight, _ in held}
        return {name: widest(shape, kinds) for name, shape in shapes.items()}

    def _plain_kind(self, weight: Any) -> str:
        is_matrix = isinstance(weight, Matrix)
        if self._asked and (is_matrix or not self._is_gguf):  # llama.cpp wants vectors in float32
            return self._asked
        if (dtype := (weight.data if is_matrix else weight).dtype.name) in KINDS and not (
            is_matrix and weight.low_rank
        ):
            return KINDS[dtype]
        if self._is_gguf:
            return "F32"
        values = _merged(weight)
        exact = (kind for kind in ("BF16", "F32") if np.array_equal(_rounded(values, kind), values, equal_nan=True))
        return next(exact, "F64")

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        kind = self.info(name).kind
        if name in self._constants.tensors:
            return self._constants.read(name, start, stop)
        if name not in self._held:
            is_kept = kind == self._original.info(name).kind
            return (
                self._original.read(name, start, stop)
                if is_kept
                else _rounded(self._original.values(name, start, stop), kind)
            )
        if name not in self._latest:
            self._latest = {}
            for weight, at in self._held[name]:
                _write(weight, at, kind, self._latest)
        return self._latest[name][start:stop] if self.info(name).shape else self._latest[name]


def _write(weight: Any, at: Placement, kind: str, tensors: dict[str, np.ndarray]) -> None:
    if kind not in PLAIN_TYPES:
        in_bytes = tuple((*shape[:-1], weight.data.shape[-1]) for shape in at.stored_shapes)
        replace(at, shape=weight.data.shape, stored_shapes=in_bytes).write(np.asarray(weight.data), tensors)
        return
    rounded = _rounded(values := _merged(weight), kind)
    if np.any(np.isinf(rounded) & np.isfinite(values)):
        raise InputError(f"{at.names[0]!r} has values too large for {rounded.dtype}")
    at.write(rounded, tensors)


@in_x64
def _merged(weight: Any) -> np.ndarray:
    return np.asarray(merged(weight, np.dtype(np.float64)))


def _rounded(values: np.ndarray, kind: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values.astype(PLAIN_TYPES[kind])


def _values(place: Place, name: str, constant: Constant) -> np.ndarray:
    return np.asarray(constant.held, None if constant.whole else np.float32)
