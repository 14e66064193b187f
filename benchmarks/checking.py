"""How often `check` is right on a folder of labelled dumps: `python -m benchmarks.checking FOLDER [--logits-only]`."""

import argparse
from collections import Counter
from pathlib import Path

import jax

import jaxref
from tests.diagnosis.engines import arrays_of, labelled, without_layers


def outcomes(case: dict, report: jaxref.Report) -> dict[str, bool]:
    found = report.verdict == "fault"
    if not case["fault"]:
        return {"clean dumps called a fault": found}
    ratio = case["effect"] / case["noise"]
    size = "3 times the noise or more" if ratio >= 3 else "1 to 3 times the noise" if ratio >= 1 else "under the noise"
    results = {f"faults found, {size}": found}
    if found:
        results["wrong causes named"] = report.cause not in (None, case["cause"])
    if found and report.has_layers:
        results["first layers right"] = report.first_layer == case["first_layer"]
    if found and case["cause"]:
        results["causes right"] = report.cause == case["cause"]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has a cases.json; its checkpoints lie in ../conformance")
    parser.add_argument("--logits-only", action="store_true")
    arguments = parser.parse_args()
    hits, totals, checkpoint = Counter[str](), Counter[str](), None
    for case in labelled(arguments.folder):
        if case["checkpoint"] != checkpoint:
            checkpoint = case["checkpoint"]
            jax.clear_caches()  # a process can map only so many compiled kernels
        arrays = without_layers(arrays_of(case)) if arguments.logits_only else arrays_of(case)
        report = jaxref.check(jaxref.load(checkpoint), **arrays, precision=case["precision"])
        print(f"{case['dump'].name}: {case['fault'] or 'clean'} -> {report.verdict}, {report.cause}", flush=True)
        for name, hit in outcomes(case, report).items():
            hits[name] += hit
            totals[name] += 1
    for name in sorted(totals):
        print(f"{name}: {hits[name]} of {totals[name]}")


if __name__ == "__main__":
    main()
