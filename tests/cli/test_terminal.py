"""What the commands print fits a terminal of 80 columns."""

import sys

import pytest

from jaxref.cli.output import print_table, say_wrapped
from jaxref.diagnosis.reports.parts import as_text, listed
from tests.cases import flowing

LONG = "If the engine used BLAS, declare llama.cpp-blas, and if not, llama.cpp-no-blas. " * 3


def test_a_report_keeps_flags_whole_and_its_lists_items_apart():
    lines = as_text([("note", LONG), *listed("results", [LONG, "second"], 2)]).splitlines()
    assert max(map(len, lines)) <= 80 and flowing(" ".join(lines)) == flowing(f"note {LONG} results {LONG} second")
    items = lines[next(number for number, line in enumerate(lines) if line.startswith("results")) + 1 :]
    assert {len(line) - len(line.lstrip()) for line in items[:-1]} == {14} and items[-1] == " " * 12 + "second"


@pytest.mark.parametrize("show", [lambda: print_table([("note", LONG)]), lambda: say_wrapped(f"note  {LONG}")])
def test_a_terminal_gets_wrapped_lines_and_a_pipe_whole_ones(show, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    show()
    piped = capsys.readouterr().out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    show()
    shown = capsys.readouterr().out
    assert piped.count("\n") == 1 and flowing(shown) == flowing(piped)
    assert max(map(len, shown.splitlines())) <= 80 and all(line.startswith(" ") for line in shown.splitlines()[1:])
