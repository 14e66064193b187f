"""Which choice of a question a model prefers, and how often that is the right one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxref.text.contents import Question


@dataclass
class Accuracy:
    questions: int = 0
    labelled: int = 0
    correct: int = 0
    correct_by_length: int = 0

    def judge(self, question: Question, scores: Sequence[float]) -> dict[str, Any]:
        """Counts a question, given each choice's log-probability, and gives its part of the document's record."""
        predicted = int(np.argmax(scores))
        by_length = int(np.argmax(np.divide(scores, list(map(len, question.choices)))))
        self.questions += 1
        self.labelled += question.label is not None
        self.correct += predicted == question.label
        self.correct_by_length += by_length == question.label
        correct = None if question.label is None else predicted == question.label
        return {"scores": list(scores), "predicted": predicted, "label": question.label, "correct": correct}

    def summary(self) -> dict[str, Any]:
        result: dict[str, Any] = {"questions": self.questions, "labelled": self.labelled}
        for name, count in (("accuracy", self.correct), ("accuracy_norm", self.correct_by_length)):
            share = count / self.labelled if self.labelled else math.nan
            stderr = math.sqrt(share * (1 - share) / (self.labelled - 1)) if self.labelled > 1 else math.nan
            result |= {name: share, f"{name}_stderr": stderr}
        return result if self.questions else {}
