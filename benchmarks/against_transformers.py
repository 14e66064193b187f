"""jaxref against transformers with `.double()`, eager and compiled, on the device that JAX finds: `make bench`."""

import argparse
import functools
import importlib.metadata
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxref
from benchmarks.figures import markdown, record
from benchmarks.four_bits import write_four_bits
from benchmarks.generating import sampled, through_the_harness
from benchmarks.measuring import ROOT, Contestant, GaveUp, in_turns, whole_process
from benchmarks.models import CONFIGS, active_weights, forward_operations, weight_count, write_checkpoint

PROMPT, STEPS = 128, 16
TOO_LARGE = "does not fit"
COLUMNS = ["work", "time", "against eager", "against compiled", "memory, ours and eager's"]


class Race(NamedTuple):
    shape: str
    work: str  # a method of both contestants
    label: str
    on_cpu: tuple[int, int] | None  # batch and length
    on_accelerator: tuple[int, int] | None
    passes: int = 1  # its cost in forward passes, where the machine's float64 products bound it
    large: bool = False  # so that the device holds one contestant at a time


RACES = {
    "135M": Race("135M", "score", "scoring", (1, 512), (8, 2048)),
    "1B": Race("1B", "score", "scoring", None, (2, 2048)),
    "8B": Race("8B", "score", "scoring", None, (2, 2048), large=True),
    "mixture": Race("mixture", "score", "scoring", None, (2, 2048), large=True),
    "hybrid": Race("hybrid", "score", "scoring", (1, 512), (2, 2048)),
    "experts": Race("experts", "score", "scoring", (1, 512), (4, 2048)),
    "mamba2": Race("mamba2", "score", "scoring", (1, 512), (2, 2048)),
    "long": Race("135M", "score", "scoring", None, (1, 8192)),
    "float32": Race("135M", "score_in_float32", "scoring in float32", None, (8, 2048), 0),
    "every": Race("135M", "every_step", "step_every", (1, 512), None),
    "token": Race("135M", "steps", f"one token after {PROMPT}", (1, STEPS), (1, STEPS), 0),
    "generate": Race("135M", "generate", "a prompt, and as many greedy tokens", (1, 32), (1, PROMPT), 0),
    "grads": Race("135M", "gradient", "grads", (1, 256), (1, 2048), 3),
    "jit-grad": Race("135M", "pure_gradient", "jit of jax.grad", None, (1, 2048), 3),
}
PEER_EVAL = (
    "import sys, numpy as np; from benchmarks.contestants import Transformers; "
    "print(Transformers(sys.argv[1]).score(np.load(sys.argv[2])[None]))"
)


def row(
    work: str, ours: float, theirs: float | None, unit: str = "s", share: float | None = None, **more: object
) -> dict:
    return {"work": work, "unit": unit, "jaxref": ours, "peer": theirs, "share_of_machine": share, **more}


def seconds(contestant: Contestant, *work: object) -> float:
    return contestant.do(*work)["seconds"]


def size_of(race: Race, machine: dict) -> tuple[int, int] | None:
    if machine["platform"] == "cpu":
        return race.on_cpu
    fits = 2 * weight_count(race.shape) < 0.6 * machine["memory"]  # JAX takes three quarters, and activations need some
    return race.on_accelerator if fits else None


def run_race(race: Race, folder: Path, machine: dict, rounds: int, compile_limit: float) -> Iterator[dict]:
    """Warms each up, gives the eager peer its faster attention, and checks that they compute the same thing."""
    size, by_token = size_of(race, machine), race.work == "steps"

    def do(contestant: Contestant, limit: float | None = None) -> dict:
        if by_token:
            contestant.do("prompt", 1, PROMPT)
        return contestant.do(race.work, *size, limit)

    def checked(contestant: Contestant, limit: float | None = None) -> dict:
        if not math.isclose((answer := do(contestant, limit))["value"], first["value"], rel_tol=1e-3):
            raise SystemExit(f"the contestants disagree on {race.label}: {first['value']} and {answer['value']}")
        return answer

    def against(peer: Contestant) -> list[float]:
        times = in_turns(rounds, lambda: do(ours)["seconds"], lambda: do(peer)["seconds"])
        return [time / (STEPS if by_token else 1) for time in times]

    # One peer at a time, since two in float64 may not fit in memory.
    with Contestant("jaxref", folder) as ours:
        with Contestant("transformers", folder) as eager:
            first, peer_peak, by_attention = do(ours), do(eager)["peak"], {}
            attends = "num_attention_heads" in CONFIGS[race.shape]
            for attention in ("use_sdpa", "use_eager") if attends else ("use_eager",):
                eager.do(attention)
                by_attention[attention] = min(checked(eager)["seconds"] for _ in range(1 + by_token))
            eager.do(min(by_attention, key=by_attention.get))
            times = against(eager)
        more = {"compiled": "not tried", "first_call": first["seconds"]}
        if compile_limit:
            with Contestant("transformers-compiled", folder) as compiled:
                try:
                    checked(compiled, compile_limit), do(compiled, compile_limit)
                except GaveUp as reason:
                    more["compiled"] = str(reason)
                else:
                    beside, theirs = against(compiled)
                    more |= {"compiled": theirs, "compiled_ratio": theirs / beside}

    spec, label = jaxref.open(folder)[0], race.shape if by_token else f"{race.shape}, {size[0]} x {size[1]}"
    share = race.passes * forward_operations(spec, *size) / machine["operations_per_second"]
    share = (2 * active_weights(spec) / machine["bytes_per_second"] if by_token else share) / times[0] or None
    if race.work == "score":
        more["memory"] = f"{first['peak'] / 1e9:.3g} and {peer_peak / 1e9:.3g} GB"
    yield row(f"{race.label}, {label}", *times, share=share, **more)


