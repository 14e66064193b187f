"""A report on one sequence of a packed row gives its positions as the row's, since that is what the caller holds."""

from dataclasses import replace

from jaxref.diagnosis.dumps.dump import PackedRow
from jaxref.diagnosis.reports.forward import Report


def in_its_row(report: Report, packed: PackedRow) -> Report:
    report = replace(moved(report, packed.start), packed_row=packed.number, tokens=len(packed.tokens))
    if not packed.start or report.first_position is None:
        return report
    note = (
        f"The faulty sequence starts at position {packed.start} of its packed row, and an explanation "
        "counts from there. If it passes alone, attention, a memory or a convolution reads the sequence before it."
    )
    if report.mismatch == "another_model":  # which a short sequence that reads the one before it can seem to be of
        report = replace(report, mismatch=None, explanation=None)
    return replace(report, notes=(*report.notes, note))


def moved(report: Report, by: int) -> Report:
    first, bad = report.first_position, report.non_finite
    return replace(
        report,
        first_position=None if first is None else first + by,
        non_finite=bad and replace(bad, position=bad.position + by),
        faults=tuple(replace(each, position=each.position + by) for each in report.faults),
        stages=tuple(replace(each, first_position=each.first_position + by) for each in report.stages),
        routing_calls=tuple(replace(each, position=each.position + by) for each in report.routing_calls),
    )
