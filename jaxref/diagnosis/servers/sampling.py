"""Recognises log-probabilities that were taken after a temperature, or after unlikely tokens were cut off.

Both leave each row a line through the model's own: the slope is 1 / temperature, and truncation raises the whole row.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxref.diagnosis.dumps.dump import Dump

EXPLAINED = 0.5  # of the error may be left once the sampling is undone
FEWEST_ROWS = 4  # that are all raised, before that is taken for more than chance
CLOSE = 0.05  # a fitted temperature is this near to the one that was asked for
# Settings by which a server may pass over its likeliest token, each with the value that does nothing.
STEERING = dict.fromkeys(["repeat_penalty", "repetition_penalty", "typical_p"], 1) | dict.fromkeys(
    """presence_penalty frequency_penalty dry_multiplier dynatemp_range xtc_probability mirostat mirostat_mode
    logit_bias grammar json_schema regex ebnf response_format structured_outputs structural_tag guided_json guided_regex
    guided_choice guided_grammar bad_words allowed_token_ids no_repeat_ngram_size use_beam_search logits_processors
    custom_logit_processor""".split(),  # noqa: SIM905
    0,
)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    truncates: bool = False
    steered: bool = False  # by a penalty, a bias or a grammar
    greedy: bool = False
    may_penalise: bool = True  # a server can take a penalty on repeats from its own settings, unless it is told not to

    @classmethod
    def asked_in(cls, settings: Any) -> "Sampling":
        """From a request, or the settings that a reply repeats."""
        given = settings if isinstance(settings, dict) else {}
        number = {key: value for key, value in given.items() if type(value) in (int, float) and abs(value) < 1e9}
        truncates = number.get("top_k", 0) > 0 or number.get("top_p", 1) < 1 or number.get("min_p", 0) > 0
        steered = any(given.get(key) and given[key] != idle for key, idle in STEERING.items())
        greedy = not steered and (number.get("temperature", 1) <= 0 or number.get("top_k") == 1)
        may_penalise = number.keys().isdisjoint({"repeat_penalty", "repetition_penalty"})
        return cls(number.get("temperature", 1.0), truncates, steered, greedy, may_penalise)

    @property
    def name(self) -> str:
        return "truncation" if self.temperature == 1 else "temperature"

    def __str__(self) -> str:
        cut = "truncation to the likeliest tokens, as by top-k or top-p"
        return cut if self.temperature == 1 else f"a temperature of {self.temperature:.3g}"

    def accounts_for(self, found: "Sampling") -> bool:
        if found.temperature == 1:
            return self.truncates
        return self.temperature != 1 and math.isclose(self.temperature, found.temperature, rel_tol=CLOSE)

    def undone(self, dump: Dump) -> Dump:
        """As logits, which are known up to a constant in each row."""
        assert dump.logits
        array = (dump.logits.array * self.temperature).astype(dump.logits.array.dtype)
        return replace(dump, logits=replace(dump.logits, array=array, normalised=True, drift=math.inf))


def fitted_sampling(given: np.ndarray, exact: np.ndarray, known: np.ndarray) -> Sampling | None:
    """The sampling that takes the model's log-probabilities most of the way to the given ones, if any does."""
    if not (rows := known.sum(axis=1) > 1).any():
        return None
    given, exact, known = given[rows].astype(np.float64), exact[rows], known[rows]
    theirs, ours = (np.where(known, x - x.mean(axis=1, keepdims=True, where=known), 0) for x in (given, exact))
    slope, error = (theirs * ours).sum() / max((ours**2).sum(), 1e-300), np.linalg.norm(theirs - ours)
    if slope > 0 and np.linalg.norm(theirs - slope * ours) < EXPLAINED * error:
        return Sampling(float(1 / slope))
    raised, noise = (given - exact).mean(axis=1, where=known), error / math.sqrt(known.sum())
    if len(raised) >= FEWEST_ROWS and raised.min() > -3 * noise and EXPLAINED * raised.mean() > noise:
        return Sampling(truncates=True)
    return None
