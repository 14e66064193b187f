"""Cuts a dump into stages that can be judged alone. A stage ends at each array that the engine gave."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jaxref.diagnosis.dumps.dump import Dump
from jaxref.diagnosis.dumps.sites import normed_stream, stream_after
from jaxref.diagnosis.dumps.values import Values, require_same
from jaxref.diagnosis.engine.simulator import Simulator, Stage, Trial
from jaxref.diagnosis.engine.substitution import Substitute
from jaxref.diagnosis.floors.judgement import thinned
from jaxref.running.watching import named_sites
from jaxref.spec import Spec

COMPARED_ROWS = 64

# Stages that begin at the same stream, and that one run of the last of them gives together.
Stretch = list[Stage]


def stretches_of(simulator: Simulator, dump: Dump) -> list[Stretch]:
    """Each operation is fed the engine's own inputs, so errors do not pile up and nothing goes unjudged."""
    given = {"embedding": dump.embedding} if dump.embedding else {}
    given |= {stream_after(layer): values for layer, values in enumerate(dump.layers[:-1])}
    if dump.layers:
        given[_name_of_last_layer(simulator, dump, given)] = dump.layers[-1]
    twice = sorted(given.keys() & dump.sites.keys())
    for name in twice:
        require_same(name, given[name], dump.sites[name])
    longer = {name: given[name] for name in twice if len(given[name].array) > len(dump.sites[name].array)}
    return _cut(simulator.spec, dump, {**given, **dump.sites, **longer})


def _cut(spec: Spec, dump: Dump, given: Mapping[str, Values]) -> list[Stretch]:
    """A stream that is known at every position ends a stretch, and begins the next. Other values are fed on the way."""
    tokens, embedding = dump.tokens, given.get("embedding")
    stretches = [[Stage(tokens, range(0), "stream", embedding, site="embedding")]] if embedding else []
    first, source, normed, sharers = 0, embedding, False, tuple[Stage, ...]()
    stretch, fed = Stretch(), dict[str, Substitute]()
    # Among sites, the final norm is one more operation, with an error of its own.
    ends = {stream_after(layer) for layer in range(spec.layers)} | (set() if dump.sites else {normed_stream(spec)})
    for name, (place, site) in named_sites(spec).items():
        if name == "embedding" or (values := dump.logits if name == "logits" else given.get(name)) is None:
            continue
        layers = range(first, spec.layers if place is None else place + 1)
        stage = Stage(tokens, layers, "site", values, source, normed, sharers, name, fed, place, unbroken=dump.unbroken)
        if name == "logits":
            stretch.append(replace(stage, end="logits", site=None))
        elif len(values.array) == len(tokens) and name in ends:
            stretch.append(replace(stage, end="normed" if place is None else "stream"))
            stretches.append(stretch)
            sharers += (stretch[-1],) * any(spec.blocks[layer].shares for layer in layers)
            first, source, normed, stretch, fed = layers.stop, values, place is None, [], {}
            sharers = sharers if first < spec.layers else ()
        else:
            stretch.append(stage)
            fed[name] = Substitute.of(site, values, len(tokens))  # the stretch's stages share it, and so share programs
    return [*stretches, stretch] if stretch else stretches


def _name_of_last_layer(simulator: Simulator, dump: Dump, earlier: Mapping[str, Values]) -> str:
    """transformers gives its last hidden state after the final norm. One fault cannot spoil both sides of it."""
    spec, last = simulator.spec, dump.layers[-1]
    names = stream_after(spec.layers - 1), normed_stream(spec)
    if spec.streams > 1:
        return names[last.array.shape[1] == spec.width]

    cuts = {name: itertools.chain(*_cut(spec, dump, {**earlier, name: last})) for name in names}
    stages = [(name, stage) for name in names for stage in cuts[name] if stage.site in (name, None)]
    stages.sort(key=lambda each: not each[1].layers)  # so that a streamed block is read once, and then the head
    distances = [(name, _distance(simulator, thinned(stage))) for name, stage in stages]
    return min(names, key=lambda name: min(distance for own, distance in distances if own == name))


def _distance(simulator: Simulator, stage: Stage) -> float:
    if stage.end == "logits" and not stage.layers:
        stage = stage.until(stage.first_position + int(stage.output.counts().argmax()) + COMPARED_ROWS)
    distances = relative_distances(stage.output, simulator.run(stage, Trial()).values)
    return float(np.median(distances)) if len(distances) else np.inf


def relative_distances(given: Values, own: np.ndarray) -> np.ndarray:
    """The spread of the error over that of the model's values, in each row that has two known entries."""
    rows = given.counts() > 1
    known, own = True if given.known is None else given.known[rows], own[rows]
    with np.errstate(all="ignore"):
        ratios = np.std(given.array[rows] - own, axis=1, where=known) / (np.std(own, axis=1, where=known) + 1e-300)
    return np.nan_to_num(ratios, nan=np.inf)
