"""How time and memory grow with the context: `python -m benchmarks.context`. Each length has a process of its own."""

import tempfile
from pathlib import Path

from benchmarks.measuring import Contestant, print_rows
from benchmarks.models import CONFIGS, write_checkpoint

LENGTHS = (2048, 20480)
SMALL = {"vocab_size": 49152, "hidden_size": 256, "intermediate_size": 512}
MODELS = {
    "2 attention layers of the 135M shape": CONFIGS["135M"] | {"num_hidden_layers": 2},
    "1 gated-delta layer of the hybrid, 256 wide": CONFIGS["hybrid"] | SMALL | {"num_hidden_layers": 1},
}


def main() -> None:
    rows = [["model", "tokens", "reading, s", "a token after, ms", "peak, GB", "KV cache, GB"]]
    for name, config in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_checkpoint(Path(scratch), config)
            cached = 0 if "gated" in name else 2 * 2 * 3 * 64 * 8
            for length in LENGTHS:
                with Contestant("jaxref", folder) as ours:
                    for _ in range(2):  # the first compiles
                        reading, step = ours.do("prompt", 1, length - 16), ours.do("steps", 1, 16)
                figures = reading["seconds"], step["seconds"] / 16 * 1e3, step["peak"] / 1e9, cached * length / 1e9
                rows.append([name, str(length), *(f"{figure:.3g}" for figure in figures)])
    print_rows(rows)


if __name__ == "__main__":
    main()
