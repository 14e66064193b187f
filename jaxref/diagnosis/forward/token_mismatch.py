"""Compares an engine's ids for a text with the tokenizer's."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.reports.parts import TokenMismatch


def with_tokens_compared(
    report: Report, engine: Sequence[int], expected: Sequence[int], label: Callable[[int], str], *, whole: bool = False
) -> Report:
    """Unless the engine's ids are of the `whole` text and nothing else, they may stop early or go on after it."""
    common = min(len(engine), len(expected))
    position = next((at for at in range(common) if engine[at] != expected[at]), common)
    if position == common and not (whole and len(engine) != len(expected)):
        share = "all" if common == len(expected) else f"the first {common} of"
        note = f"The engine's ids are the tokenizer's for {share} the text's {len(expected)} tokens."
        return replace(report, notes=(*report.notes, note))
    found, wanted = (int(ids[position]) if position < len(ids) else None for ids in (engine, expected))
    found_text, wanted_text = (None if token is None else label(token) for token in (found, wanted))
    first = position if report.first_position is None else report.first_position
    mismatch = TokenMismatch(position, found, wanted, found_text, wanted_text, report.verdict)
    return replace(report, verdict="fault", first_position=first, token_mismatch=mismatch)
