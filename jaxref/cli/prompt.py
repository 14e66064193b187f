"""`jaxref prompt`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from jaxref.boundary.writing import atomically, require_suffix, writable
from jaxref.cli import options
from jaxref.cli.output import print_json, say, warn
from jaxref.cli.process import computing

LengthOption = Annotated[
    int | None, Option("--length", min=1, help="So many tokens.  [default: enough to reach every feature]")
]
SeedOption = Annotated[int, Option("--seed", min=0, help="Another seed gives other ids.")]


def command(
    named: options.ModelFlags,
    out: Annotated[Path | None, Option("--out", metavar="FILE", help="Write the ids to this .npy file.")] = None,
    length: LengthOption = None,
    seed: SeedOption = 0,
    as_json: options.JsonOption = False,
) -> None:
    """Print token ids that reach every feature of a model, such as its window and each of its experts.

    Only a model with experts is run, and needs its weights.

    \b
    Example:
      jaxref prompt HuggingFaceTB/SmolLM2-135M-Instruct --out ids.npy
    """
    if out is not None:
        writable(out)
    with computing():
        import numpy as np

        from jaxref.diagnosis.golden.prompts import reaching_prompt

        if out is not None:
            named.protect([out])
            require_suffix(out, ".npy")
        executor, encoder = named.open(headers_only=True)
        if executor.spec.routers:
            executor, encoder = named.open()
        tokens, idle = reaching_prompt(executor, length, encoder.bos, seed)
        if out is not None:
            with atomically(out) as partial, open(partial, "wb") as file:
                np.save(file, tokens)
        if as_json:
            print_json({"tokens": tokens.tolist(), "not_exercised": idle})
        else:
            say(" ".join(map(str, tokens)) if out is None else f"wrote {out}: {len(tokens)} tokens")
            warn_of_idle(idle)


def warn_of_idle(features: tuple[str, ...]) -> None:
    if features:
        warn(f"not exercised by these ids: {', '.join(features)}. Try a greater --length")
