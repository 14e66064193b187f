"""The files that `logits`, `grads` and `golden` write."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxref.boundary.writing import atomically, sort_metadata
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from jaxref.running.reader import Reader

DUMP_VERSION = 1
GRADIENTS_VERSION = 1
SUFFIXES = NPZ, SAFETENSORS = ".npz", ".safetensors"


def compute_dump(
    executor: Executor, tokens: np.ndarray, options: Options, advance: Callable[[int], None]
) -> dict[str, np.ndarray]:
    spec = executor.spec
    arrays = {"tokens": tokens, "logits": np.empty((len(tokens), spec.vocab), options.dtype)}
    if options.residuals:
        arrays["layers"] = np.empty((spec.layers, len(tokens), spec.width * spec.streams), options.dtype)
    for start, finished in Reader(executor).read([tokens], options, final=True):
        length = int(finished.span.lengths[0])
        arrays["logits"][start : start + length] = np.asarray(executor.all_logits(finished))[0, :length]
        arrays |= {
            name: value[0] for name, value in options.watch.trimmed(spec, finished.captured, length, length).items()
        }
        for layer, stream in enumerate(finished.residuals):
            arrays["layers"][layer, start : start + length] = np.asarray(stream)[0, :length]
        advance(length)
    return arrays


def non_finite(arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    """How many values are NaN or infinite, in each array that has any."""
    counts = {name: array.size - int(np.count_nonzero(np.isfinite(array))) for name, array in arrays.items()}
    return {name: count for name, count in counts.items() if count}


def stated(changes: Mapping[str, Any]) -> dict[str, Any]:
    """The changes to the model's settings, as JSON. A file says nothing of those that were not made."""
    return {name: json.dumps(value) for name, value in changes.items() if value}


def write_dump(path: Path, arrays: dict[str, np.ndarray], changes: Mapping[str, Any]) -> None:
    write_arrays(path, NPZ, {"format_version": np.array(DUMP_VERSION), **arrays}, stated(changes))


def write_gradients(
    path: Path, tensors: dict[str, np.ndarray], loss: float, bos: int | None, changes: Mapping[str, Any]
) -> None:
    metadata = {"format_version": GRADIENTS_VERSION, "loss": loss} | stated(changes)
    write_arrays(path, SAFETENSORS, tensors, metadata | ({} if bos is None else {"bos": bos}))


def write_arrays(path: Path, usual: str, arrays: dict[str, np.ndarray], metadata: dict[str, Any]) -> None:
    """In the format that the suffix names, or else in the `usual` one. An npz file keeps its metadata as arrays."""
    suffix = path.suffix.lower() if path.suffix.lower() in SUFFIXES else usual
    with atomically(path) as partial:
        if suffix == NPZ:
            with open(partial, "wb") as file:
                np.savez(file, allow_pickle=False, **arrays, **metadata)
            return
        tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        try:
            save_file(tensors, partial, {name: str(value) for name, value in metadata.items()} or None)
        except SafetensorError as error:
            raise OSError(str(error)) from None
        if metadata:
            sort_metadata(partial)
