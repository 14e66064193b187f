"""What every command does around its work: JAX's settings, and how the process ends."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

import typer
from typer.core import TyperCommand

from jaxref.cli.output import printable
from jaxref.cli.programs import keeping_programs
from jaxref.errors import InputError, JaxrefError
from jaxref.running.allocator import allow_tuning

FAULT, BAD_INPUT = 1, 2
STATUS_OF_VERDICT = {"rounding": 0, "fault": FAULT, "inconclusive": 3}
LARGEST_COUNT = 1 << 53  # results repeat the flags, and many readers of JSON round a larger number
LESS_MEMORY = {
    "--window": "a smaller",
    "--chunk": "a smaller",
    "--batch": "a smaller",
    "--polish-layers": "fewer",
    "--cache-budget": "a smaller",
    "--dtype": "float32 as",
    "--shard-weights": "several devices with",
}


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
            if not _is_out_of_memory(error):
                raise
            ways = [f"{way} {flag}" for flag, way in LESS_MEMORY.items() if flag in flags]
            raise JaxrefError(f"out of memory: try {', or '.join(['a smaller input', *ways])}") from None


def _is_out_of_memory(error: Exception) -> bool:
    signs = ("RESOURCE_EXHAUSTED", "Out of memory", "array is too big")
    says_so = not isinstance(error, JaxrefError) and any(sign in str(error) for sign in signs)
    return says_so or isinstance(error, MemoryError)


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
    if isinstance(status, int) and status:
        _leave_cluster(status)
    sys.exit(status)


def _leave_cluster(status: int) -> None:
    """JAX would wait at exit for the other hosts, which are dead, or themselves waiting for this one's share."""
    jax = sys.modules.get("jax")
    if jax is not None and jax.distributed.is_initialized():
        sys.stderr.flush()
        os._exit(status)


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """Float64, and compiled programs kept between runs."""
    import jax

    try:
        with keeping_programs(), jax.enable_x64(True):
            yield
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
