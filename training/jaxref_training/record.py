"""Everything that a bake has learnt so far. A checkpoint holds exactly this."""

from dataclasses import dataclass, field
from typing import NamedTuple

from jaxref_training.methods import Trained
from jaxref_training.step import Training


class Score(NamedTuple):
    """The held-out loss after `step` steps of a phase."""

    step: int
    loss: float
    masked: float
    stderr: float | None = None  # of the loss, if that is known


@dataclass
class Phase:
    """`best` holds the trained values of the `chosen` score. It is empty if that is the score of step 0."""

    scores: list[Score]
    chosen: Score
    best: Trained = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)  # of each step


@dataclass
class History:
    phases: dict[str, Phase] = field(default_factory=dict)  # in the order that they began
    training: Training | None = None  # of the last phase, while it has steps to go

    @property
    def latest(self) -> Score:
        return list(self.phases.values())[-1].chosen

    @property
    def steps(self) -> int:
        return sum(len(phase.losses) for phase in self.phases.values())
