"""The dump of a packed row, as one dump for each of its sequences."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.diagnosis.dumps.dump import Dump, PackedRow
from jaxref.diagnosis.dumps.sites import row_shape
from jaxref.diagnosis.dumps.values import BY_ROW, Values, contexts_of
from jaxref.errors import InputError, UnsupportedError
from jaxref.hooks.sites import Site
from jaxref.running.watching import named_sites
from jaxref.spec import Spec


def unpacked(spec: Spec, whole: Dump, starts: np.ndarray, row: int) -> Iterator[Dump]:
    """`whole` was read as one sequence. Those of which the engine gave nothing are left out."""
    if whole.greedy_from is not None and whole.greedy_from <= starts[-1]:
        raise InputError("in a packed row, greedy_from must lie after the first token of the last sequence")
    for start, stop in itertools.pairwise([*starts.tolist(), len(whole.tokens)]):
        dump = replace(_between(spec, whole, start, stop), packed=PackedRow(row, whole.tokens, start))
        if dump.logits or dump.layers or dump.sites or dump.greedy_from:
            yield replace(dump, origin=0, padding=0) if start else dump


def _between(spec: Spec, whole: Dump, start: int, stop: int) -> Dump:
    tokens, time, declared = whole.tokens[start:stop], len(whole.tokens), named_sites(spec)
    contexts = contexts_of(tokens)

    def own(values: Values | None, first: int = start) -> Values | None:
        if values is None or (skipped := time - len(values.array)) >= stop:
            return None
        rows = slice((first := max(first, skipped)) - skipped, stop - skipped)
        parts: dict[str, Any] = {name: array[rows] for name in BY_ROW if (array := getattr(values, name)) is not None}
        parts["contexts"] = contexts[first - start :]
        return replace(values, **parts)

    def of_site(name: str, site: Site) -> Values | None:
        if (values := own(whole.sites[name])) is None or site.axes[-1][1] is not None or not row_shape(site, time):
            return values
        if site.axes[-1][0] != "keys":
            raise UnsupportedError(f"{name} is by groups of keys, which packing moves: leave it out")
        wide = {field: each for field in ("array", "known") if (each := getattr(values, field)) is not None}
        by_key = {field: each.reshape(len(each), -1, time)[..., start:stop] for field, each in wide.items()}
        return replace(values, **{field: each.reshape(len(each), -1) for field, each in by_key.items()})

    logits, positions = own(whole.logits), whole.positions
    if positions is not None:
        positions = positions[slice(*np.searchsorted(positions, [start, stop]))] - start
        logits = own(whole.logits, start + positions[0]) if len(positions) else None
    layers = [own(each) for each in whole.layers]
    if any(layers) and not all(layers):
        raise InputError("in a packed row, all the layers must be of the same positions")
    return replace(
        whole,
        tokens=tokens,
        logits=logits,
        layers=tuple(filter(None, layers)),
        embedding=own(whole.embedding),
        sites={name: values for name in whole.sites if (values := of_site(name, declared[name][1]))},
        positions=positions if logits else None,
        greedy_from=whole.greedy_from - start if whole.greedy_from and stop == time else None,
    )
