"""Everything that a run over a corpus has found so far. It is all that a run needs in order to resume."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxref.corpus.windows import Window
from jaxref.evaluation.answers import share
from jaxref.evaluation.audit import Sample
from jaxref.evaluation.documents import DocumentTokens
from jaxref.evaluation.estimates import Mean
from jaxref.evaluation.scoring import perplexity
from jaxref.text.contents import Question

NLL, LIKELIEST, DRAFTED = "nll", "likeliest", "drafted"
# Both models choose greedily; both sample; the drafter chooses greedily, and the target samples.
ACCEPTANCES = "acceptance_greedy", "acceptance_sampled", "acceptance_mixed"


@dataclass
class Accuracy:
    """Which choice of a question a model prefers, and how often that is the right one."""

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
            result |= share(name, count, self.labelled)
        return result if self.questions else {}


@dataclass
class OpenDocument:
    windows: int = 0
    tokens: int = 0
    scored_bytes: int = 0
    loss: float = 0.0
    scores: list[float] = field(default_factory=list)  # of a question's choices
    answer_tokens: int = 0
    likeliest: int = 0  # of those


@dataclass
class Matches:
    """How far the greedy replies have come."""

    documents: int = 0  # up to the last that was answered
    replies: int = 0
    exact: int = 0


@dataclass
class Tally:
    """`bytes` and `words` become None at the first document that is token ids, or that was not read to its end."""

    sample: Sample
    documents: int = 0  # that are finished
    windows: int = 0
    bytes: int | None = 0
    words: int | None = 0
    all_text: bool = True
    normalised: list[str] = field(default_factory=list)
    means: dict[str, Mean] = field(default_factory=dict)  # a token: the loss, and whatever else the scorer measures
    per_byte: Mean = field(default_factory=Mean)
    open_document: OpenDocument = field(default_factory=OpenDocument)
    finished: bool = False
    accuracy: Accuracy = field(default_factory=Accuracy)
    truncated: int = 0
    records_digest: str | None = ""  # of the windows of the records that were begun, if that is known
    token_accuracy: Mean | None = field(default_factory=Mean)  # if that is known
    matches: Matches = field(default_factory=Matches)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Tally":
        parts: dict[str, Any] = {
            "sample": Sample(**stored["sample"]),
            "means": {name: Mean(**sums) for name, sums in stored["means"].items()},
            "per_byte": Mean(**stored["per_byte"]),
            "open_document": OpenDocument(**stored["open_document"]),
            "accuracy": Accuracy(**stored["accuracy"]),
            "token_accuracy": stored["token_accuracy"] and Mean(**stored["token_accuracy"]),
            "matches": Matches(**stored["matches"]),
        }
        return cls(**{**stored, **parts})

    def add(self, window: Window, measures: Mapping[str, np.ndarray], is_answer: bool) -> None:
        assert window.sizes is not None
        losses, sizes = window.kept(measures[NLL]), window.kept(window.sizes)
        for name in [name for name in measures if name not in (LIKELIEST, DRAFTED)]:
            weights = window.kept(measures[DRAFTED]) if name in ACCEPTANCES else None
            self.means.setdefault(name, Mean()).add(window.kept(measures[name]), weights)
        if is_answer and self.token_accuracy:
            self.token_accuracy.add(likeliest := window.kept(measures[LIKELIEST]))
            self.open_document.answer_tokens += len(likeliest)
            self.open_document.likeliest += int(likeliest.sum())
        self.per_byte.add(losses, sizes)
        self.sample.offer(self.windows, window, measures[NLL])
        self.windows += 1
        self.open_document.windows += 1
        self.open_document.tokens += len(losses)
        self.open_document.scored_bytes += int(sizes.sum())
        self.open_document.loss += float(losses.sum())
        if window.choice is not None:
            scores = self.open_document.scores
            scores += [0.0] * (window.choice + 1 - len(scores))
            scores[window.choice] -= float(losses.sum())

    def end_document(self, reading: DocumentTokens, whole: bool) -> dict[str, Any]:
        """Gives the document's record."""
        ended, self.open_document = self.open_document, OpenDocument()
        size, words = (reading.bytes, reading.words) if whole else (None, None)
        self.bytes = None if size is None or self.bytes is None else self.bytes + size
        self.words = None if words is None or self.words is None else self.words + words
        self.all_text &= reading.bytes is not None
        self.documents += 1
        self.truncated += reading.truncated
        content = reading.document.content
        verdict = self.accuracy.judge(content, ended.scores) if whole and isinstance(content, Question) else {}
        return {
            "document": self.documents - 1,
            "file": reading.document.file,
            "line": reading.document.line,
            "id": reading.document.id,
            "windows": ended.windows,
            "tokens": ended.tokens,
            "nll": ended.loss / ended.tokens if ended.tokens else None,
            "bytes": size,
            "words": words,
            "scored_bytes": None if reading.bytes is None else ended.scored_bytes,
            **({"token_accuracy": ended.likeliest / ended.answer_tokens} if ended.answer_tokens else {}),
            **verdict,
        }

    def summary(self) -> dict[str, Any]:
        nll, per_byte = self.means[NLL], self.per_byte if self.all_text else Mean()
        known = self.token_accuracy or Mean()
        tokens_right = {"token_accuracy": known.value, "token_accuracy_stderr": known.stderr}
        return {
            "tokens": nll.weight,
            "nll": nll.value,
            "nll_stderr": nll.stderr,
            "perplexity": perplexity(nll.value),
            "perplexity_stderr": perplexity(nll.value) * nll.stderr,
            "bits_per_byte": per_byte.value / math.log(2),
            "bits_per_byte_stderr": per_byte.stderr / math.log(2),
            "documents": self.documents,
            "windows": self.windows,
            "bytes": self.bytes,
            "words": self.words,
            "scored_bytes": per_byte.weight if self.all_text else None,
            "normalised": self.normalised,
            "truncated": self.truncated,
            **self.accuracy.summary(),
            **self._acceptances(),
            **(tokens_right if known.weight or not self.token_accuracy else {}),
        }

    def _acceptances(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, mean in self.means.items():
            if name in ACCEPTANCES:
                found |= {name: mean.value, f"{name}_stderr": mean.stderr, DRAFTED: mean.weight}
        return found
