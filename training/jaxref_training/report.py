"""What a bake came to, in figures and in plain words."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxref.evaluation.scoring import perplexity
from jaxref_training.chunk_file import ChunkFile, Chunks
from jaxref_training.corpus import Corpus
from jaxref_training.record import Record
from jaxref_training.settings import Settings

VERSION = 1


@dataclass(frozen=True)
class Evaluation:
    """The losses of the base and of the written model on a text that took no part in choosing."""

    name: str
    chunks: Chunks
    before: float
    after: float


def report_of(
    settings: Settings, corpus: Corpus, record: Record, written: float, pruned: float, evaluations: list[Evaluation]
) -> dict[str, Any]:
    first, *_ = record.phases.values()
    base, last = first.scores[0].loss, record.phases["polish"].chosen
    improved = last.loss < base and written < base
    return {
        "format_version": VERSION,
        "recipe": settings.recipe,
        "base": _perplexity(base),
        "mask": _perplexity(record.phases["mask"].chosen.loss) if "mask" in record.phases else None,
        "polish": _perplexity(last.loss),
        "written": _perplexity(written),
        "masked": last.masked,
        "pruned": pruned,
        "improved": improved,
        "verdict": _verdict(base, last.loss, written, evaluations),
        "eval": [
            {"text": each.name, "before": _perplexity(each.before), "after": _perplexity(each.after)}
            | _size(each.chunks)
            for each in evaluations
        ],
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


def cautions(settings: Settings, corpus: Corpus, masked: float, texts: Mapping[str, Chunks]) -> list[str]:
    notes = [f"{flag} has no effect on the {settings.recipe} recipe." for flag in settings.unread()]
    if settings.recipe == "mask" and masked < settings.target_sparsity:
        notes.append(
            f"No mask reached the target sparsity of {settings.target_sparsity:.1%}; the nearest, with {masked:.1%} "
            "off, was taken. Raise --mask-steps or --penalty."
        )
    if repeats := corpus.held_out.count_among(corpus.training):
        notes.append(f"{repeats} held-out chunks occur again in the training text, which flatters their score.")
    for name, chunks in texts.items():
        if repeats := chunks.count_among(corpus.training) + chunks.count_among(corpus.held_out):
            notes.append(f"{repeats} chunks of {name} are in the corpus too, so it is not unseen text.")
    if not texts:
        notes.append(
            "The held-out chunks come from the corpus and chose the result, so they flatter it. "
            "Score other text with --eval."
        )
    return notes


def _verdict(base: float, trained: float, written: float, evaluations: list[Evaluation]) -> str:
    change = f"held-out perplexity {perplexity(base):.2f} before, {perplexity(written):.2f} after"
    if not math.isfinite(written):
        verdict = "The written model's held-out loss is not finite, so do not use it."
    elif trained >= base:
        verdict = f"Nothing beat the base: {change}."
    elif written < base:
        verdict = f"The written model beats the base: {change}."
    else:
        verdict = f"Nothing beat the base once written: {change}. Try --export-type float32."
    # Below this, the difference is the rounding of two programs that compute the same.
    if worse := [each.name for each in evaluations if each.after > each.before + 1e-5]:
        verdict += f" It is worse than the base on {', '.join(worse)}."
    if broken := [each.name for each in evaluations if not math.isfinite(each.before + each.after)]:
        verdict += f" The loss is not finite on {', '.join(broken)}: the weights hold NaN, or a value overflowed."
    return verdict


def _perplexity(loss: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value := perplexity(loss)) else None


def _size(chunks: Chunks | ChunkFile) -> dict[str, int]:
    return {"chunks": len(chunks), "tokens": sum(int(block.scored.sum()) for block in chunks.blocks())}
