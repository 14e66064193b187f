"""A report as one HTML page that loads nothing and runs no script."""

import math
from collections.abc import Sequence
from html import escape

from jaxref.diagnosis.reports.forward import Report, StageScores

# Error over floor: a clean run is blue, the limits fall in the yellows, and a plain fault is red.
COLOURS = ((0.5, "#eef3f8"), (1.0, "#c3d9ec"), (1.5, "#92bddd"), (2.5, "#fde9a2"), (4, "#fdbe62"), (10, "#f0773c"),
           (100, "#cc2f27"), (math.inf, "#6d0a1c"))  # fmt: skip
COLUMNS = 64  # positions in one band of the map
HOW_TO_READ = (
    "Each cell is the engine's error at one token, as a multiple of the error that rounding alone would make. "
    "Blue is what a sound engine shows. A faulty row's name is red. Point at a cell for its value."
)
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; max-width: 1180px; padding: 0 1em; color: #1c2430;
       background: #fff }
h1 { font-size: 1.5em; margin-bottom: 0 } h2 { font-size: 1.1em; margin-top: 2em } h3 { font-size: 1em }
.fault { color: #b3221b } .rounding { color: #17663a } .inconclusive { color: #8a5a00 }
.quiet { color: #5a6675; overflow-wrap: anywhere }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .3em 1.2em } dt { color: #5a6675 }
dd { margin: 0; overflow-wrap: anywhere }
.band { overflow-x: auto; margin-bottom: 1.5em } table { border-spacing: 1px; font-size: 11px }
td { width: 14px; min-width: 14px; max-width: 14px; height: 14px; line-height: 14px; padding: 0; text-align: center }
th { font-weight: normal; text-align: right; padding: 0 .6em 0 0; white-space: nowrap; min-width: 6em; line-height: 1 }
th.fault { font-weight: bold } .numbers td { text-align: left; color: #5a6675; white-space: nowrap }
.tokens td { vertical-align: top }
.tokens span { writing-mode: vertical-rl; white-space: pre; max-height: 9em; overflow: hidden; font-family: monospace }
.key { display: inline-block; width: 1em; height: 1em; margin: 0 .3em -.15em .9em }
""" + "".join(f".c{number} {{ background: {colour} }}" for number, (_, colour) in enumerate(COLOURS))


def as_html(report: Report, sequences: Sequence[tuple[str, Report, Sequence[str]]], title: str) -> str:
    """Each of the `sequences` has a heading, which may be empty, its own report, and its tokens as they are shown."""
    verdict, *details = report.verdict_rows()
    findings = [verdict, *report.cause_rows(), *details]
    rows = "".join(f"<dt>{escape(label)}<dd>{escape(text)}" for label, text in findings)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>jaxref check: {report.verdict}</title><style>{STYLE}</style>",
        f'<h1>jaxref check: <span class="{report.verdict}">{report.verdict}</span></h1>',
        f'<p class="quiet">{escape(title)}</p><dl>{rows}</dl>',
    ]
    if mapped := [each for each in sequences if each[1].stages]:
        keys = [f"up to {bound:g}" if bound < math.inf else "more" for bound, _ in COLOURS]
        legend = "".join(f'<span class="key c{number}"></span>{key}' for number, key in enumerate(keys))
        rerouted = " A dot marks a token that the engine sent to other experts." * bool(report.routing_calls)
        key = f'<p class="quiet">{HOW_TO_READ}{rerouted}<br>{legend}</p>'
        parts.append(f"<h2>Where the error is</h2>{key}")
    for heading, own, labels in mapped:
        parts += [f"<h3>{escape(heading)}</h3>"] * bool(heading)
        positions = range(min(stage.first_position for stage in own.stages), len(labels))
        parts += [_band(own, labels, positions[at : at + COLUMNS]) for at in range(0, len(positions), COLUMNS)]
    return "\n".join([*parts, "</html>"])


def _band(report: Report, labels: Sequence[str], positions: range) -> str:
    numbers = "".join(f"<td>{position if position % 8 == 0 or len(positions) < 8 else ''}" for position in positions)
    tokens = "".join(f"<td><span>{escape(labels[position])}</span>" for position in positions)
    stages = "\n".join(_row(report, stage, positions) for stage in report.stages)
    return (
        f'<div class="band"><table><tr class="numbers"><th>position{numbers}\n{stages}\n'
        f'<tr class="tokens"><th>{tokens}</table></div>'
    )


def _row(report: Report, stage: StageScores, positions: range) -> str:
    rerouted = {call.position for call in report.routing_calls if stage.name in ("logits", f"layer {call.layer}")}

    def cell(position: int) -> str:
        if not 0 <= position - stage.first_position < len(stage.scores):
            return "<td>"
        if (score := stage.scores[position - stage.first_position]) is None:
            return "<td>"
        shade = next(number for number, (bound, _) in enumerate(COLOURS) if score <= bound)
        dot = "•" if position in rerouted else ""
        return f'<td class="c{shade}" title="{stage.name}, position {position}: {score:g}">{dot}'

    return f'<tr><th class="{"fault" * stage.faulty}">{stage.name}{"".join(map(cell, positions))}'
