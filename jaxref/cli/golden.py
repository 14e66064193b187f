"""`jaxref golden`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from jaxref.boundary.writing import writable
from jaxref.cli import options, reports
from jaxref.cli.output import print_json, progress, say_wrapped
from jaxref.cli.process import computing
from jaxref.cli.prompt import LengthOption, SeedOption, warn_of_idle
from jaxref.diagnosis.precisions import Precision, Profile
from jaxref.errors import InputError
from jaxref.hooks.modes import EXACT, Arithmetic


def command(
    named: options.ModelFlags,
    precision: Annotated[Precision, Option("--precision", help="What the engine computes in.")],
    out: Annotated[Path, Option("--out", metavar="FILE", help="The .safetensors file to write.")],
    layers: Annotated[bool, Option("--layers", help="Add the residual stream after each block.")] = False,
    length: LengthOption = None,
    seed: SeedOption = 0,
    arithmetic: Arithmetic = EXACT,
    as_json: options.JsonOption = False,
) -> None:
    """Write tokens, their exact logits, and how far an engine may be from those, for a test that has no Python.

    An engine passes if, in each row, the root mean square of (its logits - logits) / floor is within the limit.

    \b
    Example:
      jaxref golden twin --precision bf16 --out golden.safetensors
    """
    writable(out)
    with computing():
        from jaxref.diagnosis.golden.making import golden_of
        from jaxref.running.provenance import describe, model_notes

        named.protect([out])
        if out.suffix.lower() != ".safetensors":
            raise InputError(f"a golden file is safetensors, so give --out that suffix, and not {out.name}")
        (executor, encoder), profile = named.open(), Profile.of(precision, arithmetic)
        with progress("forward passes", None) as advance:
            golden = golden_of(
                executor, profile, layers=layers, length=length, bos=encoder.bos, seed=seed, on_run=advance
            )
        golden.write(out, profile, encoder.origin.changes())
        time = len(golden.arrays["tokens"])
        if as_json:
            result = {"out": str(out), "tokens": time, "precision": precision, "bos": encoder.bos}
            figures = {name: value for name, value in vars(golden).items() if name != "arrays"}
            print_json(result | figures | describe(executor, arithmetic))
        else:
            ties = f" The limits of {golden.near_ties} positions allow for near ties between experts."
            say_wrapped(
                f"wrote {out}: {time} tokens. A bug fails it if it moves the logits by {golden.smallest_fault:.2g} "
                f"(root mean square) at most positions.{ties * bool(golden.near_ties)}"
            )
            warn_of_idle(golden.not_exercised)
        reports.show_notes(model_notes(executor.weights, arithmetic), as_json)
