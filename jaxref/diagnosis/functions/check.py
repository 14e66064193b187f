"""From a function and a kernel's results to a report."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxref.diagnosis.dumps.values import UNITS
from jaxref.diagnosis.findings import Finding
from jaxref.diagnosis.floors.gauge import Gauge
from jaxref.diagnosis.floors.judgement import SAMPLES
from jaxref.diagnosis.functions.arithmetic import (
    KernelArithmetic,
    KernelPrecision,
    may_truncate,
    with_shrinking_allowed,
)
from jaxref.diagnosis.functions.errors import Errors
from jaxref.diagnosis.functions.tracing import Program, real_array, trace
from jaxref.diagnosis.functions.walking import Value, Walker
from jaxref.diagnosis.reports.arrays import FunctionReport
from jaxref.diagnosis.reports.parts import verdict_of
from jaxref.errors import InputError
from jaxref.hooks import grids
from jaxref.hooks.grids import Grid
from jaxref.hooks.modes import as_mode
from jaxref.kernels.precision import in_x64
from jaxref.kernels.residues.choice import products
from jaxref.ops.pure.algorithms import SPELLED_OUT

MOST_SAMPLES = 48
SAMPLED_ELEMENTS = 1 << 29  # that all the noisy runs together compute, if that allows more runs than the fewest
FAR_BELOW = 0.45  # times the floor

Axes = Sequence[str] | Mapping[str, Sequence[str]]


def check_function(
    function: Callable[..., Any],
    operands: Mapping[str, Any],
    results: Mapping[str, Any],
    *,
    precision: str,
    out_grad: Any = None,
    fused: bool = False,
    axes: Axes = (),
) -> FunctionReport:
    """Says whether a kernel's results differ from float64 by rounding alone or by a fault.

    Args:
        function: What the kernel should compute, written in JAX or taken from `jaxref.ops.pure`. It is called as
            `function(**operands)`, and returns an array, which is named "output", or a dict of arrays. A tuple's arrays
            are named "output", "output_1" and so on.
        operands: The very values that the kernel was given, as arrays of NumPy, torch, JAX or MLX. Integer and boolean
            arrays, and plain options, are passed through.
        results: What the kernel gave: any of the function's results by name, and "NAME_grad" for any operand NAME.
        precision: "f32", "f16" or "bf16". Or "tf32", "tf32x3" or "fp8" for the products, with the rest in float32.
        out_grad: The gradient that the backward pass was given, in the output's shape. For several results, a dict.
        fused: Declares that the kernel keeps its intermediate values and sums in float32, which finds smaller faults.
        axes: Names for the results' axes in the report: a list, or a dict of lists by result.

    Returns:
        The report, which prints as text. Its verdict is "inconclusive" if every result is empty, or if one is so noisy
        that zeros would pass for it.

    Raises:
        UnsupportedError: The function has an operation whose rounding error is not known, such as an FFT.

    Examples:
        >>> report = jaxref.check_function(lambda a, b: a @ b, {"a": a, "b": b}, {"output": out}, precision="bf16")
        >>> report.faulty_results, report.results["output"].where
        (['output'], 'rows 128 to 159')
    """
    for name, arrays in (("operands", operands), ("results", results)):
        if not isinstance(arrays, Mapping) or not arrays:
            raise InputError(f"{name} must be a dict of arrays by name, and not empty")
    return FunctionCheck(function, operands, list(results), precision, out_grad, fused).report(results, axes)


class FunctionCheck:
    """A function on its operands. It keeps the floors that it has measured, for several kernels' results."""

    @in_x64
    def __init__(
        self,
        function: Callable[..., Any],
        operands: Mapping[str, Any],
        wanted: list[str],
        precision: str,
        out_grad: Any,
        fused: bool,
    ) -> None:
        if not callable(function):
            raise InputError(f"function must be a function written in JAX, not a {type(function).__name__}")
        declared = as_mode(KernelPrecision, precision, "precision")
        with products("native"):  # a kernel's roundings are placed by the products that are found
            self._programs = programs = trace(function, operands, wanted, out_grad)
        self._arithmetic = KernelArithmetic(declared, bool(fused), may_truncate(declared, programs[0].primitives))
        self._runs = functools.cache(lambda index, written: _compiled(programs[index], self._arithmetic, written))
        self._gauges = functools.lru_cache(maxsize=4 * len(programs))(self._measure)

    @in_x64
    def report(self, results: Mapping[str, Any], axes: Axes = ()) -> FunctionReport:
        program, arithmetic = self._programs[0], self._arithmetic
        given = {name: real_array(name, results[name]) for name in program.results}
        for (name, array), expected in zip(given.items(), program.jaxpr.out_avals, strict=True):
            if array.shape != expected.shape:
                raise InputError(f"{name} has the shape {array.shape}, but the function's has {expected.shape}")
        names = {name: _axis_names(name, array.shape, axes, program) for name, array in given.items()}
        # A kernel may write some results in float32, as attention does its log-sum-exp.
        written = tuple(arithmetic.stored if _holds(arithmetic.stored, x) else grids.float32 for x in given.values())
        units = tuple(UNITS.get(array.dtype.name, 0.0) for array in given.values())
        judgements = defaultdict[str, list[tuple[Finding, bool]]](list)
        for index in range(len(self._programs)):
            for name, (gauge, truncated) in self._gauges(index, written, units).items():
                judge = functools.partial(gauge.finding, peers=len(given), axes=names[name])
                judgements[name].append(with_shrinking_allowed(judge, given[name], gauge.exact, truncated))
        findings, in_chunks, truncates = {}, False, False
        for name, each in judgements.items():
            findings[name], shrunk = _by_nearest_algorithm(each)
            in_chunks |= each[0][0].faulty and not findings[name].faulty
            truncates |= shrunk
        faulty = [name for name, finding in findings.items() if finding.faulty]
        unjudged = () if faulty else tuple(_unjudged(findings))
        return FunctionReport(
            verdict=verdict_of(faulty, unjudged),
            unjudged=unjudged,
            precision=str(arithmetic.precision),
            judged_as=str(arithmetic) + " in chunks" * in_chunks + " on tensor cores that truncate" * truncates,
            faulty_results=faulty,
            results=findings,
            notes=tuple(_notes(program, arithmetic, findings)),
        )

    def _measure(
        self, index: int, written: tuple[Grid, ...], units: Sequence[float]
    ) -> dict[str, tuple[Gauge, np.ndarray | None]]:
        """Each result is `written` on a grid, and came in a type of these `units`. Also gives it truncated."""
        program, run, gauges = self._programs[index], self._runs(index, written), []
        for name, exact, grid, unit in zip(program.results, run(0, 0.0), written, units, strict=True):
            if np.isnan(exact).any():
                if index:  # this algorithm overflows on these operands, and so is not sound for them
                    return {}
                raise InputError(f"the function's own {name} holds NaN on these operands, so nothing can be judged")
            gauges.append(Gauge(exact, 2.0**-grid.significant_bits, unit) if exact.size else None)
        for seed in range(int(np.clip(SAMPLED_ELEMENTS // program.elements, SAMPLES, MOST_SAMPLES))):
            for gauge, noisy in zip(gauges, run(seed + 1, 0.0), strict=True):
                if gauge:
                    gauge.add(noisy)
        shrunk = run(0, 1.0) if self._arithmetic.may_truncate else [None] * len(gauges)
        return {name: (gauge, cut) for name, gauge, cut in zip(program.results, gauges, shrunk, strict=True) if gauge}


def _by_nearest_algorithm(judgements: list[tuple[Finding, bool]]) -> tuple[Finding, bool]:
    """A result is sound if any one algorithm explains it, so a fault must outgrow the noisiest to be caught."""
    finding, shrunk = min(judgements, key=lambda each: (each[0].faulty, each[0].share_of_limit))
    if finding.smallest_fault is None:
        return finding, shrunk
    fault = max(each.smallest_fault or 0.0 for each, _ in judgements)
    scale = max(each.smallest_scale or 0.0 for each, _ in judgements)
    return replace(finding, smallest_fault=fault, smallest_scale=scale), shrunk


def _compiled(
    program: Program, arithmetic: KernelArithmetic, written: Sequence[Grid]
) -> Callable[[int, float], list[np.ndarray]]:
    """From a seed, and the share that truncation cuts, to the results."""
    held = [_holds(arithmetic.stored, x) for x in program.inputs.values()]
    narrow = [_holds(arithmetic.multiplied, x) for x in program.inputs.values()]

    @jax.jit
    def run(constants: list[Array], inputs: list[Array], seed: Array, cut: Array) -> list[Array]:
        errors = Errors(arithmetic, seed, cut)
        values = [Value(x, is_narrow, not is_held) for x, is_narrow, is_held in zip(inputs, narrow, held, strict=True)]
        if not any(held):  # the kernel cannot be taking all its operands in float32, so it rounds them first
            values = [errors.rounded_operand(value) for value in values]
        walker = Walker(errors, errors.constant, {SPELLED_OUT: errors.spelled_out()})
        results = walker.run(program.jaxpr, values, constants)
        return [errors.result(value, grid) for value, grid in zip(results, written, strict=True)]

    arguments = jax.device_put([list(program.jaxpr.consts), list(program.inputs.values())])
    return lambda seed, cut: [np.asarray(x, np.float64) for x in run(*arguments, np.uint32(seed), np.float64(cut))]


def _holds(grid: Grid, array: np.ndarray) -> bool:
    """Whether the values need no more digits than the grid's, whatever type they came in."""
    steps = np.ldexp(np.frexp(array[np.isfinite(array)].astype(np.float64))[0], grid.significant_bits)
    return bool((steps == np.rint(steps)).all())


def _axis_names(name: str, shape: tuple[int, ...], axes: Axes, program: Program) -> Sequence[str]:
    if isinstance(axes, Mapping) and name in axes:
        if isinstance(axes[name], str) or len(axes[name]) != len(shape):
            raise InputError(f"axes gives {axes[name]!r} for {name}, which needs a list of {len(shape)} names")
        return axes[name]
    if not isinstance(axes, Mapping | str) and len(axes) == len(shape):
        return axes
    if len(shape) > 4 or ("conv_general_dilated" in program.primitives and len(shape) > 2):
        return [f"axis {axis} index" for axis in range(len(shape))]
    if len(shape) == 4:  # attention has two layouts, and nearly always more rows than heads
        return ["batch", *(("row", "head") if shape[1] >= shape[2] else ("head", "row")), "channel"]
    return ["element"] if len(shape) == 1 else ["batch", "row", "column"][3 - len(shape) :]


def _unjudged(findings: dict[str, Finding]) -> Iterator[str]:
    if not findings:
        yield "Every result is empty. Give operands that have elements."
    elif blind := [name for name, each in findings.items() if (each.smallest_scale or 0) >= 1]:
        yield (
            f"Rounding is so large on these operands that zeros would pass for {', '.join(blind)}. "
            "Use operands that cancel less, or a finer precision."
        )


def _notes(program: Program, arithmetic: KernelArithmetic, findings: dict[str, Finding]) -> Iterator[str]:
    grid = arithmetic.multiplied if arithmetic.precision == KernelPrecision.FP8 else arithmetic.stored
    if wide := [name for name, array in program.inputs.items() if not _holds(grid, array)]:
        yield (
            f"{arithmetic.precision} cannot hold the values of {', '.join(wide)}. "
            "If the kernel was given rounded ones, pass those, and smaller faults will show."
        )
    coarse = not arithmetic.fused and arithmetic.precision in (
        KernelPrecision.F16,
        KernelPrecision.BF16,
        KernelPrecision.FP8,
    )
    if coarse and any(each.smallest_fault and each.error_over_floor < FAR_BELOW for each in findings.values()):
        yield (
            "Some errors are far smaller than expected. "
            "If the kernel keeps its intermediate values in float32, fused=True finds smaller faults."
        )
