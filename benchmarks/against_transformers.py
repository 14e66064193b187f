"""jaxref against transformers with `.double()`, on the device that JAX finds. Run it with `make bench`."""

import argparse
import functools
import importlib.metadata
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import jaxref
from benchmarks.four_bits import write_four_bits
from benchmarks.measuring import ROOT, Contestant, in_turns, print_rows, whole_process
from benchmarks.models import CONFIGS, active_weights, forward_operations, write_checkpoint

PROMPT, STEPS = 128, 16
# Batch and length. Gradients are of one sequence.
CPU_SIZES = {"135M": (1, 512), "hybrid": (1, 512), "experts": (1, 512), "gradient": (1, 256)}
ACCELERATOR_SIZES = {
    "135M": (8, 2048),
    "1B": (2, 2048),
    "hybrid": (2, 2048),
    "experts": (4, 2048),
    "gradient": (1, 2048),
}
PEER_EVAL = (
    "import sys, numpy as np; from benchmarks.contestants import Transformers; "
    "print(Transformers(sys.argv[1]).score(np.load(sys.argv[2])[None]))"
)


def row(work: str, ours: float, theirs: float, unit: str = "s", share: float | None = None) -> dict:
    return {"work": work, "unit": unit, "jaxref": ours, "peer": theirs, "share_of_machine": share}


def seconds(contestant: Contestant, *work: object) -> float:
    return contestant.do(*work)["seconds"]


def race(ours: Contestant, peer: Contestant, rounds: int, *work: object) -> list[float]:
    """Warms both up, gives the peer its faster attention, and checks that they compute the same thing."""
    value, by_attention = ours.do(*work)["value"], {}
    peer.do(*work)
    for attention in ("use_sdpa", "use_eager"):
        peer.do(attention)
        answer = peer.do(*work)
        by_attention[attention] = answer["seconds"]
        if not math.isclose(value, answer["value"], rel_tol=1e-3):
            raise SystemExit(f"the contestants disagree on {work}: {value} and {answer['value']}")
    peer.do(min(by_attention, key=by_attention.get))
    return in_turns(rounds, lambda: seconds(ours, *work), lambda: seconds(peer, *work))


def scoring(name: str, folder: Path, sizes: dict, machine: dict, rounds: int) -> Iterator[dict]:
    spec, size = jaxref.open(folder)[0], sizes[name]
    label = f"{name}, {size[0]} x {size[1]}"
    with Contestant("jaxref", folder) as ours, Contestant("transformers", folder) as peer:
        peaks = [each.do("score", *size)["peak"] / 1e9 for each in (ours, peer)]
        times = race(ours, peer, rounds, "score", *size)
        yield row(
            f"scoring, {label}",
            *times,
            share=forward_operations(spec, *size) / times[0] / machine["operations_per_second"],
        )
        yield row(f"peak memory, scoring {label}", *peaks, unit="GB")
        if name != "135M":
            return

        def one_step(contestant: Contestant) -> float:
            contestant.do("prompt", 1, PROMPT)
            return seconds(contestant, "steps", 1, STEPS) / STEPS

        peer.do("use_sdpa")
        timers = [functools.partial(one_step, each) for each in (ours, peer)]
        in_turns(1, *timers)
        times = in_turns(rounds, *timers)
        yield row(
            f"one token after {PROMPT}, 135M",
            *times,
            share=2 * active_weights(spec) / times[0] / machine["bytes_per_second"],
        )

        size = sizes["gradient"]
        ways = {"gradient": "grads"} | ({} if machine["platform"] == "cpu" else {"pure_gradient": "jit of jax.grad"})
        for work, way in ways.items():
            times = race(ours, peer, rounds, work, *size)
            share = 3 * forward_operations(spec, *size) / times[0] / machine["operations_per_second"]
            yield row(f"forward and backward ({way}), 135M, 1 x {size[1]}", *times, share=share)


