"""`jaxref-bake`: parsing and printing only."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxref.cli import options, reports
from jaxref.cli.output import in_bytes, print_json, print_table, say, say_wrapped
from jaxref.cli.process import Command, computing, new_app, run
from jaxref.corpus.protocols import Format
from jaxref_training.settings import LARGEST, BakeSettings, flag


def command(
    model: options.ModelArgument,
    corpus: Annotated[list[str], Argument(metavar="CORPUS...", help=options.CORPUS_HELP)],
    out: Annotated[str, Option("--out", metavar="DIR", help="The bake's folder. The same command resumes in it.")],
    eval: Annotated[
        list[str] | None,
        Option("--eval", metavar="TEXT", help="Score this text before and after. May be repeated."),
    ] = None,
    config: Annotated[
        Path | None, Option("--config", metavar="FILE.toml", help="Settings, named as the flags. A flag wins.")
    ] = None,
    overrides: options.SetOption = None,
    ignore_keys: options.IgnoreKeyOption = None,
    tokenizer: options.TokenizerOption = None,
    bos: options.BosOption = None,
    format: options.FormatOption = Format.AUTO,
    field: options.FieldOption = None,
    prompt_field: options.PromptFieldOption = None,
    answer_field: options.AnswerFieldOption = None,
    messages_field: options.MessagesFieldOption = None,
    encoding: options.EncodingOption = None,
    as_json: options.JsonOption = False,
    **settings: Any,
) -> None:
    """Specialise a model on a corpus, and write it for other engines.

    By default it trains adapters, while it rehearses text that the base wrote, so that it forgets little. Choose
    --recipe prune for a smaller model. Training weights or adapters is called the polish.

    \b
    Example:
      jaxref-bake HuggingFaceTB/SmolLM2-135M-Instruct corpus.txt --out baked --dtype float32 --eval other.txt
    """
    BakeSettings.of(settings, config)  # a mistake is named before JAX is imported
    with computing():
        from jaxref_training.baking import bake

        reading: dict[str, Any] = {"tokenizer": tokenizer, "encoding": encoding, "bos": bos, "format": format}
        reading |= {"field": field, "prompt_field": prompt_field}
        reading |= {"answer_field": answer_field, "messages_field": messages_field}
        reading |= {"overrides": options.overrides_of(overrides), "ignore_keys": ignore_keys or ()}
        report = bake(model, corpus, out, eval=eval or (), config=config, progress=True, **reading, **settings)
        print_json(report) if as_json else _print_report(report, out)


def _print_report(report: dict[str, Any], out: str) -> None:
    def figure(figures: dict[str, Any], name: str) -> str:
        return "not finite" if figures[name] is None else reports.with_error(figures, name)

    def change(before: int, after: int, shown: Callable[[int], str]) -> str:
        if before == after:
            return f"{shown(before)}, unchanged"
        return f"{shown(before)} before, {shown(after)} after, {after / before - 1:+.1%}"

    def answers(name: str, found: dict[str, Any] | None) -> Iterator[tuple[str, str]]:
        for key in ("exact_match", "token_accuracy") if found else ():
            shares = (f"{share:.1%} {when}" for when, share in (found or {})[key].items() if share is not None)
            yield f"{name}, {key.replace('_', ' ')}", ", ".join(shares)

    sizes, counts, sample = report["bytes"], report["parameters"], report["sample"] or {}
    rows: list[tuple[Any, str]] = [*reports.files_of(report)]
    for name in ("base", *report["phases"], "written"):
        rows.append((f"held-out, {name}", f"perplexity {figure(report, name)}"))
    rows += answers("held-out", report["answers"])
    for each in (report["other_text"], *report["eval"]):
        before, after, ratio = (figure(each, name) for name in ("before", "after", "ratio"))
        rows.append((each["text"], f"perplexity {before} before, {after} after, ratio {ratio}"))
        rows += answers(each["text"], each["answers"])
    if report["masked"] or report["pruned"]:
        rows.append(("neurons", f"{report['masked']:.1%} masked, {report['pruned']:.1%} removed"))
    rows.append(("parameters", change(counts["base"], counts["model"], "{:,}".format)))
    rows.append(("tensors", change(sizes["base_tensors"], sizes["model_tensors"], in_bytes)))
    rows += [(Path(out) / name, in_bytes(sizes[name])) for name in ("model", "skill")]
    if (adapter := Path(out) / "adapter").is_dir():
        rows.append((adapter, "the same skill as a PEFT LoRA"))
    rows += [(f"sample, {name}", "not finite" if text is None else text) for name, text in sample.items()]
    print_table(rows)
    say()
    for line in (report["verdict"], *report["notes"]):
        say_wrapped(line, indent=0)


def _option(setting: Field) -> inspect.Parameter:
    """Its default is None, so that a flag that is absent leaves the setting to the TOML file."""
    name, kind, own = flag(setting.name), setting.metadata["rule"].type, setting.metadata["own"]
    others = (f"{recipe}: {'all' if value == LARGEST else value}" for recipe, value in own.items())
    default = "; ".join(["by the corpus" if setting.default is None else str(setting.default), *others])
    described = f"{setting.metadata['help']}  [default: {default}]"
    if kind is bool:
        option = Option(f"{name}/--no-{name[2:]}", help=described, show_default=False)
    else:
        option = Option(name, metavar={int: "N", float: "X", str: "NAME"}[kind], help=described)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


*_own, _ = inspect.signature(command).parameters.values()
command.__signature__ = inspect.Signature([*_own, *map(_option, fields(BakeSettings))])  # type: ignore[attr-defined]
app = new_app()
app.command(cls=Command, no_args_is_help=True)(options.with_product(command))


def main() -> None:
    run(app, "jaxref-bake")
