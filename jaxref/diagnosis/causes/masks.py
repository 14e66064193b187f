"""Queries that miss keys, or see keys that they should not."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxref.diagnosis.causes.hypotheses import GENERAL, Hypothesis, Part, Proposal, Variants
from jaxref.diagnosis.causes.screen import Places, Screen
from jaxref.diagnosis.engine.costly_faults import Edge, Misreading
from jaxref.diagnosis.engine.faults import Faults
from jaxref.hooks.sites import Holds
from jaxref.kernels.attention import UNLIMITED

TILES = (8, 16, 32, 64, 128)
PIECES = 8  # into which the keys are cut at first
FAINT, PLAIN = 0.01, 0.1  # the least promise that is followed: of a stretch of keys, and of an open chunk
MOST_SCORES = 1 << 27  # in one layer's whole pattern, which these faults need
FIRST, OWN, NEXT, LAST = Edge(0), Edge(0, own=1), Edge(1, own=1), Edge(UNLIMITED)


def can_be_tried(screen: Screen, scope: Places) -> bool:
    return 0 < _heads(screen, scope, Holds.SCORES) * len(screen.faulty.stage.tokens) ** 2 <= MOST_SCORES


def _heads(screen: Screen, scope: Places, holds: Holds) -> int:
    return max((dict(site.axes).get("heads") or 1 for site in screen.sites(scope, holds)), default=0)


def misread(cause: str, words: str, misreading: Misreading) -> Hypothesis:
    def change(part: Part) -> Faults | None:
        attends = any(site.holds is Holds.SCORES for site in part.sites)
        return part.sound.replace(misreading=misreading) if attends else None

    start, head = misreading.start, misreading.key_head
    queries = "queries" + f" of key head {head}" * (head >= 0) + f" from position {start} on" * (start > 0)
    return Hypothesis(cause, f"{queries} {words}", change, GENERAL)


def _missed(words: str, start: int, first: Edge, end: Edge) -> Hypothesis:
    return misread("mask", f"miss {words}", Misreading(start, first, end, missed=True))


def _seen(words: str, start: int, first: Edge, end: Edge) -> Hypothesis:
    return misread("mask", f"see {words}", Misreading(start, first, end, seen=True))


def shapes(screen: Screen, scope: Places) -> Iterator[Proposal]:
    """The masks that move with the query."""
    windows = sorted({site.window or UNLIMITED for site in screen.sites(scope, Holds.WINDOW)} - {UNLIMITED})
    by_start = [list(_from(start, windows, screen)) for start in screen.starts]
    yield from (Variants(variants) for variants in zip(*by_start, strict=True))
    if not screen.dear:
        end = _end_of_open_chunk(screen, scope)
        words = f"the later keys up to position {end - 1}"
        yield Variants([_seen(words, start, NEXT, Edge(end)) for start in screen.starts])


def _end_of_open_chunk(screen: Screen, scope: Places) -> int:
    """Of a chunk that begins at the onset and is not causal, if there is one."""
    length, start = len(screen.stage.tokens), screen.onset

    @functools.cache
    def promise(rows: CacheRows) -> float:
        faults = screen.faults(_seen("", start, NEXT, Edge(rows.end)), scope)
        return screen.promise(screen.error - screen.response(faults)) if start < rows.end <= length else 0.0

    best = max((CacheRows(start, start, start + 4**power) for power in range(1, 5)), key=promise)
    return (_climbed(promise, best, (best.end - start) // 2, ["end"]) if promise(best) > PLAIN else best).end


def _from(start: int, windows: Sequence[int], screen: Screen) -> Iterator[Hypothesis]:
    chunk = max(start, 1)
    yield _missed(f"the keys before position {start}", start, FIRST, Edge(start))
    yield _missed(f"the keys of earlier chunks of {chunk}", start, FIRST, Edge(tile_starts=1, tile=chunk))
    words = "the latest keys, as when a causal mask begins anew"
    yield _missed(f"{words} there", start, Edge(1 - start, own=1), LAST)
    yield _missed(f"{words} in each chunk of {chunk}", start, Edge(1, own=1, tile_starts=-1, tile=chunk), LAST)
    yield _missed("their own key", start, OWN, NEXT)
    yield _missed("the key before their own", start, Edge(-1, own=1), OWN)
    yield _seen("the next key", start, NEXT, Edge(2, own=1))
    yield _seen("all later keys", start, NEXT, LAST)
    yield _seen("all earlier keys", start, FIRST, NEXT)
    for window in windows:
        yield _missed(
            f"the oldest key of their window of {window}", start, Edge(1 - window, own=1), Edge(2 - window, own=1)
        )
        yield _seen(f"one key more than their window of {window}", start, Edge(-window, own=1), Edge(1 - window, own=1))
    for tile in TILES[1:3] if screen.dear else TILES:
        if tile < len(screen.stage.tokens):
            yield _seen(f"the later keys of their tile of {tile}", start, NEXT, Edge(tile, tile_starts=1, tile=tile))
            # The tile that a query completes is whole.
            after_whole = Edge(1, tile_starts=1, tile=tile, origin=-1)
            yield _missed(f"the keys after the last whole tile of {tile}", start, after_whole, LAST)


@dataclass(frozen=True)
class CacheRows:
    """Some rows of the cache, and the queries that read them."""

    start: int
    first: int
    end: int
    key_head: int = -1

    def __str__(self) -> str:
        return f"position {self.first}" if self.end == self.first + 1 else f"positions {self.first} to {self.end - 1}"

    def read(self, **how: Any) -> Misreading:
        return Misreading(self.start, Edge(self.first), Edge(self.end), key_head=self.key_head, **how)

    def missed(self) -> Hypothesis:
        return misread("mask", f"miss the key{'s' * (self.end > self.first + 1)} of {self}", self.read(missed=True))

    def zeroed(self) -> Hypothesis:
        return misread("cache_rows", f"read zeros for {self}", self.read(keys=(0.0, 0.0), values=(0.0, 0.0)))


def locate(screen: Screen, scope: Places) -> tuple[CacheRows, float]:
    """The rows whose loss points most nearly the way of the error, and its promise, which is 0 if none does.

    Whatever an engine reads in the place of some rows, what they should have given is missing from its output.
    """
    length, start, heads = len(screen.stage.tokens), screen.onset, _heads(screen, scope, Holds.CACHED)

    def response(rows: CacheRows) -> np.ndarray:
        return screen.response(screen.faults(rows.missed(), scope))

    @functools.cache
    def promise(rows: CacheRows) -> float:
        return screen.promise(screen.error - response(rows)) if 0 <= rows.first < rows.end <= length else 0.0

    def with_best(name: str, values: Iterable[int]) -> CacheRows:
        return rows if screen.dear else max([rows, *(replace(rows, **{name: each}) for each in values)], key=promise)

    # The first wrong query reads one of the rows. What the losses of some pieces do adds up, nearly.
    size = 1 << (start // PIECES).bit_length()
    cuts = sorted({*range(0, start, size), start, start + 1})
    pieces = [response(CacheRows(start, first, end)) for first, end in itertools.pairwise(cuts)]
    spans = itertools.combinations(range(len(cuts)), 2)
    first, end = max(spans, key=lambda span: screen.promise(screen.error - sum(pieces[slice(*span)])))
    if promise(rows := CacheRows(start, cuts[first], cuts[end])) < FAINT:
        return rows, 0.0
    key_heads = range(-1, heads) if heads > 1 else ()
    rows = with_best("key_head", key_heads)
    rows = _climbed(promise, rows, max(size // 2, 1), ["first", "end"])
    for name, values in (("end", [length]), ("key_head", key_heads), ("start", screen.starts)):
        rows = with_best(name, values)
    return replace(rows, start=max(rows.start, rows.first)), promise(rows)


def _climbed(score: Callable[[CacheRows], float], rows: CacheRows, step: int, edges: Sequence[str]) -> CacheRows:
    """Moves an edge while that scores better, by ever shorter steps."""
    while step:
        moves = [replace(rows, **{edge: getattr(rows, edge) + by}) for edge in edges for by in (-step, step)]
        best = max([rows, *moves], key=score)
        rows, step = best, step // 2 if best == rows else step
    return rows
