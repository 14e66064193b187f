"""`jaxref slice`."""

from typing import Annotated

from typer import Option

from jaxref.cli import options
from jaxref.cli.output import print_written
from jaxref.cli.process import computing


def command(
    model: options.ModelArgument,
    layers: Annotated[int, Option("--layers", min=1, metavar="N", help="How many layers to keep.")],
    out: options.NewFolderOption,
    assignments: options.SetOption = None,
    ignore_keys: options.IgnoreKeyOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Write a model's first layers, with its embedding and head, as a checkpoint of their own.

    The tensors keep their bytes and their format. Only they are fetched.

    \b
    Example:
      jaxref slice HuggingFaceTB/SmolLM2-135M-Instruct --layers 2 --out first-layers
    """
    with computing():
        from jaxref.boundary.writing import new_folder
        from jaxref.checkpoint.locate import locate
        from jaxref.loading.overrides import Overrides
        from jaxref.loading.slicing import write_slice

        changes = Overrides.of(options.overrides_of(assignments), ignore_keys or ())
        with new_folder(out) as folder:
            spec = write_slice(folder, locate(model, headers_only=True), layers, changes)
        print_written(out, spec, as_json)
