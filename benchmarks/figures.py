"""Keeps the measured figures in results.json, and makes the manual's tables from them: `python -m benchmarks.figures`.

The file holds each table by its name, then by machine, then by row. A page shows a table between the lines
`<!-- figures: NAME -->` and `<!-- end of figures -->`.
"""

import json
import os
import platform
import re
import shlex
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS = Path("benchmarks", "results.json")
SHOWN = re.compile(r"(<!-- figures: ([\w -]+) -->\n).*?(<!-- end of figures -->)", re.DOTALL)


def markdown(rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def this_machine() -> str:
    import jax

    if (device := jax.local_devices()[0]).platform != "cpu":
        return device.device_kind
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores of {named[1] if named else platform.processor()}"


def record(name: str, table: list[list[str]], machine: str | None = None, root: Path = ROOT) -> None:
    """Prints a table, whose first row is its header, and saves it.

    A row's first cell names it. It replaces this machine's row of that name, so a benchmark may be run in parts.
    """
    import jax

    import jaxref

    print(markdown(table), flush=True)
    command = shlex.join(["python", *sys.orig_argv[1:]])
    versions = f"jaxref {jaxref.__version__} and jax {jax.__version__}"
    results, (header, *rows) = read(root), table
    saved = results.setdefault(name, {}).setdefault(machine or this_machine(), {})
    for row in rows:
        saved[row[0]] = {"command": command, "versions": versions, "cells": dict(zip(header, row, strict=True))}
    (root / RESULTS).write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
    write_pages(root)


def read(root: Path = ROOT) -> dict:
    return json.loads((root / RESULTS).read_text("utf-8"))


def shown(machine: str, rows: list[dict]) -> str:
    versions: dict[str, dict[str, None]] = {}
    for row in rows:
        versions.setdefault(row["command"], {})[row["versions"]] = None
    runs = [f"`{command}`, with {', or '.join(used)}" for command, used in versions.items()]
    header = list(dict.fromkeys(column for row in rows for column in row["cells"]))
    cells = [[row["cells"].get(column, "") for column in header] for row in rows]
    return f"On {machine} ({'; '.join(runs)}):\n\n{markdown([header, *cells])}\n\n"


def pages(root: Path = ROOT) -> dict[Path, str]:
    return {path: path.read_text("utf-8") for path in [root / "README.md", *sorted(root.glob("docs/**/*.md"))]}


def stale_pages(root: Path = ROOT) -> dict[Path, str]:
    """Each with the text that it should have."""
    results = read(root)

    def filled(found: re.Match[str]) -> str:
        tables = (shown(machine, list(rows.values())) for machine, rows in results[found[2]].items())
        return f"{found[1]}\n{''.join(tables)}{found[3]}"

    return {path: fresh for path, text in pages(root).items() if (fresh := SHOWN.sub(filled, text)) != text}


def write_pages(root: Path = ROOT) -> None:
    for path, text in stale_pages(root).items():
        path.write_text(text, "utf-8")


if __name__ == "__main__":
    write_pages()
