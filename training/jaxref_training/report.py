"""What a bake came to, in figures, in curves and in plain words."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxref.boundary.figures import to_within
from jaxref.evaluation.estimates import Mean
from jaxref.evaluation.scoring import perplexity
from jaxref_training.checkpoints import History, Score
from jaxref_training.chunk_file import ChunkFile, Chunks
from jaxref_training.corpus import SplitCorpus
from jaxref_training.loss import Scored, mean_of
from jaxref_training.settings import BakeSettings

VERSION = 1
SAME_LOSS = 1e-5  # a smaller difference is the rounding of two programs that compute the same
FORGETTING = 1.05  # the ratio of perplexities on other text above which the verdict warns


@dataclass(frozen=True)
class Evaluation:
    """How the base and the written model score on some chunks."""

    name: str
    chunks: ChunkFile | Chunks
    before: Scored
    after: Scored

    @property
    def change(self) -> Mean:
        """It is taken token by token, so its error is far smaller than that of either loss."""
        with np.errstate(invalid="ignore"):
            return mean_of([new - old for old, new in zip(self.before.losses, self.after.losses, strict=True)])

    @property
    def outcome(self) -> str | None:
        """A change counts from two standard errors. None if a loss is not finite."""
        change = self.change
        if not math.isfinite(change.value):
            return None
        if abs(change.value) <= max(SAME_LOSS, 2 * change.stderr):
            return "within error of"
        return "better than" if change.value < 0 else "worse than"

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"text": self.name}
        means = {"before": mean_of(self.before.losses), "after": mean_of(self.after.losses), "ratio": self.change}
        for name, mean in means.items():
            figures |= _with_error(name, mean.value, mean.stderr)
        return figures | _size(self.chunks) | {"answers": self.answers()}

    def answers(self) -> dict[str, Any] | None:
        if not (records := np.flatnonzero(self.chunks.is_record).tolist()):
            return None
        sides = {"before": self.before, "after": self.after}
        hits = {when: np.concatenate([each.hits[row] for row in records]) for when, each in sides.items()}
        return {
            "records": len(records),
            "exact_match": {when: each.exact_match for when, each in sides.items()},
            "token_accuracy": {when: float(each.mean()) for when, each in hits.items()},
        }


def report_of(
    settings: BakeSettings,
    corpus: SplitCorpus,
    record: History,
    pruned: float,
    held_out: Evaluation,
    other: Evaluation,
    *evaluations: Evaluation,
) -> dict[str, Any]:
    phases, mean = list(record.phases.values()), mean_of(held_out.after.losses)
    written = Score(0, mean.value, 0.0, mean.stderr)
    base, last = phases[0].scores[0], phases[-1].chosen
    scores = {"base": base} | {name: phase.chosen for name, phase in record.phases.items()} | {"written": written}
    figures: dict[str, Any] = {}
    for name in ("base", "mask", "polish", "prune", "heal", "written"):
        score = scores.get(name, Score(0, math.nan, 0.0))
        figures |= _with_error(name, score.loss, score.stderr)
    figures |= {"answers": held_out.answers(), "other_text": other.figures()}
    return {
        "format_version": VERSION,
        "recipe": settings.recipe,
        **figures,
        "masked": last.masked,
        "pruned": pruned,
        "improved": last.loss < base.loss and written.loss < base.loss,
        "verdict": _verdict(base.loss, last.loss, written.loss, figures, evaluations),
        "eval": [each.figures() for each in evaluations],
        "held_out": _size(corpus.held_out),
        "training": _size(corpus.training),
        "phases": {
            name: {
                "chosen_step": phase.chosen.step,
                "scores": [
                    {"step": score.step, "perplexity": _perplexity(score.loss), "masked": score.masked}
                    for score in phase.scores
                ],
                "losses": phase.losses,
            }
            for name, phase in record.phases.items()
        },
    }


def cautions(
    settings: BakeSettings, corpus: SplitCorpus, report: Mapping[str, Any], texts: Mapping[str, ChunkFile]
) -> list[str]:
    masked, removed, sizes = report["masked"], report["pruned"], report["bytes"]
    notes = [f"{flag} has no effect on the {settings.recipe} recipe." for flag in settings.unread()]
    if settings.recipe == "mask" and masked < settings.target_sparsity:
        notes.append(
            f"No mask reached the target sparsity of {settings.target_sparsity:.1%}; the nearest, with {masked:.1%} "
            "off, was taken. Raise --mask-steps or --penalty."
        )
    if settings.recipe == "prune" and removed < settings.target_sparsity - 1e-9:
        notes.append(f"Only {removed:.1%} of the neurons were removed: this model's config cannot describe fewer.")
    if settings.recipe == "prune" and sizes["model_tensors"] > sizes["base_tensors"]:
        notes.append("The written model has more bytes than the base, as its types are wider. See --export-type.")
    if repeats := corpus.held_out[:].count_among(corpus.training):
        notes.append(f"{repeats} held-out chunks occur again in the training text, which flatters their score.")
    for name, chunks in texts.items():
        if repeats := sum(map(chunks[:].count_among, (corpus.training, corpus.held_out))):
            notes.append(f"{repeats} chunks of {name} are in the corpus too, so it is not unseen text.")
    if not texts:
        notes.append(
            "The held-out chunks come from the corpus and chose the result, so they flatter it. "
            "Score unseen text of the same kind with --eval."
        )
    return notes


def plot_curves(path: Path, record: History) -> None:
    """Only if matplotlib is installed."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    training, held_out, *masked = figure.subplots(1, 3 if "mask" in record.phases else 2, sharex=True)
    start = 0
    for name, phase in record.phases.items():
        steps = [start + score.step for score in phase.scores]
        training.plot(range(start + 1, start + len(phase.losses) + 1), phase.losses, linewidth=0.8)
        held_out.plot(steps, [perplexity(score.loss) for score in phase.scores], ".-", label=name)
        held_out.plot(start + phase.chosen.step, perplexity(phase.chosen.loss), "ko", fillstyle="none", markersize=9)
        for axes in masked:
            axes.plot(steps, [100 * score.masked for score in phase.scores], ".-")
            axes.set(title="neurons off, %", xlabel="step")
        start += len(phase.losses)
    training.set(title="training loss", xlabel="step")
    held_out.set(title="held-out perplexity (the chosen are ringed)", xlabel="step")
    held_out.legend()
    figure.savefig(path, dpi=110)


