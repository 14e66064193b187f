"""Pictures of what a model holds. They need the `plots` extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxref.boundary.arrays import as_numpy
from jaxref.errors import InputError

try:
    from matplotlib import pyplot
    from matplotlib.figure import Figure
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(f"plots need matplotlib ({missing}): install jaxref with its `plots` extra") from None

__all__ = ["by_layer", "pattern"]

MOST_LABELS = 64  # along one axis
LONGEST_LABEL = 16


def pattern(values: Any, tokens: Sequence[Any], *, title: str = "") -> Figure:
    """Draws attention, with one panel for each head. A row is a query, and a column a key.

    Args:
        values: [time, keys], [heads, time, keys], or a capture of one row.
        tokens: A label for every position so far. The queries stand at the last of them.
        title: The figure's title.

    Returns:
        A matplotlib figure.

    Examples:
        >>> jaxref.plots.pattern(ref.capture(ids, "3.mixer.pattern")["3.mixer.pattern"], map(tokenizer.decode, ids))
    """
    heads, labels = as_numpy("the pattern", values).astype(float), _labels(tokens)
    heads = heads[None] if heads.ndim == 2 else heads[0] if heads.ndim == 4 and len(heads) == 1 else heads
    if heads.ndim != 3 or not 0 < heads.shape[1] <= len(labels) <= heads.shape[2]:
        raise InputError(f"a pattern of the shape {np.shape(values)} is not of one row with {len(labels)} tokens")
    columns, side = min(len(heads), 3), 1.6 + 0.16 * min(len(labels), MOST_LABELS)
    rows = -(-len(heads) // columns)
    figure = _figure(side * columns + 0.8, side * rows, title)
    for number, head in enumerate(heads):
        axes = figure.add_subplot(rows, columns, number + 1, title=f"head {number}" * (len(heads) > 1))
        image = axes.imshow(head[:, : len(labels)], cmap="Blues", vmin=0, vmax=1)
        _label(axes.xaxis, labels, rotation=90)
        _label(axes.yaxis, labels[-len(head) :])
    figure.colorbar(image, ax=figure.axes, shrink=0.8 / rows, label="attention")
    return figure


def by_layer(values: Any, tokens: Sequence[Any], *, title: str = "", label: str = "") -> Figure:
    """Draws one number for each layer and position.

    Args:
        values: [layers, time]. Values of both signs get a scale that is white at 0.
        tokens: A label for each position.
        title: The figure's title.
        label: What the numbers are.

    Returns:
        A matplotlib figure.
    """
    grid, labels = as_numpy("the values", values).astype(float), _labels(tokens)
    if grid.ndim != 2 or not grid.size or grid.shape[1] != len(labels):
        raise InputError(f"the values must be [layers, time] for {len(labels)} tokens, not {list(grid.shape)}")
    figure = _figure(2.6 + 0.26 * min(len(labels), MOST_LABELS), 1.8 + 0.13 * min(len(grid), MOST_LABELS), title)
    axes, finite = figure.add_subplot(ylabel="layer"), np.append(grid[np.isfinite(grid)], 0)
    largest = np.abs(finite).max()
    colours: dict = (
        {"cmap": "RdBu", "vmin": -largest, "vmax": largest} if finite.min() < 0 < finite.max() else {"cmap": "Blues"}
    )
    figure.colorbar(axes.imshow(grid, origin="lower", aspect="auto", **colours)).set_label(label, parse_math=False)
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    _label(axes.xaxis, labels, rotation=90)
    return figure


def _figure(width: float, height: float, title: str) -> Figure:
    """Made through pyplot, which tells a notebook how to show figures, but closed, or it would show twice."""
    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    pyplot.close(figure)
    figure.suptitle(title, parse_math=False)
    return figure


def _labels(tokens: Sequence[Any]) -> list[str]:
    return ["".join(c if c.isprintable() else repr(c)[1:-1] for c in str(token))[:LONGEST_LABEL] for token in tokens]


def _label(axis: Any, labels: list[str], **style: Any) -> None:
    step = -(-len(labels) // MOST_LABELS)
    axis.set_ticks(range(0, len(labels), step), labels[::step], fontsize=8, parse_math=False, **style)
