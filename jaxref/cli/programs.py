"""Keeps compiled programs between runs."""

import contextlib
import glob
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxref.cli.output import warn

FAILURE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.*?)': (.*)", re.DOTALL)


@contextlib.contextmanager
def keeping_programs() -> Iterator[None]:
    """In the user's cache folder, unless JAX_COMPILATION_CACHE_DIR names another."""
    import jax

    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxref" / "programs"
    with contextlib.suppress(OSError):
        if jax.config.values["jax_compilation_cache_dir"] is None:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with _healing(jax.config.values["jax_compilation_cache_dir"]):
        yield


@contextlib.contextmanager
def _healing(folder: str | None) -> Iterator[None]:
    """JAX warns of an entry that a kill or a full disk cut short, and compiles again, but never replaces the entry.

    Its warning names the function and not the file, so all that function's entries go. JAX then stores the new one.
    It has no other sign of this: `jax_raise_persistent_cache_errors` fails the call, and no event is recorded for it.
    """
    show, reported = warnings.showwarning, False

    def heal(message: Warning | str, *details: Any, **named: Any) -> None:
        nonlocal reported
        if not folder or not (failure := FAILURE.match(str(message))):
            show(message, *details, **named)
        elif (failure[1] == "writing" or not _removed(Path(folder), failure[2])) and not reported:
            reported = True
            warn(f"cannot keep compiled programs in {folder}: {failure[3]}")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", "Error (reading|writing) persistent compilation cache entry")
        warnings.showwarning = heal
        yield


def _removed(folder: Path, function: str) -> bool:
    try:
        entries = list(folder.glob(f"{glob.escape(function)}-*-cache"))
        for entry in entries:
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)
