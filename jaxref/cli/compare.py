"""`jaxref compare`."""

import contextlib
import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxref.boundary.figures import to_within
from jaxref.cli import options, reports
from jaxref.cli.output import print_json, print_table, progress, say, warn
from jaxref.cli.process import computing
from jaxref.corpus.protocols import Format, Protocol
from jaxref.errors import InputError
from jaxref.hooks.modes import Activations, Arithmetic, KVStorage, StateStorage

Keys = list[str] | None


def command(
    a: Annotated[str, Argument(metavar="A", help="The base: a model, or a --kl-divergence-base file.")],
    b: Annotated[str, Argument(metavar="B", help="The model that is held to it. It may be A again.")],
    texts: Annotated[list[str] | None, Argument(metavar="[TEXT]...", help=options.CORPUS_HELP)] = None,
    weights: Annotated[bool, Option("--weights", help="Compare the checkpoints tensor by tensor instead.")] = False,
    window: Annotated[int | None, Option("--window", help="Tokens in a window.  [default: 512]")] = None,
    stride: options.StrideOption = None,
    max_windows: options.MaxWindowsOption = None,
    protocol: Annotated[
        Protocol | None, Option("--protocol", help="How the text is tokenised, cut and scored.  [default: windows]")
    ] = None,
    worst: Annotated[int, Option("--worst", min=0, help="How many of the worst positions or weights to show.")] = 5,
    activations: Annotated[
        options.ActivationsName, options.mode_option("--activations", "B's activations", Activations)
    ] = Activations.EXACT,
    kv: Annotated[options.KVName, options.mode_option("--kv", "B's keys and values", KVStorage)] = KVStorage.EXACT,
    state: Annotated[StateStorage, Option("--state", help="B's recurrent memories.")] = StateStorage.EXACT,
    skill: Annotated[Path | None, Option("--skill", metavar="DIR", help="Add a skill to B.")] = None,
    adapter: Annotated[str | None, Option("--adapter", metavar="NAME", help="Add a PEFT LoRA to B.")] = None,
    a_activations: Annotated[
        options.ActivationsName, options.mode_option("--a-activations", "A's activations", Activations)
    ] = Activations.EXACT,
    a_kv: Annotated[options.KVName, options.mode_option("--a-kv", "A's keys and values", KVStorage)] = KVStorage.EXACT,
    a_state: Annotated[StateStorage, Option("--a-state", help="A's recurrent memories.")] = StateStorage.EXACT,
    a_skill: Annotated[Path | None, Option("--a-skill", metavar="DIR", help="Add a skill to A.")] = None,
    a_adapter: Annotated[str | None, Option("--a-adapter", metavar="NAME", help="Add a PEFT LoRA to A.")] = None,
    overrides: options.SetOption = None,
    ignore_keys: options.IgnoreKeyOption = None,
    a_overrides: Annotated[Keys, Option("--a-set", metavar="KEY=VALUE", help="Change a key of A alone.")] = None,
    b_overrides: Annotated[Keys, Option("--b-set", metavar="KEY=VALUE", help="Change a key of B alone.")] = None,
    a_ignore_keys: Annotated[Keys, Option("--a-ignore-key", metavar="KEY", help="Ignore a key of A alone.")] = None,
    b_ignore_keys: Annotated[Keys, Option("--b-ignore-key", metavar="KEY", help="Ignore a key of B alone.")] = None,
    tokenizer: options.TokenizerOption = None,
    bos: options.BosOption = None,
    format: options.FormatOption = Format.AUTO,
    field: options.FieldOption = None,
    prompt_field: options.PromptFieldOption = None,
    answer_field: options.AnswerFieldOption = None,
    messages_field: options.MessagesFieldOption = None,
    choices_field: options.ChoicesFieldOption = None,
    encoding: options.EncodingOption = None,
    raw: options.RawOption = False,
    cache_budget: options.BudgetOption = None,
    dtype: options.DtypeOption = None,
    batch: options.BatchOption = None,
    devices: options.DevicesOption = None,
    shard_weights: options.ShardOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Measure how far B's predictions lie from A's: KL, top-1 agreement and the perplexity ratio.

    \b
    Examples:
      jaxref compare HuggingFaceTB/SmolLM2-135M-Instruct smollm2-Q4_K_M.gguf text.txt
      jaxref compare model.gguf model.gguf text.txt --kv q8_0
      jaxref compare HuggingFaceTB/SmolLM2-135M-Instruct smollm2-Q4_K_M.gguf --weights
    """
    if weights and texts:
        raise InputError("--weights compares the checkpoints themselves: give it no TEXT")
    with computing():
        from jaxref.comparison.sides import Comparison, Entrant
        from jaxref.corpus.columns import Columns
        from jaxref.corpus.corpus import Corpus
        from jaxref.corpus.formats import ReadOptions
        from jaxref.running.devices import Devices, choose_dtype

        a_modes, b_modes = Arithmetic(a_activations, a_kv, a_state), Arithmetic(activations, kv, state)
        first = Entrant(a, a_skill, a_adapter, a_modes, options.overrides_of(a_overrides), a_ignore_keys or [])
        second = Entrant(b, skill, adapter, b_modes, options.overrides_of(b_overrides), b_ignore_keys or [])
        both, used = options.overrides_of(overrides), Devices(devices, shard_weights)
        pair = Comparison(first, second, both, ignore_keys or [], tokenizer, bos, cache_budget, used)
        if weights:
            with progress("weights", None) as advance:
                result = pair.compare_weights(advance)
            if not math.isfinite(result["max_error"]):
                warn("some differences are not finite: the weights hold NaN or infinity")
            print_json(result | {"notes": pair.notes()}) if as_json else _print_weights(result, worst)
            reports.show_notes(pair.notes(), as_json)
            return
        windowing = pair.windowing(protocol, window, stride, max_windows)
        keeps_bytes = raw or windowing.protocol == Protocol.LLAMA_CPP
        columns = Columns(field, prompt_field, answer_field, messages_field, choices_field)
        corpus = Corpus(texts, ReadOptions(format, columns, encoding, keeps_bytes)) if texts else None
        bar = reports.window_progress(windowing, corpus.plain_bytes() if corpus else None)
        with corpus or contextlib.nullcontext(), bar as step:
            chosen, declared = choose_dtype(dtype), window is not None
            result = pair.compare(corpus, windowing, chosen, declared=declared, worst=worst, batch=batch, advance=step)
        (print_json if as_json else _print)(result)
        reports.show_notes(pair.notes(), as_json, result["notes"])


def _print(result: dict[str, Any]) -> None:
    a, b = result["a"], result["b"]
    clipped = result["clipped_targets"]
    rows = [
        ("kl", f"{reports.with_error(result, 'kl')} nats a token, KL(A || B)"),
        ("  median", result["kl_median"] and reports.with_error(result, "kl_median")),
        ("  99th percentile", result["kl_p99"] and reports.with_error(result, "kl_p99")),
        ("top1", f"{reports.with_error(result, 'top1')} of positions have the same top token"),
        ("perplexity ratio", f"{reports.with_error(result, 'perplexity_ratio')}, B's over A's"),
        ("A", f"{reports.model_of(a) if 'family' in a else a['model']}: perplexity {_perplexity(a)}"),
        ("B", f"{reports.model_of(b)}: perplexity {_perplexity(b)}"),
        ("clipped", clipped and f"{reports.counted(clipped, 'target')} below the base file's range"),
        ("tokens", f"{result['tokens']} scored, in {reports.counted(result['windows'], 'window')}"),
        *reports.files_of(result),
        ("protocol", reports.protocol_of(result)),
        ("computed", reports.hardware_of(b)),
        ("normalised", ", ".join(result["normalised"])),
    ]
    print_table(row for row in rows if row[1])
    if result["worst"]:
        say()
        print_table([("kl", "where they differ most"), *(row for each in result["worst"] for row in _place(each))])


def _perplexity(side: dict[str, Any]) -> str:
    return to_within(side["perplexity"], side["perplexity"] * side["nll_stderr"])


def _place(worst: dict[str, Any]) -> list[tuple[str, str]]:
    file = Path(worst["file"]).name + (f":{worst['line']}" if worst["line"] else "")
    return [
        (f"{worst['kl']:.3e}", f"token {worst['position']} of {file}, after {worst['context']!r}"),
        ("", "A expected {top_a_text!r}, B expected {top_b_text!r}, and the text has {token_text!r}".format(**worst)),
        ("", "A gave that a probability of {probability_a:.3g}, and B {probability_b:.3g}".format(**worst)),
    ]


def _print_weights(result: dict[str, Any], shown: int) -> None:
    def name(side: dict[str, Any] | None) -> str:
        return f"{side['tensors'][0]} {side['type']} {list(side['shape'])}" if side else "missing"

    def both(start: tuple[str, ...], a: str, b: str) -> list[tuple[str, ...]]:
        return [(*start, f"A: {a}"), (*[""] * len(start), f"B: {b}")]

    counts = ("weights", f"{result['compared']} compared, {result['identical']} identical")
    errors = ("relative error", f"{result['relative_error']:.3e}"), ("largest error", f"{result['max_error']:.3e}")
    print_table([counts, *(errors if result["max_error"] else ())])
    differing = [each for each in result["weights"] if each["max_error"] != 0]
    differing.sort(key=lambda each: -math.inf if math.isnan(each["relative_error"]) else -each["relative_error"])
    tables: dict[tuple[str, ...], list[list[tuple[str, ...]]]] = {
        ("relative", "largest", "weights that differ most"): [
            both((f"{each['relative_error']:.3e}", f"{each['max_error']:.3e}"), name(each["a"]), name(each["b"]))
            for each in differing[:shown]
        ],
        ("weights without a match",): [both((), name(each["a"]), name(each["b"])) for each in result["unmatched"]],
        ("setting", "values"): [both((each["name"],), each["a"][:60], each["b"][:60]) for each in result["settings"]],
    }
    for heading, pairs in tables.items():
        if pairs:
            say()
            print_table([heading, *(row for pair in pairs for row in pair)])
