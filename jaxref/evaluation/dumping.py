"""The files that `logits` and `grads` write."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxref.evaluation.scoring import run_in_chunks
from jaxref.running.driver import Driver, Options
from jaxref.writing import atomically

DUMP_VERSION = 1
GRADIENTS_VERSION = 1


def compute_dump(
    driver: Driver, tokens: np.ndarray, options: Options, advance: Callable[[int], None]
) -> dict[str, np.ndarray]:
    spec = driver.spec
    arrays = {"tokens": tokens, "logits": np.empty((len(tokens), spec.vocab), options.dtype)}
    if options.residuals:
        arrays["layers"] = np.empty((spec.layers, len(tokens), spec.width * spec.streams), options.dtype)
    for start, (finished,) in run_in_chunks(driver, [[tokens]], options):
        length = int(finished.span.lengths[0])
        arrays["logits"][start : start + length] = np.asarray(
            driver.logits(finished.stream, finished.span.start, options)
        )[0, :length]
        for layer, stream in enumerate(finished.residuals):
            arrays["layers"][layer, start : start + length] = np.asarray(stream)[0, :length]
        advance(length)
    return arrays


def write_dump(path: Path, arrays: dict[str, np.ndarray]) -> None:
    with atomically(path) as partial, open(partial, "wb") as file:
        np.savez(file, allow_pickle=False, format_version=DUMP_VERSION, **arrays)


def write_gradients(path: Path, tensors: dict[str, np.ndarray], loss: float) -> None:
    with atomically(path) as partial:
        try:
            save_file(tensors, partial, {"format_version": str(GRADIENTS_VERSION), "loss": repr(loss)})
        except SafetensorError as error:
            raise OSError(str(error)) from None
