"""`jaxref logits`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from jaxref.cli import options, reports
from jaxref.cli.output import print_json, progress, say
from jaxref.cli.process import computing
from jaxref.hooks.modes import Activations, Arithmetic, KVStorage, StateStorage
from jaxref.writing import writable


def command(
    model: options.ModelArgument,
    text: options.TextArgument,
    out: Annotated[Path, Option("--out", metavar="FILE.npz", help="Where to write tokens and logits.")],
    layers: Annotated[bool, Option("--layers", help="Also write the residual stream after each block.")] = False,
    activations: options.ActivationsOption = Activations.EXACT,
    kv: options.KVOption = KVStorage.EXACT,
    state: options.StateOption = StateStorage.EXACT,
    dtype: options.DtypeOption = None,
    skill: options.SkillOption = None,
    overrides: options.SetOption = None,
    ignore_keys: options.IgnoreKeyOption = None,
    tokenizer: options.TokenizerOption = None,
    bos: options.BosOption = None,
    encoding: options.EncodingOption = None,
    raw: options.RawOption = False,
    cache_budget: options.BudgetOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Write the logits at every position of a text.

    \b
    Example:
      jaxref logits HuggingFaceTB/SmolLM2-135M-Instruct text.txt --out logits.npz --layers
    """
    writable(out)
    with computing():
        from jaxref.diagnosis.dump_writing import compute_dump, non_finite, write_dump
        from jaxref.input_files import protect_inputs
        from jaxref.running.devices import choose_dtype, computing_in
        from jaxref.running.executor import Options
        from jaxref.subject import Subject
        from jaxref.text.files import read_text

        protect_inputs([out], model, tokenizer=tokenizer, skill=skill, texts=[text])
        document, arithmetic = read_text(text, encoding, raw=raw), Arithmetic(activations, kv, state)
        subject = Subject(
            model,
            tokenizer=tokenizer,
            budget=cache_budget,
            skill=skill,
            overrides=options.overrides_of(overrides),
            ignore_keys=ignore_keys,
            bos=bos,
        )
        tokens = subject.sequence(document)
        run = Options(len(tokens), choose_dtype(dtype), arithmetic, residuals=layers)
        with computing_in(run.dtype), progress("computing", len(tokens)) as advance:
            arrays = compute_dump(subject.driver, tokens, run, advance)
        write_dump(out, arrays, subject.changes())
        finiteness = reports.finiteness(out, non_finite(arrays))
        shapes = {name: array.shape for name, array in arrays.items()}
        if as_json:
            result = {"out": str(out), "tokens": len(tokens), "shapes": shapes, "normalised": document.normalised}
            print_json(
                result | finiteness | {"bos": subject.bos_of(document)} | subject.describe(arithmetic, run.dtype)
            )
        else:
            say(f"wrote {out}: " + ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()))
