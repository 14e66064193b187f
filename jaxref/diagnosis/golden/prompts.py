"""Token ids that reach every feature of a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxref.diagnosis.features import EXPERTS, features_of, most_tokens, not_exercised_by
from jaxref.errors import InputError
from jaxref.hooks.routing import ROUTING, Rerouter
from jaxref.kernels.precision import in_x64
from jaxref.kernels.span import Span
from jaxref.kernels.tiles import bucket
from jaxref.running.advancing import empty_state
from jaxref.running.executor import Executor, Pass
from jaxref.running.options import Options
from jaxref.running.reader import Reader
from jaxref.spec import Spec
from jaxref.state import require_positions

SHORTEST, LONGEST = 128, 1 << 20  # the shortest spans two of a recurrent kernel's usual chunks
ORDINARY_IDS = 30_000  # a large vocabulary ends in padding, and in tokens that stand for images
VISITS = 4  # that each expert would get, if all got as many
DOUBLINGS = 4
CANDIDATES, MOST_BATCHES = 8, 16  # that are tried for each position


class Prompt(NamedTuple):
    tokens: np.ndarray
    not_exercised: tuple[str, ...]


def length_for(spec: Spec, asked: int | None = None) -> int:
    """A feature that acts on only the last token or two would change too little."""
    needs = [feature.after * 5 // 4 for feature in features_of(spec)]
    needs += [VISITS * site.experts // (site.axes[-1][1] or 1) for site in spec.routers.values()]
    if (length := asked or min(max([SHORTEST, *needs]), most_tokens(spec))) > LONGEST:
        raise InputError(
            f"the prompt would have {length:,} tokens, and the limit is {LONGEST:,}: give a shorter --length"
        )
    require_positions(spec, length)
    return length


def random_ids(spec: Spec, length: int, bos: int | None, seed: int) -> np.ndarray:
    tokens = np.random.default_rng(seed).integers(min(spec.vocab, ORDINARY_IDS), size=length, dtype=np.int32)
    tokens[0] = tokens[0] if bos is None else bos
    return tokens


@in_x64
def reaching_prompt(executor: Executor, length: int | None, bos: int | None, seed: int) -> Prompt:
    """Only a model with experts is run. Unless a `length` is asked for, the prompt grows until it has met them all."""
    spec, first = executor.spec, length_for(executor.spec, length)
    lengths = [min(first << times, most_tokens(spec), LONGEST) for times in range(DOUBLINGS + 1)]
    for time in [length] if length else dict.fromkeys(lengths):
        tokens, pieces = random_ids(spec, time, bos, seed), {layer: list[np.ndarray]() for layer in _routed(spec)}
        for _, finished in Reader(executor).read([tokens], _recording(spec, time), final=True) if pieces else ():
            for layer, routing in _routings(finished).items():
                pieces[layer].append(np.asarray(routing.routes)[0, : int(finished.span.lengths[0])])
        idle = not_exercised_by(spec, time, {layer: np.concatenate(each) for layer, each in pieces.items()})
        if EXPERTS not in idle:
            break
    return Prompt(tokens, idle)


def clear_of_ties(
    executor: Executor, tokens: np.ndarray, margins: Mapping[int, np.ndarray], kept: int, seed: int
) -> np.ndarray:
    """After the first `kept`, other tokens, at which each router wins its cuts by these `margins` if any token does.

    Of the tokens that would do for a position, it takes the one whose experts have been chosen least.
    """
    spec, random, tokens = executor.spec, np.random.default_rng(seed), tokens.copy()
    reader, options = Reader(executor), _recording(spec, len(tokens))
    reader.state = empty_state(executor, CANDIDATES, bucket(len(tokens)), options.dtype)
    visits = {layer: np.zeros(spec.routers[layer].experts) for layer in margins}

    def tried(candidates: np.ndarray) -> list[tuple[float, float, int]]:
        """Each one's narrowest win, as a share of what is asked, and what it brings. The state stays as it is."""
        span = Span.of(list(candidates[:, None]), 1, reader.positions, len(tokens))
        found = _routings(executor.run(span, reader.state, options))
        wins = [(np.asarray(found[at].margin)[:, 0] / margins[at]).min(axis=1, initial=1) for at in margins]
        rarities = [((1 + visits[at][np.asarray(found[at].routes)[:, 0]]) ** -4).sum(axis=1) for at in margins]
        return list(zip(np.min(wins, axis=0), np.sum(rarities, axis=0), candidates, strict=True))

    for position in range(len(tokens)):
        best = -1.0, 0.0, int(tokens[position])
        needs_new_expert = 2 * position > len(tokens) and not all(each.all() for each in visits.values())
        for _ in range(MOST_BATCHES if position >= kept else 0):
            best = max(best, *tried(random.integers(min(spec.vocab, ORDINARY_IDS), size=CANDIDATES)))
            if best[0] >= 1 and best[1] >= needs_new_expert:
                break
        tokens[position] = best[2]
        for _, finished in reader.read([tokens[position : position + 1]] * CANDIDATES, options):
            for layer, routing in _routings(finished).items():
                visits[layer][np.asarray(routing.routes)[0, 0]] += 1
    return tokens


def _routed(spec: Spec) -> list[int]:
    return [layer for layer in range(spec.layers) if layer in spec.routers]


def _recording(spec: Spec, context: int) -> Options:
    return Options(context, hooks=dict.fromkeys(spec.routers, (Rerouter(True, None, None),)))


def _routings(finished: Pass) -> dict[int, Any]:
    return {layer: record[ROUTING] for layer, record in enumerate(finished.records) if ROUTING in record}
