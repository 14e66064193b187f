"""What every command does around its work: JAX's settings, and how the process ends."""

import contextlib
import glob
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from jaxref.cli.output import printable, warn
from jaxref.errors import InputError, JaxrefError
from jaxref.running.allocator import allow_tuning

FAULT, BAD_INPUT = 1, 2
STATUS_OF_VERDICT = {"rounding": 0, "fault": FAULT, "inconclusive": 3}
LARGEST_COUNT = 1 << 53  # results repeat the flags, and many readers of JSON round a larger number
OUT_OF_MEMORY = ("RESOURCE_EXHAUSTED", "Out of memory", "array is too big")
LESS_MEMORY = {
    "--window": "a smaller",
    "--chunk": "a smaller",
    "--batch": "a smaller",
    "--polish-layers": "fewer",
    "--cache-budget": "a smaller",
    "--dtype": "float32 as",
    "--shard-weights": "several devices with",
}
FAILURE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.*?)': (.*)", re.DOTALL)


class Command(TyperCommand):
    """Refuses counts that nothing could mean, and says how this command can do with less memory."""

    def invoke(self, ctx: Any) -> Any:
        flags = {parameter.opts[0]: ctx.params.get(parameter.name) for parameter in self.params}
        for flag, value in flags.items():
            if isinstance(value, int) and value > LARGEST_COUNT and flag != "--seed":
                raise InputError(f"{flag} must be at most {LARGEST_COUNT}, not {value}")
        try:
            return super().invoke(ctx)
        except (MemoryError, RuntimeError, ValueError) as error:
            says_so = not isinstance(error, JaxrefError) and any(sign in str(error) for sign in OUT_OF_MEMORY)
            if not says_so and not isinstance(error, MemoryError):
                raise
            ways = [f"{way} {flag}" for flag, way in LESS_MEMORY.items() if flag in flags]
            raise JaxrefError(f"out of memory: try {', or '.join(['a smaller input', *ways])}") from None


def new_app() -> typer.Typer:
    return typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def run(app: typer.Typer, name: str) -> None:
    """Bad input is one message and exit 2. Ctrl-C, a kill and a closed pipe end quietly, after cleaning up."""
    allow_tuning()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status: Any = None
    try:
        app(prog_name=name)
    except SystemExit as end:
        status = end.code
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except (JaxrefError, OSError) as error:
        print(f"{name}: error: {printable(str(error))}", file=sys.stderr)
        status = BAD_INPUT
    jax = sys.modules.get("jax")
    if isinstance(status, int) and status and jax is not None and jax.distributed.is_initialized():
        # JAX would wait at exit for the other hosts, which are dead, or themselves waiting for this one's share.
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """Float64, and compiled programs kept between runs: in the user's cache, or in JAX_COMPILATION_CACHE_DIR."""
    import jax

    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxref" / "programs"
    with contextlib.suppress(OSError):
        if jax.config.values["jax_compilation_cache_dir"] is None:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        with _healing(jax.config.values["jax_compilation_cache_dir"]), jax.enable_x64(True):
            yield
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)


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
