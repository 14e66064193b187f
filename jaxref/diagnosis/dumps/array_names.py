"""What each array in a dump's file is, by its name. One that would go unread is refused."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxref.diagnosis.dumps.batches import SETTINGS
from jaxref.diagnosis.dumps.depth import INNER
from jaxref.diagnosis.dumps.drafts import DRAFT_LOGITS
from jaxref.diagnosis.dumps.writing import DUMP_VERSION
from jaxref.errors import InputError, UnsupportedError
from jaxref.hooks.sites import Holds
from jaxref.running.watching import all_sites
from jaxref.spec import Spec

SPELLINGS = {
    "tokens": ("tokens", "input_ids"),
    "logits": ("logits", "log_probs", "logprobs"),
    "layers": ("layers", "hidden_states"),
    "top_ids": ("top_ids",),
    DRAFT_LOGITS: (DRAFT_LOGITS,),
    "attention_mask": ("attention_mask",),
    "positions": ("positions",),
    "position_ids": ("position_ids",),
    "mask": ("mask", "loss_mask", "response_mask", "completion_mask"),
    **{name: (name,) for name in SETTINGS},
}
ROLES = {name: role for role, names in SPELLINGS.items() for name in names}
GROUPS = {"site": "sites", "sites": "sites", "grad": "grads", "grads": "grads", "image": "images"}
NUMBERED_LAYER = re.compile(r"(?:layer|hidden_state)s?[._/]([0-9]{1,6})")
ORIGIN = ("format_version", "overrides", "ignored_keys")  # `jaxref logits` says with these how it made the file
FORWARD = {"logits", "layers", "sites", "greedy_from", DRAFT_LOGITS}
LISTED = 8


def reaches_the_head(names: Iterable[str]) -> bool:
    """Whether a file with these arrays needs the whole model, whatever they hold."""
    roles = {ROLES.get(name) or GROUPS.get(name.partition("/")[0]) for name in names}
    return not roles <= {*INNER, None}


def by_role(
    path: Path, spec: Spec, names: Iterable[str], read: Callable[[str], np.ndarray], *, greedy: bool
) -> dict[str, Any]:
    """The arguments of `as_dumps`, and any `grads`. Tokens are enough if they are known to be `greedy`."""
    names, sites = list(names), all_sites(spec)
    if "format_version" in names:
        if not np.array_equal(version := read("format_version"), DUMP_VERSION):
            raise UnsupportedError(f"{path} has format version {version}: upgrade jaxref")
        # `--capture` writes the model's own windows too, which no engine computes.
        names = [name for name in names if name not in sites or sites[name][1].holds is not Holds.WINDOW]
    places = {name: _place_of(name, spec) for name in names if name not in ORIGIN}
    roles = {place[0] for place in places.values() if place}
    if "tokens" not in roles or not (greedy or roles & {*FORWARD, "grads", "numbered"}):
        role = "logits" if "tokens" in roles else "tokens"
        raise InputError(f"{path} has no array named {role!r}; it has {_listed(names) or 'none'}")
    masks = "grads" in roles or not places.keys().isdisjoint(SPELLINGS["logits"][1:])
    if unread := [name for name, place in places.items() if not place or (place[0] == "mask" and not masks)]:
        raise InputError(
            f"{path} has arrays that would not be judged: {_listed(unread)}. Rename them, or leave them out. A dump "
            f"may hold {', '.join(role for role in SPELLINGS if role != 'mask')}, layers.N, site/NAME, image/NAME, and "
            "grad/NAME with their mask"
        )
    groups, holders = dict[str, dict[Any, np.ndarray]](), dict[Any, str]()
    for name, place in places.items():
        assert place
        array, holder = read(name), holders.setdefault(place, name)
        if (first := groups.setdefault(place[0], {}).setdefault(place[1], array)) is not array and not (
            np.array_equal(first, array)
        ):
            raise InputError(f"{path} has both {holder!r} and {name!r}, and they differ: keep one")
    arrays: dict[str, Any] = {role: group.get(None, group) for role, group in groups.items()}
    if holders.get(("logits", None), "logits") != "logits":
        arrays["log_probs"] = arrays.pop("logits")
    if numbered := arrays.pop("numbered", None):
        if "layers" in arrays:
            raise InputError(f"{path} has both {holders['layers', None]!r} and numbered layers: keep one")
        if gaps := set(range(len(numbered))) - set(numbered):
            raise InputError(f"{path} has numbered layers, but not number {min(gaps)}")
        arrays["layers"] = [numbered[number] for number in range(len(numbered))]
    return arrays


def _place_of(name: str, spec: Spec) -> tuple[str, str | int | None] | None:
    """A role, and if that has several arrays, which of them."""
    group, _, member = name.partition("/")
    if name in ROLES:
        return ROLES[name], None
    if group in GROUPS and member:
        return GROUPS[group], member
    if found := NUMBERED_LAYER.fullmatch(name):
        return "numbered", int(found[1])
    if name == "inputs_embeds":
        return "sites", "embedding"
    return ("sites", name) if name in all_sites(spec) else None


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:LISTED])) + f" and {len(names) - LISTED} more" * (len(names) > LISTED)