def first_result(folder: Path, rounds: int) -> Iterator[dict]:
    """Whole processes. Our first has an empty compilation cache."""
    ids = folder / "ids.npy"
    np.save(ids, np.arange(PROMPT))
    ours = functools.partial(whole_process, "-m", "jaxref", "eval", str(folder), str(ids), "--window", str(PROMPT))
    peer = functools.partial(whole_process, "-c", PEER_EVAL, str(folder), str(ids))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "programs")
    cold = ours()
    warm, theirs = in_turns(rounds, ours, peer)
    del os.environ["JAX_COMPILATION_CACHE_DIR"]
    yield row(f"whole process, {PROMPT} tokens, first run", cold, theirs)
    yield row(f"whole process, {PROMPT} tokens, later runs", warm, theirs)


def against_ourselves(folder: Path, sizes: dict, rounds: int) -> Iterator[dict]:
    """Here the peer is jaxref doing the plainer job."""
    size = sizes["135M"]
    with Contestant("jaxref", folder) as plain, Contestant("jaxref-q4", folder) as packed:
        works = [(plain, "attention_gradient", 1, 256), (plain, "score", 1, 256)]
        works += [(packed, "evaluate_rounded", *size), (packed, "evaluate", *size), (plain, "evaluate", *size)]
        peak, *_ = (contestant.do(*work)["peak"] for contestant, *work in works)
        gradient, forward, rounded, quantised, exact = in_turns(
            rounds, *(functools.partial(seconds, *work) for work in works)
        )
    yield row("Q4_K_M, against 16 bits", quantised, exact)
    yield row("int8 and an f16 cache, against exact", rounded, quantised)
    yield row(f"attn_grads on 256 tokens (peak {peak / 1e9:.2f} GB), against scoring", gradient, forward)
    four_bits = write_four_bits(folder.with_name("four_bits"), folder)
    with Contestant("jaxref", four_bits) as packed, Contestant("jaxref", folder) as plain:
        peaks = [contestant.do("score", *size)["peak"] / 1e9 for contestant in (packed, plain)]
        times = in_turns(rounds, *(functools.partial(seconds, each, "score", *size) for each in (packed, plain)))
    yield row("scoring in 4 bits (W4A16), against 16 bits", times[0], times[1])
    yield row("its peak memory, against 16 bits", peaks[0], peaks[1], "GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*CONFIGS, "process", "ourselves"], help="some of the work")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "bench.json")
    arguments = parser.parse_args()
    machine = json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.machine"], cwd=ROOT))
    machine |= {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    sizes, rounds = CPU_SIZES if machine["platform"] == "cpu" else ACCELERATOR_SIZES, arguments.rounds

    rows = []
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = functools.cache(lambda name: write_checkpoint(Path(scratch, name), CONFIGS[name]))
        for part in arguments.only or [*(name for name in CONFIGS if name in sizes), "process", "ourselves"]:
            print(f"measuring {part}", file=sys.stderr, flush=True)
            if part == "process":
                rows += first_result(checkpoint("135M"), rounds)
            elif part == "ourselves":
                rows += against_ourselves(checkpoint("135M"), sizes, rounds)
            else:
                rows += scoring(part, checkpoint(part), sizes, machine, rounds)
            arguments.out.write_text(json.dumps({"machine": machine, "rows": rows}, indent=2))

    print(
        f"{machine['device']}: {machine['operations_per_second'] / 1e9:.0f} GFLOP/s in float64, "
        f"{machine['bytes_per_second'] / 1e9:.0f} GB/s; jax {machine['jax']}, torch {machine['torch']}, "
        f"transformers {machine['transformers']}\n"
    )
    table = [["work", "jaxref", "peer", "peer / jaxref", "share of the machine"]]
    for each in rows:
        share = "" if each["share_of_machine"] is None else f"{each['share_of_machine']:.0%}"
        amounts = [f"{each[side]:.3g} {each['unit']}" for side in ("jaxref", "peer")]
        table.append([each["work"], *amounts, f"{each['peer'] / each['jaxref']:.2f}", share])
    print_rows(table)


if __name__ == "__main__":
    main()
