"""Results go to standard output, progress to standard error. Whatever comes from a file or a model prints as text."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxref.strict_json import as_json
from jaxref.writing import writing

# Control characters but for tab and newline, and the marks that reorder a line.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def say(text: str = "", end: str = "\n", *, aside: bool = False) -> None:
    if aside:
        print(printable(text), end=end, flush=True, file=sys.stderr)
    else:
        _print(printable(text) + end)


def warn(text: str) -> None:
    say(f"warning: {text}", aside=True)


def _print(text: str) -> None:
    with writing("to standard output"):
        try:
            print(text, end="", flush=True)
        except OSError:
            # Python would complain again as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def print_json(result: Mapping[str, Any]) -> None:
    """One object of strict JSON, in which a number that is not finite is null."""
    _print(as_json(result) + "\n")


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def in_bytes(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size:.0f} B"


@contextlib.contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[float], None]]:
    """A bar, if standard error is a terminal. Yields the function that advances it."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(file=sys.stderr)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    hidden = not console.is_terminal
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=hidden) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.advance(task, done)
