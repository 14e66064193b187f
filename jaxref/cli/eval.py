"""`jaxref eval`."""

import math
from typing import Annotated, Any

from typer import Option

from jaxref.arithmetic.modes import EXACT, Activations, Arithmetic, KVStorage, StateStorage
from jaxref.cli import options
from jaxref.cli.output import print_json, print_table, progress, say
from jaxref.cli.process import computing
from jaxref.errors import InputError, JaxrefError
from jaxref.evaluation.protocols import DEFAULT_WINDOW, Protocol


def command(
    model: options.ModelArgument,
    text: options.TextArgument,
    window: options.WindowOption = DEFAULT_WINDOW,
    stride: options.StrideOption = None,
    max_windows: options.MaxWindowsOption = None,
    protocol: options.ProtocolOption = Protocol.WINDOWS,
    activations: options.ActivationsOption = Activations.EXACT,
    kv: options.KVOption = KVStorage.EXACT,
    state: options.StateOption = StateStorage.EXACT,
    breakdown: Annotated[bool, Option("--breakdown", help="Score each rounding alone, and all together.")] = False,
    tokenizer: options.TokenizerOption = None,
    encoding: options.EncodingOption = None,
    raw: options.RawOption = False,
    cache_budget: options.BudgetOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Score a text: its mean loss and perplexity.

    \b
    Example:
      jaxref eval HuggingFaceTB/SmolLM2-135M-Instruct text.txt --window 512
    """
    arithmetic = Arithmetic(activations, kv, state)
    if breakdown and arithmetic == EXACT:
        raise InputError("--breakdown needs a rounding to break down: give --activations, --kv or --state")
    with computing():
        from jaxref.evaluation.breakdown import breakdown as costs_of
        from jaxref.evaluation.scoring import perplexity, window_losses
        from jaxref.evaluation.subject import Subject
        from jaxref.evaluation.text import read_text
        from jaxref.evaluation.windows import Windowing
        from jaxref.running.driver import Options

        document = read_text(text, encoding, raw=raw or protocol == Protocol.LLAMA_CPP)
        subject = Subject(model, tokenizer=tokenizer, budget=cache_budget)
        windowing = Windowing(protocol, window, stride, max_windows, subject.bos)
        windows = subject.windows(document, windowing)
        tokens, run = sum(each.scored for each in windows), Options(window, arithmetic=arithmetic)
        with progress("scoring", tokens) as advance:
            if breakdown:
                costs = costs_of(subject.weights.driver, windows, run, advance)
                nll = costs[-1].nll
            else:
                sums = []
                for each, losses in window_losses(subject.weights.driver, windows, run):
                    sums.append(math.fsum(losses))
                    advance(each.scored)
                nll = math.fsum(sums) / tokens
        if not math.isfinite(nll):
            raise JaxrefError("the loss is not finite: the weights hold NaN or infinity, or a rounding overflowed")

        result = {"tokens": tokens, "nll": nll, "perplexity": perplexity(nll), "windows": len(windows)}
        result |= windowing.describe() | {"normalised": document.normalised} | subject.describe(arithmetic)
        if breakdown:
            result["breakdown"] = [
                {
                    "name": cost.name,
                    **vars(cost.arithmetic),
                    "nll": cost.nll,
                    "perplexity": perplexity(cost.nll),
                    "kl": cost.kl,
                }
                for cost in costs
            ]
        (print_json if as_json else _print)(result)


def _print(result: dict[str, Any]) -> None:
    roundings = ", ".join(
        f"{name} {result[name]}" for name in ("activations", "kv", "state") if result[name] != "exact"
    )
    rows = [
        ("perplexity", f"{result['perplexity']:.10g}"),
        ("nll", f"{result['nll']:.15g} nats a token"),
        ("tokens", f"{result['tokens']} scored, in {result['windows']} window{'s' * (result['windows'] != 1)}"),
        ("protocol", "{protocol}: window {window}, stride {stride}, BOS {bos_rule}".format(**result)),
        ("model", "{model} ({family})".format(**result)),
        ("computed", "{dtype} on {device}".format(**result)),
        ("roundings", roundings),
        ("normalised", ", ".join(result["normalised"])),
    ]
    print_table(row for row in rows if row[1])
    if "breakdown" in result:
        say()
        costs = [(cost["name"], f"{cost['perplexity']:.6f}", f"{cost['kl']:.3e}") for cost in result["breakdown"]]
        print_table([("rounding", "perplexity", "KL from exact"), *costs])