def run_large_race(race: Race, folder: Path, machine: dict, rounds: int, compile_limit: float) -> Iterator[dict]:
    """One after another. A peer scores a row at a time, and runs only if the device holds its weights in float64."""
    size = size_of(race, machine)

    def timed(name: str, work: str, limit: float | None = None) -> tuple[dict, float]:
        with Contestant(name, folder) as contestant:
            first = contestant.do(work, *size, limit)
            return first, in_turns(rounds, functools.partial(seconds, contestant, work, *size))[0]

    def peer(name: str, limit: float | None = None) -> tuple[dict, float]:
        answer, time = timed(name, "score_by_row", limit)
        if not math.isclose(answer["value"], first["value"], rel_tol=1e-3):
            raise SystemExit(f"the contestants disagree on {race.shape}: {first['value']} and {answer['value']}")
        return answer, time

    label = f"{race.label}, {race.shape}, {size[0]} x {size[1]}"
    (first, ours), theirs = timed("jaxref", race.work), None
    more = {"compiled": TOO_LARGE, "first_call": first["seconds"], "memory": f"{first['peak'] / 1e9:.3g} GB"}
    if 8 * weight_count(race.shape) < machine["memory"]:
        answer, theirs = peer("transformers")
        more |= {"compiled": "not tried", "memory": f"{first['peak'] / 1e9:.3g} and {answer['peak'] / 1e9:.3g} GB"}
        try:
            if compile_limit:
                time = peer("transformers-compiled", compile_limit)[1]
                more |= {"compiled": time, "compiled_ratio": time / ours}
        except GaveUp as reason:
            more["compiled"] = str(reason)
    share = forward_operations(jaxref.open(folder)[0], *size) / machine["operations_per_second"] / ours
    yield row(label, ours, theirs, share=share, **more)


def against_eager(race: dict) -> str:
    return TOO_LARGE if race["peer"] is None else f"{race['peer'] / race['jaxref']:.2f}"


def figures_of(race: dict) -> list[str]:
    """The cells of a race under `COLUMNS`."""
    compiled = f"{race['compiled_ratio']:.2f}" if "compiled_ratio" in race else race["compiled"]
    return [race["work"], f"{race['jaxref']:.3g} s", against_eager(race), compiled, race.get("memory", "")]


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


def against_ourselves(folder: Path, size: tuple[int, int], rounds: int) -> Iterator[dict]:
    """Here the peer is jaxref doing the plainer job."""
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
    parser.add_argument(
        "--only", nargs="+", choices=[*RACES, "generation", "process", "ourselves"], help="some of the work"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile-limit", type=float, default=600, help="seconds for torch.compile; 0 leaves it out")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "bench.json")
    arguments = parser.parse_args()
    machine = json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.machine"], cwd=ROOT))
    machine |= {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    races, rounds = [name for name, race in RACES.items() if size_of(race, machine)], arguments.rounds
    if missing := set(arguments.only or ()) & set(RACES) - set(races):
        parser.error(f"{', '.join(missing)} is not measured on this kind of device")

    rows, generation = [], []
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = functools.cache(lambda name: write_checkpoint(Path(scratch, name), CONFIGS[name]))
        for part in arguments.only or [*races, "generation", "process", "ourselves"]:
            print(f"measuring {part}", file=sys.stderr, flush=True)
            if part == "process":
                rows += first_result(checkpoint("135M"), rounds)
            elif part == "generation":
                on_cpu = machine["platform"] == "cpu"
                found = (
                    [through_the_harness(rounds)]
                    if on_cpu
                    else [sampled(each, checkpoint(each), rounds) for each in ("135M", "1B")]
                )
                generation = [row(*each) for each in itertools.chain(*found)]
                rows += generation
            elif part == "ourselves":
                rows += against_ourselves(checkpoint("135M"), size_of(RACES["135M"], machine), rounds)
            else:
                run = run_large_race if RACES[part].large else run_race
                rows += run(RACES[part], checkpoint(RACES[part].shape), machine, rounds, arguments.compile_limit)
            arguments.out.write_text(json.dumps({"machine": machine, "rows": rows}, indent=2))

    print(
        f"{machine['device']}: {machine['operations_per_second'] / 1e9:.0f} GFLOP/s in float64, "
        f"{machine['bytes_per_second'] / 1e9:.0f} GB/s; jax {machine['jax']}, torch {machine['torch']}, "
        f"transformers {machine['transformers']}\n"
    )
    table = [["work", "jaxref", "eager", "ratio", "compiled", "ratio", "share of the machine"]]
    for each in rows:
        share = "" if each["share_of_machine"] is None else f"{each['share_of_machine']:.0%}"
        amounts = [f"{each[side]:.3g} {each['unit']}" if each[side] else "" for side in ("jaxref", "peer")]
        compiled = each.get("compiled", "")
        against = (
            [compiled, ""] if isinstance(compiled, str) else [f"{compiled:.3g} s", f"{each['compiled_ratio']:.2f}"]
        )
        table.append([each["work"], *amounts, against_eager(each), *against, share])
    print(markdown(table), end="\n\n")
    if raced := [figures_of(each) for each in rows if "compiled" in each]:
        record("speed", [COLUMNS, *raced], machine["device"])
    if generated := [
        [each["work"], f"{each['jaxref']:.3g} {each['unit']}", against_eager(each)] for each in generation
    ]:
        record("generation", [["work", "time", "against transformers"], *generated], machine["device"])


if __name__ == "__main__":
    main()
