"""A norm or a softmax that is taken over parts of its axis, whose results are not merged as they should be."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxref.diagnosis.causes.hypotheses import Dial, Hypothesis, Part, Proposal, Variants, joined
from jaxref.diagnosis.causes.masks import FIRST, misread
from jaxref.diagnosis.causes.screen import Places, Screen
from jaxref.diagnosis.engine.costly_faults import Merging, Misreading
from jaxref.diagnosis.engine.faults import Faults
from jaxref.hooks.sites import Holds

SHARDS, PAGES = (2, 4, 8), (1, 2, 4, 8, 16, 32, 64, 128, 256)
BASE_TWO = 1 / math.log(2)


def of_norms(screen: Screen, scope: Places) -> Iterator[Hypothesis]:
    """Each norm alone, those inside one layer, and all. A mean square that the engine gave was a whole one."""
    given = {screen.simulator.sites[name][1].name for name in screen.stage.substitutes}
    names = sorted({site.name for site in screen.sites(scope, Holds.VARIANCE)} - given)
    inner = [name for name in names if name.endswith("_norm.variance")]
    heads = {dict(site.axes).get("heads") or 2 for site in screen.sites(scope, Holds.QUERY, Holds.CACHED)} - {1}

    def change(group: Sequence[str], shards: int, factor: float, part: Part) -> Faults | None:
        own = {site.name: site.name in group for site in part.sites if site.name in names}
        ways = {name: np.array([shards, factor] if chosen else [1.0, 1.0]) for name, chosen in own.items()}
        return part.sound.replace(norm_shards=ways) if any(own.values()) else None

    for group, shards in itertools.product(
        filter(None, [*zip(inner if screen.dear else names), inner, names]), sorted({*SHARDS, *heads})
    ):
        words = f"each of {shards} shards of the channels takes {joined(group, 'and')} from its own alone"
        yield Hypothesis("shards", words, functools.partial(change, group, shards, 1.0))
        words += ", but divides their sum by the count of all"
        yield Hypothesis("shards", words, functools.partial(change, group, shards, 1 / shards))


def of_softmax(screen: Screen) -> Iterator[Proposal]:
    """The power is 0 for a plain mean of the shards' results, and 1 for the right merge."""

    def merged(how: str, merging: Merging, start: int, power: float) -> Hypothesis:
        words = f"attend apart to {how}, and merge them with log-sum-exps that are {power:.3g} times"
        words += " the right ones" + ", as if they were in base 2" * (abs(power - BASE_TWO) < 0.05)
        return misread("shards", words, Misreading(start, FIRST, merging=merging.replace(power=power)))

    ways = {f"the keys before position {screen.onset} and the rest": Merging(last=screen.onset)}
    for shards in SHARDS:
        ways[f"{shards} even stretches of the keys"] = Merging(shards=shards, page=0)
        for page in (
            page for page in (PAGES[::4] if screen.dear else PAGES) if page * shards < 2 * len(screen.stage.tokens)
        ):
            ways[f"{shards} shards of the keys, which take {page} in turn"] = Merging(shards=shards, page=page)
    for how, merging in ways.items():
        starts = [*screen.starts, 0] if screen.begin else [0]
        yield Variants([Dial(functools.partial(merged, how, merging, start), 1.0, (1.01,)) for start in starts])
