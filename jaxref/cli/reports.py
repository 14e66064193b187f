"""What several commands show."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxref.boundary.figures import plus_or_minus
from jaxref.cli.output import progress, say_wrapped, warn

if TYPE_CHECKING:
    from jaxref.corpus.windows import Window, Windowing

LISTED = 3
RECORDS_IN_WORDS = {
    "text": "texts",
    "choices": "questions with choices",
    "prompt": "prompts with answers",
    "messages": "conversations",
    "alpaca": "instructions with outputs",
    "ids": "token ids",
}


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def with_error(result: Mapping[str, Any], key: str) -> str:
    return "" if math.isnan(result[key]) else plus_or_minus(result[key], result[f"{key}_stderr"])


def protocol_of(result: Mapping[str, Any]) -> str:
    whose = "" if result["protocol"] == "windows" else "{protocol}'s ".format(**result)
    bos = "no BOS" if result["bos"] is None else "BOS {bos_rule}".format(**result)
    return f"{whose}windows of {result['window']} tokens, stride {result['stride']}, {bos}"


def model_of(result: Mapping[str, Any]) -> str:
    roundings = [f"{name} {result[name]}" for name in ("activations", "kv", "state") if result[name] != "exact"]
    added = [f"{name} {result[name]}" for name in ("skill", "adapter") if result[name]]
    changes = [f"{key} set to {json.dumps(value)}" for key, value in result["overrides"].items()]
    changes += [f"{key} ignored" for key in result["ignored_keys"]]
    return ", ".join(["{model} ({family})".format(**result), *added, *changes, *roundings])


def files_of(result: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Rows that say how the files were read, those read alike together. Plain text alone needs none."""
    names: dict[str, list[str]] = {}
    for account in result["files"]:
        held = " and ".join(RECORDS_IN_WORDS[kind] for kind in account.get("records") or ())
        how = account["format"] + (f" of {held}" if held else "")
        columns = f", from {', '.join(map(repr, account['columns']))}" if account.get("columns") else ""
        names.setdefault(how + columns, []).append(account["file"])
    if names.keys() <= {"text", "npy"}:
        return []
    return [
        ("read", f"{each[0] if len(each) == 1 else counted(len(each), 'file')}: {how}") for how, each in names.items()
    ]


def finiteness(out: Path, counts: Mapping[str, int]) -> dict[str, Any]:
    """Warns if a file holds values that are not finite, and gives the keys that say so in JSON."""
    if counts:
        listed = [f"{count} in {name}" for name, count in counts.items()]
        rest = f", and more in {counted(len(listed) - LISTED, 'other')}" if len(listed) > LISTED else ""
        warn(f"{out} holds values that are not finite (NaN or infinity): {', '.join(listed[:LISTED])}{rest}")
    return {"finite": not counts, "non_finite": dict(counts)}


def show_notes(of_model: Sequence[str], as_json: bool, every: Iterable[str] = (), *, aside: bool = False) -> None:
    """The notes on a model are part of a result. The rest of `every` note are warnings."""
    for note in () if as_json else of_model:
        say_wrapped(f"note: {note}", aside=aside)
    for note in every:
        if note not in of_model:
            warn(note)


def hardware_of(result: Mapping[str, Any]) -> str:
    parts = ["{dtype} on {device}".format(**result)]
    parts += [counted(result[f"{noun}s"], noun) for noun in ("device", "host") if result[f"{noun}s"] > 1]
    return ", ".join(parts + ["weights sharded"] * result["shard_weights"])


@contextlib.contextmanager
def window_progress(windowing: "Windowing", text_bytes: int | None) -> Iterator[Callable[["Window"], None]]:
    """Counts bytes where the text's size is known, and otherwise windows."""
    if windowing.max_windows or text_bytes is None:
        with progress("windows", windowing.max_windows) as advance:
            yield lambda window: advance(1)
        return
    with progress("bytes", text_bytes) as advance:
        yield lambda window: advance(0 if window.sizes is None else int(window.sizes.mean() * windowing.step))
