"""Takes a call's images through the vision tower, and gives its span what they add."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.hooks.modes import EXACT, Activations, Arithmetic
from jaxref.kernels.span import Span, pad_time
from jaxref.kernels.tiles import bucket
from jaxref.layers.vision import VisionEnds
from jaxref.loading.layout import Layout
from jaxref.loading.vision import UnreadTower, tower_of
from jaxref.model import Model
from jaxref.running import programs
from jaxref.running.executor import Executor, Pass
from jaxref.running.options import Options
from jaxref.running.patches import Patches
from jaxref.running.placeholders import Images, require_fit, with_images
from jaxref.running.programs import Flow, PartOperands
from jaxref.running.watching import all_sites
from jaxref.spec import ENDS, VISION, Spec, TowerLayer

AT_ENDS = TowerLayer(VISION, ENDS)


@dataclass(frozen=True)
class Seen:
    """What a tower made of some images."""

    spec: Spec
    patches: Patches
    features: tuple[Array, ...]  # [tokens, width] from its merger, and then from each of deepstack's
    captured: dict[str, Array] = field(default_factory=dict)  # each with one row, of all the patches or tokens

    def into(self, span: Span) -> Span:
        return with_images(self.spec, span, self.patches.grids, self.features)


def see(executor: Executor, span: Span, images: Images, options: Options) -> Seen:
    """The `options` are the call's. Nothing is run unless the images fit the span's placeholders."""
    patches, roundings = patches_for(executor.spec, span, images), roundings_in_tower(options.arithmetic)
    own = Options(0, options.dtype, roundings, watch=options.watch.in_tower)
    return through_tower(tower_executor(executor), patches, own)


def patches_for(spec: Spec, span: Span, images: Images) -> Patches:
    require_fit(spec, span, patches := Patches.of(tower_of(spec).ends, images))
    return patches


def roundings_in_tower(arithmetic: Arithmetic) -> Arithmetic:
    """It has no cache, and an engine rounds what its matrices read only where their own format asks for that."""
    by_format = arithmetic.activations in (Activations.GGML, Activations.CHECKPOINT)
    return Arithmetic(activations=arithmetic.activations) if by_format else EXACT


def tower_executor(executor: Executor) -> Executor:
    """Of the tower alone, on one device."""
    weights: Any = executor.weights
    if isinstance(weights, Model) and AT_ENDS in weights.towers:
        towers: Any = weights.towers
    else:
        towers = weights.unread_tower or UnreadTower()
        towers = towers.streamed() if executor.streams else towers
    return Executor(Model(executor.spec, Layout({}, ()), {}, (), towers=towers))


def through_tower(
    executor: Executor, patches: Patches, options: Options, each_block: Callable[[Any], Any] = lambda run: run
) -> Seen:
    """`each_block` transforms the function from a block's input to its output."""
    spec, ends, watch = executor.spec, patches.ends, options.watch
    count, tokens, captured = len(patches.places), len(patches.squares), dict[str, Array]()
    time, merged_time = (count, tokens) if watch.patches else (bucket(count), bucket(tokens))
    outer, span = executor.held.weights_of(AT_ENDS), patches.span(time)  # type: ignore[union-attr]
    starts = {name: f"{VISION}.{name}." for name in ends.mergers}

    def at_ends(program: Any, part: Any, own: Options, x: Array, span: Span) -> Array:
        own = own.for_call(spec, 1, x.shape[1], x.shape[1], in_tower=True)
        y, record = program(part, None, executor.operands(AT_ENDS, outer, own), (x, span))
        Pass(span, None, Flow(y, {}), own, captured=captured).take(AT_ENDS, record)
        return y

    def merged(name: str, stream: Array) -> Array:
        own = replace(options, watch=watch.only(lambda site: site.startswith(starts[name])))
        rows = Span.of([np.zeros(tokens, np.int32)], merged_time)
        return at_ends(_merged, (ends, name), own, joined(stream, patches, merged_time), rows)[0, :tokens]

    by_patch = replace(options, watch=watch.only(lambda site: not site.startswith(tuple(starts.values()))))
    by_patch, levels = by_patch.for_call(spec, 1, time, time, in_tower=True), list[Array]()
    stream = at_ends(_embedded, ends, by_patch, padded_pixels(patches, time, options.dtype), span)
    for layer, place in enumerate(spec.places(VISION)):

        def block(stream: Array, place: Any = place) -> Array:
            current = Pass(span, None, Flow(stream, {}), by_patch, captured=captured)
            executor.run_blocks(current, by_patch, [place])
            return current.stream

        stream = each_block(block)(stream)
        levels += [merged(f"deepstack.{len(levels)}", stream) for at, _ in ends.deepstack if at == layer]
    features = merged("merger", stream), *levels

    def trimmed(name: str) -> Array:
        rows = tokens if name.startswith(tuple(starts.values())) else count
        return captured[name][tuple(map(slice, all_sites(spec)[name][1].shape(1, rows, rows)))]

    return Seen(spec, patches, features, {name: trimmed(name) for name in watch.captures})


def padded_pixels(patches: Patches, time: int, dtype: np.dtype) -> Array:
    return jnp.asarray(pad_time(patches.pixels[None].astype(dtype), time))


def joined(stream: Array, patches: Patches, time: int) -> Array:
    """Each token's patches side by side, padded to `time` tokens."""
    return _taken(stream, pad_time(patches.squares[None], time))


@jax.jit
def _taken(stream: Array, squares: Array) -> Array:
    return stream[0, squares].reshape(*squares.shape[:2], -1)


@programs.program
def _embedded(ends: VisionEnds, operands: PartOperands, rows: tuple[Array, Span]) -> tuple[Array, Any]:
    ends, at = programs.scope_of(ends, 0, operands, rows[1])
    return ends.patches.apply(rows[0], at), at.record


@programs.program
def _merged(part: tuple[VisionEnds, str], operands: PartOperands, rows: tuple[Array, Span]) -> tuple[Array, Any]:
    ends, at = programs.scope_of(part[0], 0, operands, rows[1])
    return ends.merged(part[1], rows[0], at), at.record
