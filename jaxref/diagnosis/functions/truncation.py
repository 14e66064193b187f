"""Tensor cores cut values short, which shrinks a product. This says where that is allowed for, and how far.

The allowance follows from the declared precision and the formula alone. One that grew with the error would let a larger
fault pass where a smaller one fails.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxref.diagnosis.findings import Finding
from jaxref.diagnosis.floors.trends import SIZE_MARGIN, Trend, root_mean_square
from jaxref.diagnosis.functions.arithmetic import KernelPrecision


def may_truncate(precision: KernelPrecision, primitives: Counter[str]) -> bool:
    """torch's float32 attention runs on tensor cores unasked. A plain float32 product does so only if it is told to."""
    attends = primitives["dot_general"] > 1 and "exp" in primitives
    return precision in (KernelPrecision.TF32, KernelPrecision.TF32X3) or (precision == KernelPrecision.F32 and attends)


def with_shrinking_allowed(
    judge: Callable[[np.ndarray], Finding], given: np.ndarray, exact: np.ndarray, truncated: np.ndarray | None
) -> tuple[Finding, bool]:
    """Also says whether the allowance was needed. A result may lie anywhere on the line from `exact` to `truncated`."""
    finding = judge(given)
    if truncated is None or finding.non_finite:
        return finding, False
    with np.errstate(invalid="ignore"):
        shrinking, error = (np.nan_to_num(x - exact, posinf=0, neginf=0) for x in (truncated, given))
    shrinking = SIZE_MARGIN * shrinking
    if not (most := root_mean_square(shrinking)):
        return finding, False
    needed = False
    if finding.faulty:
        rest = judge(given - np.clip(Trend.of(error, shrinking).scale / most, 0, 1) * shrinking)
        if needed := not rest.faulty:
            finding = replace(rest, relative_error=finding.relative_error, scale_error=finding.scale_error)
    if finding.smallest_scale and (norm := root_mean_square(np.nan_to_num(exact, posinf=0, neginf=0))):
        finding = replace(finding, smallest_scale=finding.smallest_scale + most / norm)
    return finding, needed
