"""Cuts a dump into stages that can be judged alone, and says which arithmetic to judge them by."""

from dataclasses import replace

import numpy as np

from jaxref.diagnosis.dumps import Dump
from jaxref.diagnosis.judging import Judgement, judge
from jaxref.diagnosis.noise import BLAS_LEAST, Profile
from jaxref.diagnosis.precisions import Precision
from jaxref.diagnosis.simulator import Simulator, Stage, Trial

WELL_BELOW = 0.4  # times the floor; with its activations rounded, llama.cpp scores 0.6 to 0.9


def whole_model(simulator: Simulator, dump: Dump) -> Stage:
    return Stage(dump.tokens, range(simulator.spec.layers), "logits", dump.logits)


def stages_of(simulator: Simulator, dump: Dump) -> list[Stage]:
    """With layers, each block is fed the engine's own input, so errors do not pile up and nothing goes unjudged."""
    if not dump.layers:
        return [whole_model(simulator, dump)]
    inputs = (dump.embedding, *dump.layers)
    stages = [Stage(dump.tokens, range(0), "stream", dump.embedding)] if dump.embedding else []
    sharers: tuple[Stage, ...] = ()
    for layer, output in enumerate(dump.layers):
        stages.append(Stage(dump.tokens, range(layer, layer + 1), "stream", output, inputs[layer], sharers=sharers))
        sharers += (stages[-1],) * simulator.spec.blocks[layer].shares
    last, head = (
        stages.pop(),
        Stage(dump.tokens, range(len(dump.layers), len(dump.layers)), "logits", dump.logits, dump.layers[-1]),
    )
    # transformers gives its last hidden state after the final norm. One fault cannot spoil both sides of that state.
    plain, normed = (last, head), (replace(last, end="normed"), replace(head, input_normed=True))
    if simulator.spec.streams > 1:
        return [*stages, *(normed if last.output.array.shape[1] == simulator.spec.width else plain)]
    return [*stages, *min(plain, normed, key=lambda ends: min(_distance(simulator, stage) for stage in ends))]


def _distance(simulator: Simulator, stage: Stage) -> float:
    values = simulator.run(stage, Trial()).values
    return float(np.median(np.std(stage.output.array - values, axis=1) / (np.std(values, axis=1) + 1e-300)))


def judge_stage(simulator: Simulator, stage: Stage, profile: Profile, peers: int) -> list[Judgement]:
    """By the declared arithmetic, and where llama.cpp has plainly not rounded its activations, by the finer one."""
    declared = judge(simulator, stage, profile, peers)
    if profile.precision != Precision.LLAMA_CPP or not profile.narrows or not (rows := _batched_rows(declared)):
        return [declared]
    return [
        declared,
        judge(simulator, stage.until(stage.first_position + rows), replace(profile, through_blas=True), peers),
    ]


def _batched_rows(judgement: Judgement) -> int:
    """How many of the first rows are so far below the floor that they went through BLAS. Later ones may be decoded."""
    scores = judgement.scores.positions
    if len(scores) < BLAS_LEAST or (level := np.median(scores[:BLAS_LEAST])) > WELL_BELOW:
        return 0
    rounded = scores > max(WELL_BELOW / 2, 2.5 * level)
    share_from = np.cumsum(rounded[::-1])[::-1] / np.arange(len(scores), 0, -1)
    rows = next(iter(np.flatnonzero(rounded & (share_from > 0.7))), len(scores))
    return int(rows) if rows >= BLAS_LEAST else 0
