"""From arrays of margins to an ordered list of the calls that were near."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from jaxref.hooks.arithmetic import RoundingMargins
from jaxref.hooks.calls import ROUTING_NUMBER, Call, RoundingCall, RoutingCall, call_number
from jaxref.hooks.routing import RoutingMargins

Margins = RoundingMargins | RoutingMargins
NEAR = 1e-3

# One row a call. `scale` is a rounding's step, or a routing cut's score. `expert` is -1 where all read the same vector.
ROW = np.dtype(
    [(name, np.int32) for name in ("position", "layer", "site", "element", "word", "expert")]
    + [("margin", np.float64), ("scale", np.float64)]
)


def _rows(count: int, **columns: np.ndarray | float) -> np.ndarray:
    rows = np.zeros(count, ROW)
    for name, values in columns.items():
        rows[name] = values
    return rows


def _roundings(margins: RoundingMargins, routes: np.ndarray | None, length: int) -> np.ndarray:
    margin = np.asarray(margins.margin)[0, :length]
    near = np.nonzero(margin <= NEAR)
    time, element, word = near[0], near[-2], np.array(margins.words)[near[-1]]
    expert, site = routes[time, near[1]] if margin.ndim == 4 and routes is not None else -1, call_number(margins.site)
    step = 1.0 if margins.step is None else np.asarray(margins.step)[0, time, element]
    rows = _rows(len(time), position=time, site=site, element=element, word=word, margin=margin[near], scale=step)
    rows["expert"] = expert
    return rows[np.argsort(rows["expert"], kind="stable")]


def _cuts(margins: RoutingMargins, length: int) -> np.ndarray:
    margin, score = np.asarray(margins.margin)[0, :length], np.asarray(margins.score)[0, :length]
    time = np.repeat(np.arange(length), margin.shape[1])
    return _rows(len(time), position=time, site=ROUTING_NUMBER, margin=margin.ravel(), scale=score.ravel())


def tabulate(records: Iterable[Iterable[Margins]], start: int, length: int) -> np.ndarray:
    """One sequence's near roundings and all its routing cuts, in the order of a run that takes one token at a time."""
    found = [np.zeros(0, ROW)]
    for layer, record in enumerate(records):
        routes = None
        for margins in record:
            if isinstance(margins, RoutingMargins):
                routes, rows = np.asarray(margins.routes)[0], _cuts(margins, length)
            else:
                rows = _roundings(margins, routes, length)
            rows["layer"] = layer
            found.append(rows)
    table = np.concatenate(found)
    table["position"] += start
    return table[np.argsort(table["position"], kind="stable")]


def _routing_call(row: np.void) -> RoutingCall:
    return RoutingCall(*(row[name].item() for name in ("layer", "position", "margin", "scale")))


def closest_cut(table: np.ndarray) -> RoutingCall | None:
    cuts = table[(table["site"] == ROUTING_NUMBER) & ~np.isnan(table["margin"])]
    return _routing_call(cuts[cuts["margin"].argmin()]) if len(cuts) else None


class NearCalls(Sequence[Call]):
    """A sequence of calls, kept as arrays: a real model has millions."""

    def __init__(self, table: np.ndarray, names: Iterable[str]) -> None:
        self._names = {call_number(name): name for name in names}
        self._rows = table[(table["site"] != ROUTING_NUMBER) | (table["margin"] <= NEAR * np.abs(table["scale"]))]

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Call: ...
    @overload
    def __getitem__(self, index: slice) -> "NearCalls": ...
    def __getitem__(self, index: int | slice) -> "Call | NearCalls":
        rows = self._rows[index]
        return NearCalls(rows, self._names.values()) if isinstance(index, slice) else self._call(rows)

    def _call(self, row: Any) -> Call:
        position, layer, site, element, word, expert, margin, scale = row.item()
        if site == ROUTING_NUMBER:
            return _routing_call(row)
        name = self._names[site] if expert < 0 else f"{self._names[site]}.{expert}"
        return RoundingCall(layer, name, position, element, word, margin, scale)

    def __iter__(self) -> Iterator[Call]:
        return map(self._call, self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        shown = [f"  {call}" for call in self[:10]] + [f"  ... and {len(self) - 10} more"] * (len(self) > 10)
        return "\n".join([f"{len(self)} near calls", *shown])
