"""`jaxref eval`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from jaxref.boundary.figures import to_within
from jaxref.boundary.writing import require_suffix, writable
from jaxref.cli import options, reports
from jaxref.cli.output import print_json, print_table, say
from jaxref.cli.process import computing
from jaxref.cli.run_flags import DataFlags, DeviceFlags
from jaxref.corpus.protocols import DEFAULT_WINDOW, Dtype, Protocol
from jaxref.errors import InputError
from jaxref.hooks.modes import EXACT, Arithmetic

AUDITED_WINDOWS = 2
ACCEPTANCE_ROWS = {
    "accepted, greedy": "acceptance_greedy",
    "accepted, sampled": "acceptance_sampled",
    "  with greedy guesses": "acceptance_mixed",
}


def command(
    invocation: Context,
    named: options.ModelFlags,
    texts: Annotated[list[str], Argument(metavar="TEXT...", help=options.CORPUS_HELP)],
    window: options.WindowOption = DEFAULT_WINDOW,
    stride: options.StrideOption = None,
    max_windows: options.MaxWindowsOption = None,
    protocol: options.ProtocolOption = Protocol.WINDOWS,
    out: Annotated[
        Path | None, Option("--out", metavar="DIR", help="Keep a record for each document here, and resume from it.")
    ] = None,
    per_token: Annotated[
        bool, Option("--per-token", help="Write each token's log-probability to tokens.jsonl, in --out.")
    ] = False,
    base_file: Annotated[
        Path | None,
        Option("--kl-divergence-base", metavar="FILE", help="Write log-probabilities as llama-perplexity does."),
    ] = None,
    arithmetic: Arithmetic = EXACT,
    breakdown: Annotated[bool, Option("--breakdown", help="Score each rounding alone, and all together.")] = False,
    generate: Annotated[
        bool, Option("--generate", help="Also answer each record greedily, and count the exact matches.")
    ] = False,
    draft: Annotated[
        bool, Option("--draft", help="Also give the acceptance rate of the model's own draft layers, or of --drafter.")
    ] = False,
    drafter: options.DrafterOption = None,
    *,
    data: DataFlags,
    dtype: options.DtypeOption = None,
    audit: Annotated[
        int | None,
        Option("--audit", min=0, help="Score so many windows again in float64 on the host.  [default: 2 in float32]"),
    ] = None,
    where: DeviceFlags,
    as_json: options.JsonOption = False,
) -> None:
    """Score texts, answers or choices: the mean loss, perplexity, bits per byte and accuracy.

    \b
    Examples:
      jaxref eval HuggingFaceTB/SmolLM2-135M-Instruct text.txt --window 512
      jaxref eval model.gguf corpus/ --field text --out scores/
    """
    if breakdown and arithmetic == EXACT:
        raise InputError("--breakdown needs a rounding to break down: give --activations, --kv or --state")
    if per_token and out is None:
        raise InputError("--per-token writes to a folder: give --out")
    if base_file is not None:
        if protocol != Protocol.LLAMA_CPP:
            raise InputError("--kl-divergence-base holds llama.cpp's windows: add --protocol llama.cpp")
        if breakdown or out is not None:
            raise InputError("--kl-divergence-base is written by one whole run, without --breakdown or --out")
        writable(base_file)
    with computing():
        from jaxref.corpus.corpus import Corpus
        from jaxref.corpus.windows import Windowing
        from jaxref.evaluation.evaluating import evaluate
        from jaxref.evaluation.records import FILES
        from jaxref.running.devices import choose_dtype
        from jaxref.running.options import Options
        from jaxref.running.provenance import model_notes

        corpus = Corpus(texts, data.reading(raw=protocol == Protocol.LLAMA_CPP), skipped=out)
        outputs = [out / name for name in FILES] if out else [base_file] if base_file else []
        named.protect(outputs, texts=corpus.paths)
        if base_file:
            require_suffix(base_file, ".kld")
        with corpus, where.joined():
            declared = getattr(invocation.get_parameter_source("window"), "name", None) != "DEFAULT"
            run = Options(window, choose_dtype(dtype), arithmetic, declared=declared)
            executor, encoder = named.open(devices=where.chosen(), drafter=draft if drafter is None else drafter)
            windowing = Windowing(protocol, window, stride, max_windows, encoder.bos)
            with reports.window_progress(windowing, corpus.plain_bytes()) as advance:
                result = evaluate(
                    corpus,
                    executor,
                    encoder,
                    windowing,
                    run,
                    batch=where.batch,
                    audited=AUDITED_WINDOWS * (run.dtype.name != Dtype.FLOAT64) if audit is None else audit,
                    breakdown=breakdown,
                    base_file=base_file,
                    out=out,
                    per_token=per_token,
                    generate=generate,
                    draft=draft or drafter is not None,
                    advance=advance,
                )
        (print_json if as_json else _print)(result)
        reports.show_notes(model_notes(executor.weights, arithmetic), as_json, result["notes"])


def _print(result: dict[str, Any]) -> None:
    windows, documents = (reports.counted(result[f"{noun}s"], noun) for noun in ("window", "document"))
    audit, asked = result["audit"], result.get("questions")
    rows = [
        ("accuracy", asked and reports.with_error(result, "accuracy")),
        ("  length-normalised", asked and reports.with_error(result, "accuracy_norm")),
        ("questions", asked and f"{asked}, {result['labelled']} with a label"),
        ("exact match", "exact_match" in result and reports.with_error(result, "exact_match")),
        ("token accuracy", "token_accuracy" in result and reports.with_error(result, "token_accuracy")),
        *((label, key in result and reports.with_error(result, key)) for label, key in ACCEPTANCE_ROWS.items()),
        ("perplexity", reports.with_error(result, "perplexity")),
        ("nll", f"{reports.with_error(result, 'nll')} nats a token (the mean loss)"),
        ("bits per byte", reports.with_error(result, "bits_per_byte")),
        ("tokens", f"{result['tokens']} scored, in {windows} of {documents}"),
        ("resumed", result["resumed_windows"] and f"after {reports.counted(result['resumed_windows'], 'window')}"),
        *reports.files_of(result),
        ("protocol", reports.protocol_of(result)),
        ("model", reports.model_of(result)),
        ("computed", reports.hardware_of(result)),
        ("audit", audit and f"nll {audit['difference']:+.2e} from float64 on the host, over {audit['tokens']} tokens"),
        ("normalised", ", ".join(result["normalised"])),
    ]
    print_table(row for row in rows if row[1])
    if "breakdown" in result:
        say()
        error = result["perplexity_stderr"]
        costs = [
            (cost["name"], to_within(cost["perplexity"], error), f"{cost['kl']:.1e}") for cost in result["breakdown"]
        ]
        print_table([("rounding", "perplexity", "KL from exact"), *costs])
