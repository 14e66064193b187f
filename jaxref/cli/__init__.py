"""The commands: parsing and printing only. Each imports JAX when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from jaxref import __version__
from jaxref.cli import check, compare, eval, generate, grads, inspect, logits
from jaxref.cli.process import new_app, run

app = new_app()
app.command("eval")(eval.command)
app.command("check")(check.command)
app.command("logits")(logits.command)
app.command("generate")(generate.command)
app.command("inspect")(inspect.command)
app.command("grads")(grads.command)
app.command("compare")(compare.command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"jaxref {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """The float64 reference for language models.

    \b
    Example:
      jaxref eval HuggingFaceTB/SmolLM2-135M-Instruct text.txt
    """


def main() -> None:
    run(app, "jaxref", "a shorter text, a smaller --window, --batch or --cache-budget, or --shard-weights")
