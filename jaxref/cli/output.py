"""Results go to standard output, progress to standard error. Whatever comes from a file or a model prints as text."""

import contextlib
import math
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from jaxref.boundary.writing import as_json, writing

if TYPE_CHECKING:
    from jaxref.spec import Spec

# Control characters but for tab and newline, and the marks that reorder a line.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
NARROWEST = 24  # columns; wrapping into fewer reads worse than the terminal's own


def printable(text: str) -> str:
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def say(text: str = "", end: str = "\n", *, aside: bool = False) -> None:
    if aside:
        print(printable(text), end=end, flush=True, file=sys.stderr)
    else:
        _print(printable(text) + end)


def say_wrapped(text: str, indent: int = 2, *, aside: bool = False) -> None:
    """Lines after a line's first are indented by so much more."""
    for line in printable(text).split("\n"):
        own = len(line) - len(line.lstrip(" "))
        first, *rest = _wrapped(line[own:], own + indent, sys.stderr if aside else sys.stdout)
        say("\n".join([" " * own + first, *rest]), aside=aside)


def warn(text: str) -> None:
    say_wrapped(f"warning: {text}", aside=True)


def _wrapped(text: str, indent: int, stream: TextIO) -> list[str]:
    """Lines that fit a terminal after `indent` columns, which all but the first bring with them.

    A pipe gets the text as one line, for the sake of grep.
    """
    room = shutil.get_terminal_size().columns - indent
    if not stream.isatty() or room < NARROWEST:
        return [text]
    first, *rest = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False) or [""]
    return [first, *(" " * indent + line for line in rest)]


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
    """In a terminal, the last column is wrapped."""
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for *leading, last in cells:
        start = "".join(cell.ljust(width + 2) for cell, width in zip(leading, widths, strict=False))
        say((start + "\n".join(_wrapped(last, len(start), sys.stdout))).rstrip())


def print_written(folder: Path, spec: "Spec", as_json: bool) -> None:
    size = sum(file.stat().st_size for file in folder.expanduser().rglob("*") if file.is_file())
    if as_json:
        print_json({"out": str(folder), "bytes": size, "family": spec.family, "layers": spec.layers})
    else:
        say_wrapped(f"{spec}\n\nwrote {in_bytes(size)} to {folder}")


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
