"""Finds rope whose pairs follow the wrong axes of an image.

In a small image that moves a few tokens by little more than rounding does. But there are few such mistakes, and each
moves them in a known direction.
"""

from dataclasses import replace

import numpy as np

from jaxref.diagnosis.causes import ropes
from jaxref.diagnosis.causes.hypotheses import Part
from jaxref.diagnosis.floors.judgement import Judgement
from jaxref.diagnosis.floors.scores import Misturned
from jaxref.diagnosis.forward.truncation import Direction

UNMOVED = 1e-3  # in floors


def with_sections(judgement: Judgement) -> Judgement:
    """`judgement` has passed. Unless the engine leans towards one of the mistakes, each costs one run."""
    simulator = judgement.standard.simulator
    axes = simulator.seeing.axis_of_pair if simulator.seeing else ()
    parts = [Part.of(simulator.spec, layer, simulator.sound[layer]) for layer in judgement.stage.layers]
    if len(set(axes)) < 3 or not any(part.sound.rope for part in parts) or not judgement.finite:
        return judgement
    directions = {
        each.words: Direction(judgement, {part.place: faults for part in parts if (faults := each.change(part))})
        for each in ropes.sections(axes)
    }
    words, best = max(directions.items(), key=lambda entry: entry[1].explained)
    moved = np.abs(best.errors).max(axis=1) > UNMOVED
    found = Misturned(best.excess() if moved.any() else 0.0, f"The dump fits if {words}.", int(moved.argmax()))
    return replace(judgement, scores=replace(judgement.scores, misturned=found)) if found.excess > 1 else judgement
