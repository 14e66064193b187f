"""For a `model_type` that is not handled, the family that reads the most of its config."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from jaxref.architectures.family import Family
from jaxref.architectures.settings import Reading, listed_keys
from jaxref.errors import JaxrefError

Describe = Callable[[Mapping[str, Any], Reading], None]
ORIGIN = "the config"
SHORTEST_STEM = 4  # the letters that two types must share to count as kin


class Attempt(NamedTuple):
    """The least is the nearest."""

    unnamed: bool  # unless a wrapper's text model is of its type
    fails: bool
    unread: int
    strangeness: int  # less the length of the stem that its type shares with the config's
    unusual: bool  # every family but Llama
    assumed: int  # how many settings it looked for in vain
    model_type: str
    finding: str


def nearest(config: Mapping[str, Any], families: Iterable[Family], describe: Describe) -> str:
    """The advice that ends a refusal."""
    best = min(_attempt(config, family, describe) for family in families)
    keys = ("model_type", "text_config.model_type")[: 1 + isinstance(config.get("text_config"), dict)]
    flags = " ".join(f"--set {key}={best.model_type}" for key in keys)
    return (
        f"the nearest family is {best.model_type}, {best.finding}. Try it with {flags} (in Python, overrides=), "
        "but only if you know that the two compute the same: a config does not show every difference"
    )


def _attempt(config: Mapping[str, Any], family: Family, describe: Describe) -> Attempt:
    kind, reading, problem = family.model_types[0], Reading(), None
    renamed = {**config, "model_type": kind}
    if isinstance(inner := config.get("text_config"), dict):
        renamed["text_config"] = {**inner, "model_type": kind}
    try:
        describe(renamed, reading)
    except JaxrefError as error:
        problem = f"which cannot read it, since {str(error).removeprefix(f'{ORIGIN}: ')}"
    unread = [] if problem else reading.unknown
    finding = problem or (f"which does not read {listed_keys(unread)}" if unread else "which reads all its keys")
    own_types = config["model_type"], str(inner.get("model_type")) if isinstance(inner, dict) else ""
    stem = max(sum(itertools.takewhile(bool, map(operator.eq, kind, own))) for own in own_types)
    assumed = len(reading.used - set(reading.given))
    return Attempt(
        own_types[1] not in family.model_types,
        bool(problem),
        len(unread),
        -stem * (stem >= SHORTEST_STEM),
        kind != "llama",
        assumed,
        kind,
        finding,
    )
