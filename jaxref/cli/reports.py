"""What `eval` and `compare` both show."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jaxref.cli.output import progress

if TYPE_CHECKING:
    from jaxref.evaluation.windows import Window, Windowing


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def with_error(result: Mapping[str, Any], key: str, digits: int) -> str:
    value, error = result[key], result[f"{key}_stderr"]
    return "" if math.isnan(value) else f"{value:.{digits}g}" + ("" if math.isnan(error) else f" +- {error:.2g}")


def protocol_of(result: Mapping[str, Any]) -> str:
    return "{protocol}: window {window}, stride {stride}, BOS {bos_rule}".format(**result)


def model_of(result: Mapping[str, Any]) -> str:
    roundings = [f"{name} {result[name]}" for name in ("activations", "kv", "state") if result[name] != "exact"]
    skill = [f"skill {result['skill']}"] if result["skill"] else []
    return ", ".join(["{model} ({family})".format(**result), *skill, *roundings])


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
