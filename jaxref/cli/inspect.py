"""`jaxref inspect`."""

from typing import Annotated, Any

from typer import Option

from jaxref.cli import options
from jaxref.cli.output import in_bytes, print_json, print_table, say, say_wrapped
from jaxref.cli.process import computing
from jaxref.corpus.protocols import DEFAULT_WINDOW


def command(
    model: options.ModelArgument,
    window: Annotated[
        int, Option("--window", min=1, help="The length of the run that memory is counted for.")
    ] = DEFAULT_WINDOW,
    tensors: Annotated[bool, Option("--tensors", help="List every tensor.")] = False,
    sites: Annotated[bool, Option("--sites", help="List every value that can be captured or hooked.")] = False,
    layout: Annotated[bool, Option("--layout", help="Explain fused tensors, rope's pairs and the gains.")] = False,
    skill: options.SkillOption = None,
    adapter: options.AdapterOption = None,
    assignments: options.SetOption = None,
    ignore_keys: options.IgnoreKeyOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Describe a model, without reading its weights. A config alone is enough.

    \b
    Example:
      jaxref inspect HuggingFaceTB/SmolLM2-135M-Instruct --tensors
    """
    with computing():
        from jaxref import pure
        from jaxref.loading.conventions import conventions
        from jaxref.loading.implied import open_or_imply
        from jaxref.loading.opening import open_checkpoint
        from jaxref.running.inventory import inventory

        overrides, ignored = options.overrides_of(assignments), ignore_keys or ()
        if skill is None and adapter is None:
            checkpoint = open_or_imply(model, overrides, ignored)
        else:
            checkpoint = open_checkpoint(
                model, headers_only=True, overrides=overrides, ignore_keys=ignored, skill=skill, adapter=adapter
            )
        result: dict[str, Any] = {"model": model, "adapter": checkpoint.origin.adapter, **checkpoint.origin.changes()}
        result |= inventory(checkpoint, window)
        named = pure.sites(checkpoint.spec) if sites else {}
        result |= {"sites": {name: vars(site) for name, site in named.items()}} if sites else {}
        result |= {"layout": conventions(checkpoint.spec, checkpoint.layout)} if layout else {}
        if as_json:
            print_json(result)
            return
        say_wrapped(f"{checkpoint.spec}\n")
        totals = result["types"] | {"all": result | {"tensors": len(result["tensors"])}}
        types = [(kind, of["tensors"], f"{of['parameters']:,}", in_bytes(of["bytes"])) for kind, of in totals.items()]
        print_table([("type", "tensors", "parameters", "size"), *types])
        memory = {name: in_bytes(size) for name, size in result["memory"].items()}
        say(f"\nmemory for {window} tokens in float64")
        print_table(
            [
                ("  weights", memory["weights"], f"or streamed, in as little as {memory['least_budget']}"),
                ("  state", memory["state"], f"{memory['cache_per_token']} of cache a token"),
                ("  activations", memory["activations"], "an estimate"),
                ("  total", memory["total"], "not counting JAX itself"),
            ]
        )
        for note in result["notes"]:
            say_wrapped(f"note: {note}")
        for part in result.get("layout", ()):
            _print_layout(part)
        if sites:
            say()
            print_table((name, repr(site)) for name, site in named.items())
        if tensors:
            say()
            listed = result["tensors"]
            print_table((each["name"], each["type"], list(each["shape"]), in_bytes(each["bytes"])) for each in listed)


def _print_layout(part: dict[str, Any]) -> None:
    from jaxref.spec import as_ranges

    lines = []
    for fused in part["fused"]:
        runs = ", ".join(f"{run['count']} {run['symbol']}" for run in fused["runs"])
        times = f"{fused['repeats']} times over: " * (fused["repeats"] > 1)
        lines.append((fused["tensor"], f"axis {fused['axis']} has {times}{runs}"))
    for rope in part["ropes"]:
        pair = f"i and i + {rope['channels'] // 2}" if rope["pairing"] == "halves" else "2i and 2i + 1"
        turning = f"the {'last' if rope['trailing'] else 'first'} {rope['channels']} channels of {rope['of']}"
        lines.append((rope["site"], f"turns {turning}, of which pair i is {pair}"))
    for name, order in part["head_orders"].items():
        rule = "h // (heads / key heads)" if order == "grouped" else "h mod key heads"
        lines.append((name, f"head h reads key head {rule}"))
    lines += [(name, "is stored minus 1") for name in part["gains_minus_one"]]
    lines += [(name, "is stored as [inputs, outputs]") for name in part["transposed"]]
    if lines:
        say(f"\nlayers {as_ranges(part['layers'])}" if part["layers"] else "\nthe embedding and the head")
        print_table((f"  {name}", text) for name, text in lines)
