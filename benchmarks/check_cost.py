"""The time and the memory of `check` on a sound float32 dump: `python -m benchmarks.check_cost SHAPE TOKENS`."""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import jaxref
from benchmarks.contestants import resident_peak
from benchmarks.figures import record
from benchmarks.models import CONFIGS, write_checkpoint

# The memory that matters is the logits', so this shape has little else.
NARROW = {"vocab_size": 150_000, "hidden_size": 72, "intermediate_size": 192, "num_hidden_layers": 2}
SHAPES = CONFIGS | {"vocabulary": CONFIGS["135M"] | NARROW}


def float32_dump(model: jaxref.Model, length: int) -> dict[str, Any]:
    tokens = np.random.default_rng(0).integers(0, model.spec.vocab, length)
    out = jaxref.forward(model, jaxref.init_state(model.spec, 1, length, dtype="float32"), [tokens], residuals=True)
    return {"tokens": tokens, "logits": out.logits[0], "layers": np.asarray(out.residuals)[:, 0]}


def write_dump(folder: Path, shape: str, length: int) -> None:
    np.savez(folder / "dump.npz", **float32_dump(jaxref.load(write_checkpoint(folder, SHAPES[shape])), length))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("tokens", type=int)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--layers", action="store_true", help="judge each block alone")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch), arguments.shape, arguments.tokens
        writer = multiprocessing.get_context("spawn").Process(target=write_dump, args=job)  # its memory is its own
        writer.start()
        writer.join()
        with np.load(Path(scratch, "dump.npz")) as file:
            dump = {name: file[name] for name in file if arguments.layers or name != "layers"}
        model, size = jaxref.load(scratch), sum(array.nbytes for array in dump.values())
        times = []
        for number in range(arguments.rounds):
            start = time.perf_counter()
            report = jaxref.check(model, **dump, precision="f32")
            times.append(f"{time.perf_counter() - start:.1f} s")
            print(f"call {number + 1}: {report.verdict} in {times[-1]}", flush=True)
    print(f"the dump takes {size / 1e9:.2f} GB, and the whole process {(resident_peak() - size) / 1e9:.2f} GB more")
    work = f"{arguments.shape}, {arguments.tokens} tokens, {'layers' if arguments.layers else 'logits'}"
    record("check cost", [["dump", "first call", "later calls"], [work, times[0], ", ".join(times[1:])]])


if __name__ == "__main__":
    main()