def _verdict(
    base: float, trained: float, written: float, figures: Mapping[str, Any], evaluations: Sequence[Evaluation]
) -> str:
    first = to_within(perplexity(base), figures["base_stderr"])
    last = to_within(perplexity(written), figures["written_stderr"])
    change = f"held-out perplexity {first} before, {last} after"
    answers, ratio = figures["answers"], figures["other_text"]["ratio"]
    if not math.isfinite(written):
        verdict = "The written model's held-out loss is not finite, so do not use it."
    elif trained >= base:
        verdict = f"Nothing beat the base: {change}."
    elif written < base and not (ratio and ratio <= FORGETTING):
        verdict = f"The written model gains on the corpus at a cost to other text: {change}."
    elif written < base:
        verdict = f"The written model beats the base: {change}."
    else:
        verdict = f"Nothing beat the base once written: {change}. Try --export-type float32."
    if answers and None not in answers["exact_match"].values():
        then, now = (round(share * answers["records"]) for share in answers["exact_match"].values())
        verdict += f" It gets {now} of {answers['records']} held-out answers exactly right, and the base {then}."
    moved = f"changed by {ratio - 1:+.1%}" if ratio else "is not finite"
    verdict += f" On other text, which the base wrote, its perplexity {moved}."
    for outcome in ("better than", "worse than", "within error of"):
        if names := [each.name for each in evaluations if each.outcome == outcome]:
            verdict += f" It is {outcome} the base on {', '.join(names)}."
    if broken := [each.name for each in evaluations if not each.outcome]:
        verdict += f" The loss is not finite on {', '.join(broken)}: the weights hold NaN, or a value overflowed."
    return verdict


def _perplexity(loss: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value := perplexity(loss)) else None


def _with_error(name: str, loss: float, stderr: float | None) -> dict[str, float | None]:
    """A perplexity and its standard error, from those of the loss."""
    value = _perplexity(loss)
    error = math.nan if value is None or stderr is None else value * stderr
    return {name: value, f"{name}_stderr": error if math.isfinite(error) else None}


def _size(chunks: Chunks | ChunkFile) -> dict[str, int]:
    return {"chunks": len(chunks), "tokens": sum(int(block.scored.sum()) for block in chunks.blocks())}
