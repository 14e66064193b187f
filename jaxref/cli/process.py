"""What every command does around its work: JAX's settings, and how the process ends."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import typer

from jaxref.cli.output import printable
from jaxref.errors import JaxrefError

FAULT, BAD_INPUT = 1, 2


def new_app() -> typer.Typer:
    return typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def run(app: typer.Typer, name: str, lighter: str) -> None:
    """Bad input is one message and exit 2. Ctrl-C, a kill and a closed pipe end quietly, after cleaning up.

    `lighter` says how to ask for less memory.
    """
    try:
        _run(app, name, lighter)
    except SystemExit as end:
        if isinstance(end.code, int) and end.code:
            _leave_cluster(end.code)
        raise


def _run(app: typer.Typer, name: str, lighter: str) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name=name)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (JaxrefError, OSError, MemoryError, RuntimeError) as error:
        out_of_memory = (
            isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        )
        if isinstance(error, RuntimeError) and not out_of_memory:
            raise
        message = f"out of memory: try {lighter}" if out_of_memory else str(error)
        print(f"{name}: error: {printable(message)}", file=sys.stderr)
        sys.exit(BAD_INPUT)


def _leave_cluster(status: int) -> None:
    """JAX would wait at exit for the other hosts, which are dead, or themselves waiting for this one's share."""
    jax = sys.modules.get("jax")
    if jax is not None and jax.distributed.is_initialized():
        sys.stderr.flush()
        os._exit(status)


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """Float64, and compiled programs kept between runs. JAX_COMPILATION_CACHE_DIR names another folder for them."""
    import jax

    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxref" / "programs"
    with contextlib.suppress(OSError):
        if jax.config.values["jax_compilation_cache_dir"] is None:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        with jax.enable_x64(True):
            yield
    except BrokenPipeError:
        # Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
