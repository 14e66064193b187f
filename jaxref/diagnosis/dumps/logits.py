"""An engine's logits or log-probabilities, of the whole vocabulary or of its top entries."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.boundary.arrays import as_numpy
from jaxref.diagnosis.dumps.padding import Padding
from jaxref.diagnosis.dumps.values import Values, without_batch
from jaxref.diagnosis.precisions import F32_UNIT
from jaxref.errors import InputError

MOST_PADDING = 1024  # entries by which an engine's vocabulary may differ from the model's
ANOTHER_MODEL = "the dump seems to be of another model"
ROWS_SUMMED = 64
LOOSELY = 0.1  # a log of a total that is taken for 0: the engine may have normalised in 16 bits


def as_logits(vocab: int, logits: Values, top_ids: Any, padding: Padding) -> tuple[Values, list[str]]:
    """With what a report should say of them."""
    if top_ids is None:
        _require_vocabulary(vocab, *logits.array.shape)
        logits, notes = _whole_rows(vocab, replace(logits, array=padding.removed("logits", logits.array)))
    else:
        logits, notes = _top_entries(vocab, logits, top_ids, padding)
    if logits.counts().max() < 1 + (logits.normalised and np.isinf(logits.drift)):
        raise InputError("nothing can be judged: no row of the logits has two finite entries. For one, give top_ids")
    return logits, notes


def spread_over(logits: Values, rows: np.ndarray, count: int) -> Values:
    """As so many rows, of which all but the given ones are unknown."""

    def spread(array: np.ndarray, filler: float) -> np.ndarray:
        whole = np.full((count, array.shape[1]), filler, array.dtype)
        whole[rows] = array
        return whole

    if logits.columns is None:
        return replace(logits, array=spread(logits.array, -np.inf), gaps=True)
    known = spread(np.ones(logits.array.shape, bool) if logits.known is None else logits.known, False)
    return replace(logits, array=spread(logits.array, 0), columns=spread(logits.columns, 0), known=known)


def _require_vocabulary(vocab: int, rows: int, entries: int) -> None:
    if abs(entries - vocab) > MOST_PADDING or 2 * entries <= vocab:
        hint = ", or its axes are swapped" if rows == vocab else ", or lacks its top_ids" * (2 * entries <= vocab)
        raise InputError(f"{ANOTHER_MODEL}{hint}: it has {entries} logits a position, and the model {vocab}")


def _whole_rows(vocab: int, logits: Values) -> tuple[Values, list[str]]:
    entries, notes, logits = logits.array.shape[1], [], _with_gaps(logits)
    totals = _log_totals(logits)
    # To be wrong here costs one constant a position.
    near_one = totals < LOOSELY if logits.gaps else np.abs(totals) < LOOSELY
    logits = replace(logits, normalised=logits.normalised or bool(near_one.mean() > 0.75))
    if entries != vocab:
        known = None if logits.known is None else logits.known[:, :vocab]
        logits = replace(logits, array=logits.array[:, :vocab], known=known)
        notes.append(f"The dump has {entries} logits a position and the model {vocab}; the surplus is not judged.")
    if logits.gaps:
        notes.append("Logits of -inf were taken as unknown, and not judged.")
    if logits.normalised:
        notes.append("The dump holds log-probabilities, so an error common to all of a position's logits cannot show.")
    return logits, notes


def _top_entries(vocab: int, logits: Values, top_ids: Any, padding: Padding) -> tuple[Values, list[str]]:
    ids = as_numpy("top_ids", top_ids)
    if ids.dtype.kind not in "iu":
        raise InputError(f"top_ids must be whole numbers, not {ids.dtype}")
    ids = without_batch("top_ids", ids[None] if ids.ndim == 1 else ids, 2)
    if ids.shape != logits.array.shape:
        shapes = f"{list(ids.shape)} and {list(logits.array.shape)}"
        raise InputError(f"top_ids and their log-probabilities must have one shape, [rows, k], not {shapes}")
    ids = padding.removed("logits", ids)
    logits = _with_gaps(replace(logits, array=padding.removed("logits", logits.array))).rows()
    known = np.broadcast_to(True if logits.known is None else logits.known, ids.shape)
    if (outside := known & ((ids < 0) | (ids >= vocab))).any():
        raise InputError(f"top_ids holds {ids[outside][0]}, and the model's ids are 0 to {vocab - 1}")
    logits = replace(logits, columns=np.where(known, ids, 0).astype(np.int32))
    note = f"Only the top {ids.shape[1]} entries of each position were judged."
    if (_log_totals(logits) > LOOSELY).mean() > 0.25:
        return logits, [f"{note} They sum to more than 1 as log-probabilities, so they were taken as logits."]
    # A softmax that is summed in float32, in order, may lose every term that is too small to change its total.
    return replace(logits, normalised=True, drift=vocab * F32_UNIT / 2), [note]


def _with_gaps(logits: Values) -> Values:
    return replace(logits, gaps=any((logits.rows(*tile).array == -np.inf).any() for tile in logits.tiles()))


def _log_totals(logits: Values) -> np.ndarray:
    """Of the first rows that have any entry, as if they were log-probabilities."""
    rows = [logits.rows(row, row + 1) for row in np.flatnonzero(logits.counts())[:ROWS_SUMMED].tolist()]
    with np.errstate(all="ignore"):
        totals = [np.exp(row.array).sum(where=True if row.known is None else row.known) for row in rows]
        return np.log(totals or [1.0])
