"""Loading, one token and a check, for models of 16 and 31 GB under default settings: `python -m benchmarks.real_sizes`.

Each figure is from a fresh process, with the files in the page cache. It needs 48 GB in the folder.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxref
from benchmarks.check_cost import float32_dump
from benchmarks.figures import record
from benchmarks.models import CONFIGS, write_checkpoint

TOKENS = 512


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def load_and_dump(folder: Path) -> float:
    jax.devices()
    taken = seconds(lambda: jaxref.load(folder / "8B"))
    dump = float32_dump(jaxref.load(folder / "8B"), TOKENS)
    np.savez(folder / "layers.npz", **dump)
    np.savez(folder / "logits.npz", tokens=dump["tokens"], logits=dump["logits"])
    return taken


def one_token(folder: Path) -> float:
    reference = jaxref.Reference.load(folder / "mixture")
    return statistics.median(seconds(lambda: reference.step(1)) for _ in range(21))


def in_a_fresh_process(function: Callable[[Path], float], folder: Path) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, folder).result()


def checks(folder: Path, dump: str, *flags: str) -> list[str]:
    """First with no compiled programs kept, and then with those of the first."""
    command = [sys.executable, "-m", "jaxref", "check", str(folder / "8B"), str(folder / f"{dump}.npz"), *flags]
    with tempfile.TemporaryDirectory() as programs:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": programs}

        def check() -> None:
            subprocess.run([*command, "--precision", "bf16"], env=environment, check=True, stdout=subprocess.DEVNULL)

        return [f"{seconds(check):.1f} s" for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the checkpoints are, or are to be written")
    folder = parser.parse_args().folder
    for shape in ("8B", "mixture"):
        if not (folder / shape).exists():
            write_checkpoint(folder / shape, CONFIGS[shape])
    rows = [
        ["`jaxref.load` of the 8B", f"{in_a_fresh_process(load_and_dump, folder):.1f} s", ""],
        [f"`jaxref check` of its logits at {TOKENS} tokens", *checks(folder, "logits")],
        ["the same with layers", *checks(folder, "layers")],
        ["the logits, streamed through 4 GiB", *checks(folder, "logits", "--cache-budget", "4GiB")],
        ["one token of the 31 GB mixture", "", f"{1000 * in_a_fresh_process(one_token, folder):.1f} ms"],
    ]
    record("real sizes", [["work", "first time", "once compiled"], *rows])


if __name__ == "__main__":
    main()
