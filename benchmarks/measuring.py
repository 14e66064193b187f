"""Starts contestants, and times them in turns, so that a machine whose speed drifts treats them alike."""

import contextlib
import json
import os
import select
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from benchmarks.figures import ROOT


class GaveUp(Exception):
    pass


class Contestant:
    def __init__(self, name: str, folder: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.contestants", name, str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            start_new_session=True,  # so that its compilers end with it
            env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},  # the two share one GPU
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def do(self, work: str, batch: int = 1, length: int = 1, limit: float | None = None) -> dict:
        print(work, batch, length, file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], limit)[0]:
            raise GaveUp(f"not compiled in {limit:.0f} s")
        if not (answer := self._process.stdout.readline()):
            raise GaveUp(f"failed during {work}")
        return json.loads(answer)


def in_turns(rounds: int, *timers: Callable[[], float]) -> list[float]:
    """The median of each timer. They have been warmed up already."""
    return [
        statistics.median(times) for times in zip(*([timer() for timer in timers] for _ in range(rounds)), strict=True)
    ]


def whole_process(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL, cwd=ROOT)
    return time.perf_counter() - start
