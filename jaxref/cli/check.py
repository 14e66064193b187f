"""`jaxref check`."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from jaxref.boundary.writing import atomically, require_suffix, writable
from jaxref.cli import options
from jaxref.cli.output import print_json, printable, progress, say
from jaxref.cli.process import STATUS_OF_VERDICT, computing
from jaxref.diagnosis.precisions import Precision
from jaxref.diagnosis.reports.parts import as_text
from jaxref.errors import InputError
from jaxref.hooks.modes import EXACT, Arithmetic


@dataclass(frozen=True)
class CheckFlags(options.ModelFlags):
    bos: Annotated[
        bool | None,
        Option("--bos/--no-bos", help="Whether BOS opened a base file's windows.  [default: as the tokenizer does]"),
    ] = None
    mmproj: Annotated[
        str | None, Option("--mmproj", metavar="FILE", help="A GGUF model's vision tower.  [default: one beside it]")
    ] = None

    def open(self, devices: Any = None, **opening: Any) -> Any:
        return super().open(devices, mmproj=self.mmproj, **opening)


@dataclass(frozen=True)
class ServerFlags:
    server: Annotated[
        str | None,
        Option("--server", metavar="URL", help="Ask this server, with DUMP as the text. Its key is $JAXREF_API_KEY."),
    ] = None
    served_model: Annotated[
        str | None, Option("--served-model", metavar="NAME", help="The server's name for the model.")
    ] = None
    timeout: Annotated[float, Option("--timeout", metavar="SECONDS", help="To wait for each of its replies.")] = 120.0


@dataclass(frozen=True)
class SamplingFlags:
    temperature: Annotated[
        float | None, Option("--temperature", help="The log-probabilities were taken after this temperature.")
    ] = None
    top_k: Annotated[int | None, Option("--top-k", help="The sampler kept so many tokens.")] = None
    top_p: Annotated[float | None, Option("--top-p", help="The sampler kept this share of the probability.")] = None
    greedy_from: Annotated[
        int | None, Option("--greedy-from", metavar="INDEX", help="The tokens from this one on were chosen greedily.")
    ] = None


def command(
    named: CheckFlags,
    live: ServerFlags,
    sampling: SamplingFlags,
    dumps: Annotated[
        list[str] | None,
        Argument(
            metavar="DUMP...",
            help="The engine's tokens and logits: npz, safetensors, llama.cpp's, JSON Lines or a JSON reply.",
        ),
    ] = None,
    precision: Annotated[
        Precision | None, Option("--precision", help="What the engine computes in. Only a server's may be left out.")
    ] = None,
    arithmetic: Arithmetic = EXACT,
    text: Annotated[
        str | None, Option("--text", metavar="FILE", help="Compare the engine's ids with this text's.")
    ] = None,
    context: Annotated[
        int | None, Option("--context", min=1, help="The engine's context, for LongRope.  [default: the dump's length]")
    ] = None,
    drafter: options.DrafterOption = None,
    no_cause: Annotated[bool, Option("--no-cause", help="Do not look for a fault's cause.")] = False,
    html: Annotated[Path | None, Option("--html", metavar="FILE", help="Also write the report as a page.")] = None,
    encoding: options.EncodingOption = None,
    raw: options.RawOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Tell a bug in an engine from rounding. Exits with 0 for rounding, 1 for a fault, and 3 if inconclusive.

    \b
    Examples:
      jaxref check HuggingFaceTB/SmolLM2-135M-Instruct dump.npz --precision bf16 --html report.html
      jaxref check HuggingFaceTB/SmolLM2-135M-Instruct rollouts.jsonl --precision bf16 --temperature 0.7
      jaxref check model.gguf --server http://127.0.0.1:8080 text.txt
    """
    dump, others = (dumps[0], dumps[1:]) if dumps else (None, [])
    if live.server is not None and (others or (dump is None) == (text is None)):
        raise InputError("--server needs one text file, to make its requests from")
    if (source := dump if live.server is None else live.server) is None:
        raise InputError("give a dump to check, or --server and a text")
    if html is not None:
        writable(html)
    with computing():
        from jaxref.cli.checker import Checker
        from jaxref.corpus.files import read_text
        from jaxref.diagnosis.dumps.json_lines import holds_rollouts
        from jaxref.diagnosis.dumps.reading import dump_paths, holds_drafts
        from jaxref.diagnosis.reports.page import as_html
        from jaxref.diagnosis.servers.connection import Connection
        from jaxref.diagnosis.servers.saved import is_reply

        connection = None if live.server is None else Connection(live.server, live.timeout)
        text, paths = (text or dump) if connection else text, [source, *(dumps or [])[1:]]
        replies = [] if connection else [path for path in paths if is_reply(path) and not holds_rollouts(path)]
        if replies and others:
            raise InputError(f"{replies[0]} is a server's reply: check it alone")
        if (connection or replies) and sampling != SamplingFlags():
            raise InputError(
                "--temperature, --top-k, --top-p and --greedy-from are for dumps: a request states its own"
            )
        dump_files = [*paths, *(str(each) for path in paths for each in dump_paths(path) if each)]
        named.protect([html] if html else [], others=[] if connection else dump_files, texts=[text] if text else [])
        if html is not None:
            require_suffix(html, ".html", ".htm")
        document = None if text is None else read_text(text, encoding, raw=raw)
        drafts = not (connection or replies) and any(map(holds_drafts, paths))
        if drafter is not None and not drafts:
            raise InputError("--drafter needs a dump that has draft_logits, or a drafter's sites")
        may_stop_short = not (connection or replies or drafts) and sampling == SamplingFlags()
        layers = _depth_of_files(named, paths) if may_stop_short else None
        executor, encoder = named.open(layers=layers, drafter=drafts if drafter is None else drafter)
        checker = Checker(executor, encoder, document, precision, arithmetic, context, cause=not no_cause)
        if connection:
            judged = checker.of_server(connection, live.served_model)
        elif replies:
            judged = checker.of_saved_reply(source)
        else:
            judged = checker.of_dumps(paths, vars(sampling), as_json, needs_logits=html is not None)

        report = replace(judged.report, model=named.model, notes=(*judged.report.notes, *checker.notes))
        searcher = judged.check if report.verdict == "fault" and not (no_cause or report.gradients) else None
        if searcher or not as_json:
            say(as_text(report.verdict_rows()), aside=as_json)
        if searcher:
            with progress("looking for a cause: forward passes", None) as advance:
                report = searcher.with_cause(report, advance)
        if as_json:
            print_json(report.as_dict() | checker.stated)
        elif report.cause_rows():
            say(as_text(report.cause_rows()))
        if html is not None:
            parts = [
                (f"Request {n}: {name}", own.report, own.tokens) for n, (name, own) in enumerate(judged.requests, 1)
            ]
            shown = [
                (heading, own, [printable(label).replace("\n", "\\n") for label in encoder.labels(tokens)])
                for heading, own, tokens in parts or [("", report, judged.tokens)]
            ]
            with atomically(html) as partial:
                partial.write_text(as_html(report, shown, printable(f"{source} against {named.model}")), "utf-8")
    raise Exit(STATUS_OF_VERDICT[report.verdict])


def _depth_of_files(named: options.ModelFlags, paths: list[str]) -> int | None:
    """How many of the model's first layers these dumps need. None is all."""
    from jaxref.diagnosis.dumps.depth import depth_of
    from jaxref.diagnosis.dumps.reading import inner_arrays
    from jaxref.loading.opening import spec_of

    spec = functools.cache(lambda: spec_of(named.model, options.overrides_of(named.overrides), named.ignore_keys or ()))
    depths = []
    for path in paths:
        arrays = inner_arrays(path, spec)
        if not arrays or not (depth := depth_of(spec(), arrays, lambda layers: named.open(layers=layers)[0])):
            return None
        depths.append(depth)
    return max(depths)
