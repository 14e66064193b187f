"""`jaxref grads`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from jaxref.boundary.writing import require_suffix, writable
from jaxref.cli import options, reports
from jaxref.cli.output import print_json, progress, say_wrapped
from jaxref.cli.process import computing
from jaxref.hooks.modes import EXACT


@dataclass(frozen=True)
class Flags(options.ModelFlags):
    cache_budget: Annotated[
        str | None,
        Option("--cache-budget", metavar="SIZE", help="Activations to keep; blocks past it are computed twice."),
    ] = None


def command(
    named: Flags,
    text: options.TextArgument,
    out: Annotated[Path, Option("--out", metavar="FILE", help="The .safetensors or .npz file for the gradients.")],
    only: Annotated[
        list[str] | None,
        Option("--only", metavar="PATTERN", help="Only tensors whose whole name matches. May be repeated."),
    ] = None,
    encoding: options.EncodingOption = None,
    raw: options.RawOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Write the float64 gradients of a text's mean next-token loss.

    \b
    Example:
      jaxref grads HuggingFaceTB/SmolLM2-135M-Instruct text.txt --out grads.safetensors --only '*.q_proj.weight'
    """
    writable(out)
    with computing():
        import numpy as np

        from jaxref.corpus.files import read_text
        from jaxref.diagnosis.dumps.writing import SUFFIXES, non_finite, write_gradients
        from jaxref.gradients import loss_and_grads
        from jaxref.running.devices import choose_dtype
        from jaxref.running.provenance import describe, model_notes

        named.protect([out], texts=[text])
        require_suffix(out, *SUFFIXES)
        dtype = choose_dtype("float64")
        document = read_text(text, encoding, raw=raw)
        executor, encoder = named.open()
        tokens, loaded = encoder.sequence(document), executor.in_memory()
        with progress("forward and backward", 2 * executor.spec.layers) as advance:
            loss, tensors = loss_and_grads(
                loaded, tokens, only or "*", budget=named.cache_budget, on_block=lambda: advance(1)
            )
        write_gradients(out, tensors, loss, encoder.bos_of(document), encoder.origin.changes())
        finiteness = reports.finiteness(out, non_finite({"loss": np.array(loss)} | tensors))
        if as_json:
            result = {"out": str(out), "loss": loss, "tokens": len(tokens), "tensors": list(tensors)}
            result |= finiteness | {"bos": encoder.bos_of(document), "normalised": document.normalised}
            print_json(result | describe(executor, EXACT, dtype))
        else:
            count = reports.counted(len(tensors), "gradient")
            say_wrapped(f"wrote {out}: {count}. The mean loss over {len(tokens)} tokens is {loss:.15g}")
        reports.show_notes(model_notes(executor.weights, EXACT), as_json)
