"""What is wrong with a dump as a whole, so that no floor is needed to see it."""

from dataclasses import replace

import numpy as np

from jaxref.diagnosis.dumps import Dump, Values
from jaxref.diagnosis.report import NonFinite
from jaxref.diagnosis.simulator import Simulator, Trial
from jaxref.diagnosis.stages import whole_model

COMPARED_ROWS = 64


def first_non_finite(dump: Dump) -> NonFinite | None:
    """In the first array that has any, at the first position."""
    arrays: list[tuple[str, int | None, Values | None]] = [("embedding", None, dump.embedding)]
    arrays += [("layers", layer, values) for layer, values in enumerate(dump.layers)]
    for name, layer, values in [*arrays, ("logits", None, dump.logits)]:
        if values is not None and not (finite := np.isfinite(values.array)).all():
            row, channel = map(int, np.unravel_index(finite.argmin(), finite.shape))
            position = len(dump.tokens) - len(finite) + row
            return NonFinite(name, layer, position, channel, str(values.array[row, channel]))
    return None


def mismatch(simulator: Simulator, dump: Dump) -> tuple[str, str] | None:
    """A name and a sentence, if the logits belong to neighbouring positions, or to none of this model's."""
    stage = whole_model(simulator, dump)
    stage = stage.until(stage.first_position + COMPARED_ROWS)
    theirs, earlier = stage.output.array, min(stage.first_position, 1)
    wider = Values(np.broadcast_to(theirs[0], (len(theirs) + earlier, theirs.shape[1])))
    ours = simulator.run(replace(stage, output=wider), Trial()).values

    def distances(shift: int) -> np.ndarray:
        rows = np.array([row for row in range(len(theirs)) if 0 <= row + earlier + shift < len(ours)], int)
        known = True if stage.output.known is None else stage.output.known[rows]
        own = ours[rows + earlier + shift]
        with np.errstate(all="ignore"):
            return np.std(theirs[rows] - own, axis=1, where=known) / np.std(own, axis=1, where=known)

    aligned = distances(0)
    for shift, side in ((1, "after"), (-1, "before")):
        if len(shifted := distances(shift)) and np.median(shifted) < 0.5 * min(np.median(aligned), 1):
            return "shifted", (
                f"The dump seems shifted by one position: each row is near the model's logits for the position {side} "
                "it. Row i must be the logits that follow token i; look for a BOS or a row that one side lacks."
            )
    if np.median(aligned) > 0.9 and aligned.min() > 0.6:
        return "another_model", (
            "The dump seems to be of another model, or of other tokens: its logits have little in common with these."
        )
    return None
