"""How many times the floor an engine's error is, over the positions of any number of sequences.

Each position gives the likelihood of what the engine did there, for each multiple of the floor. Their logarithms add
up, and it is a fault if some multiple is far likelier than any that a sound engine has.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxref.diagnosis.floors.judgement import SAMPLES, Judgement

SOUND = 1.3  # times the floor: the most that a sound engine has over many positions. It is fitted
ODDS = 10.0  # the logarithm of those that make a fault. Chance gives them about once in 250,000 times
MULTIPLES = SOUND * 2.0 ** np.concatenate([np.arange(-96, 64) / 16, np.arange(12, 96) / 3])
TIED = 0.3  # the errors in a row of many entries have about this much in common
LOGISTIC = math.sqrt(6) / math.pi  # the temperature that scatters logits as much as an error of 1 in each does
REROUTED = 0.02  # the share of choices that another expert may decide, where the noisy runs did not show it


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Of one sequence. Each array has an entry for each position that was judged."""

    tokens: np.ndarray
    positions: np.ndarray
    floors: np.ndarray  # of a logit
    gaps: np.ndarray  # how far the engine was from float64
    expected: np.ndarray  # and the noisy runs
    spread: float = math.inf  # of the logits in a typical row

    def contexts(self) -> np.ndarray:
        """Positions that have the same token after the same token make the same errors, in any sequence."""
        return self.tokens[np.maximum(self.positions - 1, 0)].astype(np.int64) << 32 | self.tokens[self.positions]

    def likelihoods(self) -> np.ndarray:
        """Their logarithms, [positions, multiples]."""
        raise NotImplementedError

    def expected_odds(self) -> np.ndarray:
        """What each position would add to the odds of a fault, for an engine of each multiple."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Errors(Evidence):
    """An error over a floor of a few runs follows Student's law, whatever its size at that position."""

    ratios: np.ndarray
    runs: int
    worth: np.ndarray  # of each position, in single entries

    @classmethod
    def of(cls, judgement: Judgement) -> "Errors":
        scores, stage = judgement.scores, judgement.stage
        ratios, floors = scores.positions[scores.judged], judgement.floor_sizes[scores.judged]
        return cls(
            tokens=stage.tokens,
            positions=stage.first_position + scores.judged,
            floors=floors,
            gaps=ratios * floors,
            expected=floors,
            ratios=ratios,
            runs=SAMPLES,
            worth=(1 + TIED) / (1 / scores.terms[scores.judged].clip(1) + TIED),
        )

    def likelihoods(self) -> np.ndarray:
        squares = np.square(self.ratios[:, None] / MULTIPLES) / self.runs
        return self.worth[:, None] * (-np.log(MULTIPLES) - (self.runs + 1) / 2 * np.log1p(squares))

    def expected_odds(self) -> np.ndarray:
        return np.outer(self.worth, self.runs / (self.runs + 3) * np.log(MULTIPLES / SOUND) ** 2)


@dataclass(frozen=True, kw_only=True)
class Choices(Evidence):
    """Rounding makes a greedy engine choose as if at a slight temperature. A gap is 1 where it missed the best."""

    behind: np.ndarray  # [positions, candidates]: how far each logit is below the best. The engine's choice is first
    may_reroute: np.ndarray

    def _chances(self) -> np.ndarray:
        """Their logarithms, [positions, multiples, candidates]."""
        scores = -self.behind[:, None] / (LOGISTIC * self.floors[:, None, None] * MULTIPLES[:, None])
        scores -= np.log(np.exp(scores).sum(axis=-1, keepdims=True))
        rerouted = np.logaddexp(scores + math.log1p(-REROUTED), math.log(REROUTED))
        return np.where(self.may_reroute[:, None, None], rerouted, scores)

    def likelihoods(self) -> np.ndarray:
        return self._chances()[..., 0]

    def expected_odds(self) -> np.ndarray:
        chances = self._chances()
        shares = np.exp(chances) / np.exp(chances).sum(axis=-1, keepdims=True)
        return (shares * (chances - chances[:, _index(SOUND), None])).sum(axis=-1)

    def surprises(self, sound: float) -> np.ndarray:
        """The logarithm of the odds against each choice."""
        return -self.likelihoods()[:, _index(sound)]


@dataclass(frozen=True)
class Fit:
    """Of some evidence of one kind."""

    evidence: Sequence[Evidence]
    weights: list[np.ndarray]
    likelihoods: np.ndarray

    @staticmethod
    def weights_of(evidence: Sequence[Evidence]) -> list[np.ndarray]:
        contexts = [each.contexts() for each in evidence]
        _, which, counts = np.unique(np.concatenate(contexts), return_inverse=True, return_counts=True)
        return np.split(1 / counts[which], np.cumsum([len(each) for each in contexts])[:-1])

    @classmethod
    def of(cls, evidence: Sequence[Evidence]) -> "Fit":
        weights, total = cls.weights_of(evidence), np.zeros(len(MULTIPLES))
        for own, each in zip(weights, evidence, strict=True):
            total += own @ each.likelihoods()
        return cls(evidence, weights, total)

    @property
    def over_floor(self) -> float:
        return float(MULTIPLES[self.likelihoods.argmax()])

    def odds(self, sound: float = SOUND) -> float:
        """Their logarithm, against an error of at most `sound` times the floor."""
        return float(self.likelihoods.max() - self.likelihoods[: _index(sound) + 1].max())

    @property
    def faulty(self) -> bool:
        return self.odds() > ODDS

    @property
    def smallest_fault(self) -> float:
        """The root mean square change in the logits that is as likely to be caught as not. It may be infinite."""
        odds = sum(own @ each.expected_odds() for own, each in zip(self.weights, self.evidence, strict=True))
        caught = MULTIPLES[(odds > ODDS) & (MULTIPLES > SOUND)]
        return self._change(caught[0]) if len(caught) else math.inf

    @property
    def smallest_by_log_probabilities(self) -> float:
        """The same, had each position come with its token's log-probability."""
        information = SAMPLES / (SAMPLES + 3) * sum(own.sum() for own in self.weights)
        return self._change(SOUND * math.exp(math.sqrt(ODDS / information)))

    def _change(self, multiple: float) -> float:
        return math.sqrt(multiple**2 - 1) * float(np.median(np.concatenate([each.floors for each in self.evidence])))


def stands_out(some: Sequence[Evidence], others: Sequence[Evidence]) -> bool:
    """Whether `some` err more than `others`, by more than chance and the text could make them."""
    one, rest = Fit.of(some).likelihoods, Fit.of(others).likelihoods
    alike = MULTIPLES[:, None] <= SOUND * np.maximum(MULTIPLES, 1)
    return bool(one.max() + rest.max() - np.add.outer(one, rest)[alike].max() > ODDS / 2)


def _index(multiple: float) -> int:
    return int(np.abs(np.log(MULTIPLES / multiple)).argmin())
