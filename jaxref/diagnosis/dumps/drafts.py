"""The drafter's part of a dump: `draft_logits`, and any of its sites. Row i is made from tokens i and i + 1."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.diagnosis.dumps.padding import Padding
from jaxref.diagnosis.dumps.values import as_values
from jaxref.drafter import DRAFTER, steps_of
from jaxref.errors import InputError, UnsupportedError
from jaxref.running.watching import named_sites
from jaxref.spec import Spec

DRAFT_LOGITS, LOGITS = "draft_logits", "logits"


def is_of_a_drafter(name: Any) -> bool:
    return name == DRAFT_LOGITS or str(name).startswith(DRAFTER)


def has_drafts(arrays: Mapping[str, Any]) -> bool:
    sites = arrays.get("sites")
    return any(map(is_of_a_drafter, [*arrays, *(sites if isinstance(sites, Mapping) else ())]))


def taken_out(spec: Spec, arrays: dict[str, Any], padding: Padding) -> dict[str, Any]:
    """Removes them from the arguments of `check`, and gives them by their names in the drafter alone."""
    if not has_drafts(arrays):
        return {}
    (drafter,), sites = steps_of(spec, 1), arrays.pop("sites", {})
    if others := {name: each for name, each in sites.items() if not is_of_a_drafter(name)}:
        arrays["sites"] = others
    drafts = {name.removeprefix(f"{DRAFTER}."): each for name, each in sites.items() if name not in others}
    if DRAFT_LOGITS in arrays and drafts.setdefault(LOGITS, logits := arrays.pop(DRAFT_LOGITS)) is not logits:
        raise InputError(f"give {DRAFT_LOGITS} or the site {DRAFTER}.{LOGITS}, not both")
    judged = list(named_sites(drafter.alone(spec)))
    if unknown := [name for name in drafts if name not in judged[: judged.index(LOGITS) + 1]]:
        raise InputError(
            f"check judges a draft's first step, at the sites from {DRAFTER}.embedding to {DRAFTER}.{LOGITS}, "
            f"and {unknown[0]!r} is not among those"
        )
    if padding.length < 2:
        raise InputError("a draft needs at least 2 tokens")
    if padding.length < padding.time and drafts.keys() - {LOGITS}:
        raise UnsupportedError("a drafter's sites are judged only without padding: leave the padding out")
    return drafts | ({LOGITS: _rows(drafts[LOGITS], padding)} if LOGITS in drafts else {})


def _rows(logits: Any, padding: Padding) -> np.ndarray:
    if len(rows := as_values(DRAFT_LOGITS, logits).array) >= padding.time:
        raise InputError(
            f"{DRAFT_LOGITS} has {len(rows)} rows, but {padding.time} tokens make {padding.time - 1}: row i reads "
            "tokens i and i + 1. Add the token that the last row read, or leave out a row that comes before row 0"
        )
    return replace(padding, stop=padding.stop - 1, time=padding.time - 1).removed(DRAFT_LOGITS, rows)
