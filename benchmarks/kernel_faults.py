"""How often `check_function` finds faults planted in torch's kernels: `python -m benchmarks.kernel_faults SEED...`.

Each fault is tried as it is, and diluted to several multiples of the rounding error. That error is the larger of the
fused and the plain kernel's, or with `fused=True` the fused one's, as a root mean square. torch's dense float32
products sum in blocks. So float32 has a second set of rows, where kernels that sum in order count as sound too.
"""

import argparse
import itertools
from collections import Counter
from collections.abc import Iterator

import jax
import torch

from benchmarks.figures import markdown, record
from jaxref.diagnosis.functions.check import FunctionCheck
from tests.peers.torch_kernels import KERNELS, TYPES, Case

MULTIPLES = (1.2, 1.6, 2.0, 2.5, 3.1, 6.0)
BANDS = ("sound", "1 to 2 times", "2 to 3 times", "3 times or more")
JUDGES = ("check_function", "and the right results named", "assert_close", "twice a plain implementation's error")

Results = dict[str, torch.Tensor]


def error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found.double() - exact).norm())


def trials(
    case: Case, sound: Results, exact: Results, rounding: dict[str, float]
) -> Iterator[tuple[str, Results, set]]:
    """Each with the results that its fault touches."""
    for fault in case.kernel.faults:
        change = {name: x - exact[name] for name, x in case.plain(fault, torch.float64).items()}
        touched = {name for name, x in change.items() if x.norm() > 1e-10 * exact[name].norm()}
        size = max(float(change[name].norm()) / rounding[name] for name in touched)
        for share in [1, *(multiple / size for multiple in MULTIPLES if multiple < size)]:
            yield fault, {name: (x.double() + share * change[name]).to(x.dtype) for name, x in sound.items()}, touched


def other_rules(results: Results, exact: Results, plain: Results) -> tuple[bool, bool]:
    try:
        torch.testing.assert_close(results, {name: x.to(results[name].dtype) for name, x in exact.items()})
        close = True
    except AssertionError:
        close = False
    return not close, any(
        (x - exact[k]).abs().max() > 2 * (plain[k] - exact[k]).abs().max() for k, x in results.items()
    )


def outcomes(name: str, precision: str, fused: bool, seed: int) -> Iterator[tuple[str, str, tuple[bool, ...]]]:
    case = Case.drawn(name, precision, seed)
    exact, plain = case.plain(dtype=torch.float64), case.plain()
    sound = [case.fused()] + [plain] * (not fused)
    kernel_check = FunctionCheck(case.kernel.function, case.operands, list(exact), precision, case.out_grad, fused)
    kind = "f32" if precision == "f32" else "16 bits" + ", fused" * fused
    found = list(judged(case, kernel_check, sound, exact, plain, f"{name} {precision} {fused=} {seed=}"))
    yield from ((kind, *each) for each in found)
    if precision == "f32":
        if in_order := case.kernel.in_order:
            found = list(
                judged(case, kernel_check, [*sound, case.run(in_order)], exact, plain, f"{name} in order {seed=}")
            )
        yield from (("f32, with sums in order", *each) for each in found)


def judged(
    case: Case, kernel_check: FunctionCheck, sound: list[Results], exact: Results, plain: Results, label: str
) -> Iterator[tuple[str, tuple[bool, ...]]]:
    rounding = {key: max(error(each[key], x) for each in sound) for key, x in exact.items()}
    for fault, results, touched in [*((None, each, set()) for each in sound), *trials(case, sound[0], exact, rounding)]:
        sizes = {key: error(results[key], exact[key]) / rounding[key] for key in touched}
        size, report = max(sizes.values(), default=0), kernel_check.report(results)
        if fault and size < 1:
            continue
        found = set(report.faulty_results)
        right = bool(found) and {key for key in touched if sizes[key] >= 3} <= found <= touched
        if (size >= 3 and not right) or found - touched:
            figures = {key: round(each.share_of_limit, 2) for key, each in report.results.items()}
            print(f"{label}: {fault or 'sound'}, {size:.3g} times: {figures}", flush=True)
        yield BANDS[min(int(size), 3)], (bool(found), right, *other_rules(results, exact, plain))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--kernels", nargs="+", default=list(KERNELS))
    parser.add_argument("--precisions", nargs="+", default=list(TYPES))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    hits, totals = Counter[tuple](), Counter[tuple]()
    for seed, name, precision in itertools.product(arguments.seeds, arguments.kernels, arguments.precisions):
        jax.clear_caches()
        for fused in (False, True)[: 1 + (precision != "f32")]:
            for kind, band, verdicts in outcomes(name, precision, fused, 10 * seed + list(TYPES).index(precision)):
                totals[kind, band] += 1
                hits.update((kind, band, judge) for judge, hit in zip(JUDGES, verdicts, strict=True) if hit)
    rows = [[*key, str(totals[key]), *(str(hits[*key, judge]) for judge in JUDGES)] for key in sorted(totals)]
    print(markdown([["precision", "error", "cases", *JUDGES], *rows]), end="\n\n")
    kept = [
        [f"{kind}, {band}", cases, ours, *others]
        for kind, band, cases, ours, _, *others in rows
        if kind in ("16 bits", "f32")
    ]
    record("kernel faults", [["error", "cases", JUDGES[0], *JUDGES[2:]], *kept])


if __name__ == "__main__":
    main()
