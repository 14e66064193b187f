"""`jaxref logits`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from jaxref.boundary.writing import require_suffix, writable
from jaxref.cli import options, reports
from jaxref.cli.output import print_json, progress, say_wrapped
from jaxref.cli.process import computing
from jaxref.hooks.modes import EXACT, Arithmetic


def command(
    named: options.ModelFlags,
    text: options.TextArgument,
    out: Annotated[Path, Option("--out", metavar="FILE", help="The .npz or .safetensors file for tokens and logits.")],
    layers: Annotated[bool, Option("--layers", help="Also write the residual stream after each block.")] = False,
    capture: Annotated[
        list[str] | None,
        Option("--capture", metavar="PATTERN", help="Also write the sites that match. May be repeated."),
    ] = None,
    arithmetic: Arithmetic = EXACT,
    dtype: options.DtypeOption = None,
    encoding: options.EncodingOption = None,
    raw: options.RawOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Write the logits at every position of a text.

    \b
    Example:
      jaxref logits HuggingFaceTB/SmolLM2-135M-Instruct text.txt --out logits.npz --layers
    """
    writable(out)
    with computing():
        from jaxref.corpus.files import read_text
        from jaxref.diagnosis.dumps.writing import SUFFIXES, compute_dump, non_finite, write_dump
        from jaxref.running.devices import choose_dtype, computing_in
        from jaxref.running.options import Options
        from jaxref.running.provenance import describe, model_notes
        from jaxref.running.watching import Watch

        named.protect([out], texts=[text])
        require_suffix(out, *SUFFIXES)
        document, (executor, encoder) = read_text(text, encoding, raw=raw), named.open()
        tokens = encoder.sequence(document)
        chosen, watch = choose_dtype(dtype), Watch.of(executor.spec, capture=capture)
        run = Options(len(tokens), chosen, arithmetic, residuals=layers, watch=watch)
        with computing_in(run.dtype), progress("computing", len(tokens)) as advance:
            arrays = compute_dump(executor, tokens, run, advance)
        write_dump(out, arrays, encoder.origin.changes())
        finiteness = reports.finiteness(out, non_finite(arrays))
        shapes = {name: array.shape for name, array in arrays.items()}
        if as_json:
            result = {"out": str(out), "tokens": len(tokens), "shapes": shapes, "normalised": document.normalised}
            result |= finiteness | {"bos": encoder.bos_of(document)}
            print_json(result | describe(executor, arithmetic, run.dtype))
        else:
            say_wrapped(f"wrote {out}: " + ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()))
        reports.show_notes(model_notes(executor.weights, arithmetic), as_json)
