"""Whether rollouts' log-probabilities are those of the sampling that was stated."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxref.diagnosis.pooling.evidence import Fit
from jaxref.diagnosis.pooling.rollouts import PLAIN, Rollout

EXPLAINED = 0.25  # of the gap may be left once a mistake is allowed for
REROUTED_OUTSIDE = 0.05  # the share of tokens that other experts could bring within the cut, and two more


def is_cut(rollouts: Sequence[Rollout]) -> bool | None:
    """Sound engines take their log-probabilities on either side of top-k and top-p. None if there is no cut."""
    rule = rollouts[0].dump.sampling or PLAIN
    if rule.top_k is None and rule.top_p == 1:
        return None
    after, before = (sum(each.errors(cut=cut).gaps.sum() for each in rollouts) for cut in (True, False))
    return bool(after <= 2 * before)


def sampling_mistake(rollouts: Sequence[Rollout], numbers: Sequence[int], fit: Fit) -> dict[str, Any]:
    """The attributes of a report on it, or none."""
    temperature = (rollouts[0].dump.sampling or PLAIN).temperature
    if fit.faulty and temperature != 1:
        for divisor, sentence in (
            (1.0, "were taken before the temperature. If that is meant, do not state one"),
            (temperature, "were divided by the temperature after the softmax. Divide the logits before it"),
        ):
            other = Fit.of([each.errors(cut=False, exact=each.chances.raw / divisor) for each in rollouts])
            if other.over_floor < EXPLAINED * fit.over_floor and not other.faulty:
                first = int(fit.evidence[0].positions[0])
                return _fault(numbers[0], first, "temperature", f"The log-probabilities {sentence}.")
    outside = np.concatenate([each.chances.outside for each in rollouts])
    excusable = np.concatenate([each.leaders.may_reroute for each in rollouts])
    if not fit.faulty and ((outside & ~excusable).any() or outside.sum() > 2 + REROUTED_OUTSIDE * len(outside)):
        at = next(at for at, each in enumerate(rollouts) if each.chances.outside.any())
        position = int(fit.evidence[at].positions[rollouts[at].chances.outside.argmax()])
        sentence = f"{outside.sum()} of the sampled tokens lie well outside what top-k and top-p leave."
        return _fault(numbers[at], position, "truncation", f"{sentence} Look at the sampler.")
    return {}


def _fault(number: int, position: int, name: str, sentence: str) -> dict[str, Any]:
    place = {"sequence": number, "first_position": position}
    return {"verdict": "fault", "mismatch": name, "explanation": sentence, **place}
