"""The commands: parsing and printing only. Each imports JAX when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from jaxref import __version__
from jaxref.cli import check, compare, eval, generate, golden, grads, inspect, logits, prompt, selftest, slice, tiny
from jaxref.cli.options import with_groups, with_product
from jaxref.cli.process import Command, new_app, run

app = new_app()
for module in (eval, check, logits, generate, inspect, grads, compare, tiny, slice, prompt, golden, selftest):
    name, command = module.__name__.rpartition(".")[2], with_groups(module.command)
    app.command(name, cls=Command)(command if module in (inspect, tiny, slice) else with_product(command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"jaxref {__version__}")
        raise typer.Exit


VERSION = typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")


@app.callback()
def _main(version: Annotated[bool, VERSION] = False) -> None:
    """The float64 reference for language models.

    \b
    Example:
      jaxref eval HuggingFaceTB/SmolLM2-135M-Instruct text.txt
    """


def main() -> None:
    run(app, "jaxref")
