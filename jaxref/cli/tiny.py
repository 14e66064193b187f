"""`jaxref tiny`."""

from typing import Annotated

from typer import Argument, Option

from jaxref.cli import options
from jaxref.cli.output import print_written
from jaxref.cli.process import computing


def command(
    model: Annotated[str, Argument(metavar="MODEL", help="A config.json, a folder or owner/repo.")],
    out: options.NewFolderOption,
    seed: Annotated[int, Option("--seed", min=0, help="Another seed gives other weights.")] = 0,
    drafter: Annotated[
        str | None, Option("--drafter", metavar="NAME", help="Also write this separate drafter's twin, to DIR/drafter.")
    ] = None,
    tokenizer: options.TokenizerOption = None,
    assignments: options.SetOption = None,
    ignore_keys: options.IgnoreKeyOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Write a small random twin of a model, from its config alone.

    The twin has each kind of layer that the model has, and heads of the same size. Its tokens are bytes, unless you
    name a tokenizer.

    \b
    Example:
      jaxref tiny HuggingFaceTB/SmolLM2-135M-Instruct --out twin
    """
    with computing():
        from jaxref.boundary.writing import new_folder
        from jaxref.checkpoint.locate import locate
        from jaxref.loading.byte_tokenizer import byte_vocabulary
        from jaxref.loading.drafters import read_drafters_config
        from jaxref.loading.implied import config_at
        from jaxref.loading.overrides import Overrides
        from jaxref.loading.tokenizer_files import Vocabulary
        from jaxref.loading.twin import write_twin
        from jaxref.reference import load_tokenizer

        changes = Overrides.of(options.overrides_of(assignments), ignore_keys or ())
        with new_folder(out) as folder:
            config = config_at(locate(model), changes)
            vocabulary = Vocabulary.of(load_tokenizer(tokenizer)) if tokenizer else byte_vocabulary()
            own = None if drafter is None else read_drafters_config(locate(drafter))
            spec = write_twin(folder, config, vocabulary, seed, own)
        print_written(out, spec, as_json)
