"""Peak memory of `jaxref eval` under a budget, on generated checkpoints of more and more layers."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.figures import record
from benchmarks.models import CONFIGS, write_checkpoint


def evaluate(*arguments: object) -> tuple[float, int]:
    """The loss, and the process's peak resident bytes, mapped pages included."""
    command = [sys.executable, "-m", "jaxref", "eval", *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return json.loads(printed)["nll"], usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[12, 96], help="96 layers are 10.4 GB")
    parser.add_argument("--budget", default="256MiB")
    arguments = parser.parse_args()
    rows = [["layers", "checkpoint", "peak resident memory"]]
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_checkpoint(Path(scratch), CONFIGS["experts"] | {"num_hidden_layers": layers})
            np.save(folder / "ids.npy", np.random.default_rng(0).integers(0, 49152, 64))
            nll, peak = evaluate(folder, folder / "ids.npy", "--window", 64, "--cache-budget", arguments.budget)
            size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        print(f"{layers} layers: nll {nll:.6f}")
        rows.append([str(layers), f"{size / 1e9:.1f} GB", f"{peak / 1e9:.2f} GB"])
    record("streaming", rows)


if __name__ == "__main__":
    main()
