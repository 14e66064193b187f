"""Looks for arithmetic that is narrower than the engine declared.

Any small fault hides under a wider floor, so fitting one proves nothing. The narrow type must also have left a trace:
the dump lies on its grid, or errs in the direction that rounding to it would.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from jaxref.diagnosis.judging import Judgement
from jaxref.diagnosis.noise import POINTS, Profile
from jaxref.diagnosis.precisions import Precision
from jaxref.diagnosis.simulator import Place, Simulator, Trial

NARROW_TYPES = {Precision.F16: np.float16, Precision.BF16: ml_dtypes.bfloat16}
STRAY_CASTS = {
    "the output of the mixer's norm is": ("mixer_normed",),
    "the output of the feed-forward's norm is": ("ffn_normed",),
    "the output of each norm is": ("mixer_normed", "ffn_normed", "head_normed"),
    "keys and values are": ("key", "value"),
    "attention's scores are": ("scores",),
    "attention's output is": ("attended",),
    "each layer's output is": ("update",),
    "the residual stream is": ("stream",),
    "what each product reads is": ("product_in",),
    "what each product gives is": ("product_out",),
}
ALIGNED = 0.2  # a cosine between errors; by chance it is near 0


def narrower_profiles(
    simulator: Simulator, screen: Judgement, scopes: Sequence[Sequence[Place]]
) -> Iterator[tuple[str, Profile]]:
    """The arithmetics that have left a trace, the plainest first, each with its description."""
    declared, output, casts = screen.profile, screen.stage.output, []
    exact = screen.exact.values
    error = (output.array - exact) / screen.floor
    for precision, dtype in reversed(NARROW_TYPES.items()):
        narrow, name = replace(declared, precision=precision), np.dtype(dtype).name
        if narrow.unit <= declared.unit:
            continue
        with np.errstate(over="ignore"):
            if np.array_equal(output.array.astype(dtype).astype(np.float64), output.array):
                yield f"the engine computes in {name}", narrow
        for what, points in STRAY_CASTS.items():
            bits = np.array([ml_dtypes.finfo(dtype).nmant + 1 if point in points else 0 for point in POINTS])
            profile = replace(declared, extra=dict.fromkeys(points, narrow.unit))
            for scope in scopes:
                trial = Trial({place: simulator.untweaked[place].replace(cast_bits=bits) for place in scope})
                change = (simulator.run(screen.stage, trial).values - exact) / screen.floor
                casts.append((_alignment(error, change), f"{what} rounded to {name}", profile))
    ranked = sorted((cast for cast in casts if cast[0] > ALIGNED), key=lambda cast: -cast[0])
    yield from {words: profile for _, words, profile in ranked}.items()


def _alignment(error: np.ndarray, change: np.ndarray) -> float:
    lengths = np.linalg.norm(error, axis=1) * np.linalg.norm(change, axis=1)
    return float(np.median((error * change).sum(axis=1) / np.maximum(lengths, 1e-300)))
