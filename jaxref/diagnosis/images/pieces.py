"""A tower's pieces, each as a model of its own whose embeddings are given, so that `ForwardCheck` can judge it."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax import Array

from jaxref.diagnosis.dumps.dump import Dump
from jaxref.diagnosis.dumps.values import Values, contexts_of
from jaxref.diagnosis.engine.simulator import Trial
from jaxref.kernels.span import GivenEmbeddings, Span, pad_time
from jaxref.layers.block import Block, BlockState, Sublayer
from jaxref.layers.declaration import Declarations, Scope, Weight, by_name, prefixed
from jaxref.layers.vision import Merger, PatchEmbedding, prefixes_of
from jaxref.loading.layout import Layout
from jaxref.model import Model
from jaxref.running.executor import Executor
from jaxref.running.images import AT_ENDS
from jaxref.running.patches import Patches
from jaxref.running.watching import named_sites
from jaxref.spec import VISION, Head, Norm, Spec
from jaxref.weights.matrix import Matrix, Weights

EMBEDDING = f"{VISION}.embedding"
END = "end."  # before the sites of an `Alone`, so that none is taken for the stream after a block
# The values at one of the tower's sites, [rows, width], as a run with a trial's arithmetic makes them from the pixels.
Computed = Callable[[str, Trial], Any]


@dataclass(frozen=True)
class Alone(Block):
    """Gives what one of a tower's ends makes of the stream, in place of the stream."""

    sublayers: tuple[Sublayer, ...] = field(default=(), kw_only=True)
    end: PatchEmbedding | Merger = field(kw_only=True)

    streams = 1

    def apply(self, stream: Array, state: BlockState, at: Scope) -> tuple[Array, BlockState]:
        return self.end.apply(stream, at.within(END)), state

    def declare(self, width: int) -> Declarations:
        return prefixed(self.end.declare(), END, "")


@dataclass(frozen=True)
class Piece:
    executor: Executor
    dump: Dump
    patches: Patches
    reads: Callable[[Trial], Any]  # its input, [rows, width]
    prefix: str  # of its sites' whole names, where the model of its own has the number of a layer
    by_patch: bool  # or else it has a row for each token
    after: str | None  # the site that it reads, if the engine did not give that

    @property
    def axis_of_pair(self) -> tuple[int, ...]:
        return self.patches.ends.rope_axes

    def into(self, span: Span, trial: Trial) -> Span:
        time = span.tokens.shape[1]
        given = GivenEmbeddings(pad_time(self.reads(trial)[None], time), np.ones((1, time), bool))  # type: ignore[arg-type]
        return (self.patches.span(time) if self.by_patch else span).replace(embeddings=given)

    def in_words(self, sentence: str) -> str:
        """A sentence about the model of its own, as one about the tower."""
        if isinstance(self.executor.spec.blocks[0], Alone):
            sentence = re.sub(r",? in (every layer|layer 0)", "", sentence)
            sentence = re.sub(rf"\b(0\.)?{re.escape(END)}(?=\w)", self.prefix, sentence)
        else:
            sentence = re.sub(r"(?<![\w.])\d+\.[a-z]", lambda site: self.prefix + site[0], sentence)
        return f"In {'the vision tower' if self.by_patch else self.prefix[:-1]}: {sentence}"

    def whole_name(self, site: str) -> str:
        return self.prefix + site.removeprefix(f"0.{END}")


def pieces_of(tower: Executor, patches: Patches, given: Mapping[str, Values], computed: Computed) -> Iterator[Piece]:
    """In the order of computation, those of which the engine has `given` any site."""
    spec, ends, held = tower.spec, patches.ends, tower.held
    places, width = spec.places(VISION), ends.patches.width
    # Equal patches make equal errors, as equal tokens do.
    pixels = np.asarray(patches.pixels, np.float64)
    kinds = np.unique(pixels, axis=0, return_inverse=True)[1]

    def piece(blocks: Any, weights: Callable[[], Any], prefix: str, source: str | None, rows: Any = None) -> Any:
        """`rows` picks the rows of the `source` site that make each row of its input."""

        def arranged(values: Any) -> Any:
            return values if rows is None else values[rows].reshape(len(rows), -1)

        fed = given.get(source or "")
        fed = fed and replace(fed, array=arranged(fed.array))

        def reads(trial: Trial) -> Any:
            return pixels if source is None else fed.array if fed else arranged(computed(source, trial))

        columns = pixels.shape[1] if source is None else width * (1 if rows is None else rows.shape[1])
        own = Spec(spec.family, spec.format, 1, columns, tuple(blocks), Head(Norm(1.0), tied=True))
        tokens = (kinds if rows is None else np.unique(kinds[rows], axis=0, return_inverse=True)[1]).astype(np.int32)
        found = Piece(Executor(_model(own, ())), Dump(tokens, None), patches, reads, prefix, rows is None, None)
        names = [name for name, (place, _) in named_sites(own).items() if place is not None]
        if not (sites := {name: given[whole] for name in names if (whole := found.whole_name(name)) in given}):
            return []
        sites = {"embedding": fed, **sites} if fed else sites
        sites = {name: replace(values, contexts=contexts_of(tokens)) for name, values in sites.items()}
        dump, after = Dump(tokens, None, sites=sites, unbroken=len(tokens)), None if fed else source
        return [replace(found, executor=Executor(_model(own, weights())), dump=dump, after=after)]

    def of_end(end: Any, roles: str) -> Callable[[], list[Weights]]:
        return lambda: [{role: held.weights_of(AT_ENDS)[roles + role] for role in by_name(Weight, end.declare())}]  # type: ignore[union-attr]

    yield from piece([Alone(end=ends.patches)], of_end(ends.patches, ""), f"{VISION}.", None)
    yield from piece(map(spec.part, places), lambda: map(held.weights_of, places), f"{VISION}.", EMBEDDING)  # type: ignore[union-attr]
    for (name, merger), source in zip(ends.mergers.items(), sources_of_mergers(spec), strict=True):
        sites, roles = prefixes_of(name)
        yield from piece([Alone(end=merger)], of_end(merger, roles), f"{VISION}.{sites}", source, patches.squares)


def sources_of_mergers(spec: Spec) -> list[str]:
    """The site that each reads, in the order of `VisionEnds.mergers`."""
    layers = [layer for layer, _ in spec.part(AT_ENDS).deepstack]  # type: ignore[union-attr]
    return [f"{VISION}.{layer}.out" for layer in (*layers, len(spec.places(VISION)) - 1)]


def _model(spec: Spec, blocks: Any) -> Model:
    """Its table is never read, and its head never run."""
    outer = {"embedding": Matrix(np.zeros((1, spec.width)), "F64", spec.width), "norm": np.ones(spec.width)}  # type: ignore[arg-type]
    return Model(spec, Layout({}, ()), outer, tuple(blocks))
