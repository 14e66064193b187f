"""For the test suites of engines and kernels."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxref.diagnosis.check import check
from jaxref.diagnosis.dumps.from_transformers import dump_transformers
from jaxref.diagnosis.functions.check import check_function
from jaxref.diagnosis.precisions import Precision
from jaxref.diagnosis.reports.arrays import FunctionReport
from jaxref.diagnosis.reports.forward import Report
from jaxref.reference import AnyModel

__all__ = ["assert_function_matches", "assert_matches", "dump_transformers"]


def assert_matches(
    model: AnyModel,
    tokens: Any,
    logits: Any = None,
    layers: Any = None,
    *,
    precision: Precision | str,
    **options: Any,
) -> Report:
    """`jaxref.check` as an assertion.

    Args:
        model: From `jaxref.load`, or a `Reference`.
        tokens: The ids that the engine read, [time].
        logits: The engine's logits or log-probabilities, [rows, vocab].
        layers: Its residual stream after each block, [layers, rows, width].
        precision: The type that it computes in, such as "bf16".
        **options: The other keywords of `jaxref.check`.

    Returns:
        The report, if rounding explains the difference.

    Raises:
        AssertionError: It does not, or too little could be judged. The message is the report.

    Examples:
        >>> jaxref.testing.assert_matches(model, tokens, engine.logits(tokens), precision="bf16")
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    report = check(model, tokens, logits, layers, precision=precision, **options)
    _require_pass("engine", report)
    return report


def assert_function_matches(
    function: Callable[..., Any],
    operands: Mapping[str, Any],
    results: Mapping[str, Any],
    *,
    precision: str,
    **options: Any,
) -> FunctionReport:
    """`jaxref.check_function` as an assertion.

    Args:
        function: What the kernel should compute, written in JAX.
        operands: The arrays that the kernel was given, by the names of the function's arguments.
        results: What the kernel gave, by name, such as "output".
        precision: The type that it computes in, such as "bf16".
        **options: The other keywords of `jaxref.check_function`.

    Returns:
        The report, if rounding explains the difference.

    Raises:
        AssertionError: It does not. The message is the report.

    Examples:
        >>> jaxref.testing.assert_function_matches(jax.nn.softmax, {"x": x}, {"output": kernel(x)}, precision="bf16")
    """
    __tracebackhide__ = True
    report = check_function(function, operands, results, precision=precision, **options)
    _require_pass("kernel", report)
    return report


def _require_pass(what: str, report: Report | FunctionReport) -> None:
    __tracebackhide__ = True
    if report.verdict != "rounding":
        failure = "does not match" if report.verdict == "fault" else "was not shown to match"
        raise AssertionError(f"the {what} {failure} the reference\n{report}")
