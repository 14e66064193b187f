"""The prune recipe's middle phase: from a specialised model to its masks and its refitted down projections."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxref.hooks.patches import Capturer
from jaxref.hooks.sites import Holds
from jaxref.kernels.tiles import round_up
from jaxref.model import Model
from jaxref.running.executor import Executor, Pass
from jaxref.running.options import Options
from jaxref.spec import Spec
from jaxref.weights.matrix import LowRank, Matrix
from jaxref_training.chunk_file import ChunkFile, Chunks
from jaxref_training.loss import batch_of
from jaxref_training.methods import Trained, with_skill
from jaxref_training.progress import Display
from jaxref_training.sampling import MOST_TEXTS, continued
from jaxref_training.settings import BakeSettings
from jaxref_training.surgery import refit
from jaxref_training.widths import Part

WIDER = 0.25  # the size of each wider text, as a share of the corpus's
SCRAMBLED = 0.25  # the share of tokens that are drawn at random
PROMPT, SAMPLE, HEALING_TEXT = 8, 128, 256  # tokens
SAMPLES_AT_ONCE = 32
TOKENS_AT_ONCE = 1024
UNROUTED = 0.1  # what a token counts for at an expert that the router did not send it to

Sampling = Mapping[str, Any]  # arguments of `generate`
Moments = dict[str, np.ndarray]  # by the role of a down projection: [*experts, neurons, neurons], in float64


def texts_to_fit(
    base: Model, training: ChunkFile, settings: BakeSettings, sampling: Sampling | None = None
) -> list[Chunks]:
    """Chunks from all over the corpus, and wider text, which wakes the neurons that the corpus happens not to need."""
    own = training[_spread(len(training), min(math.ceil(settings.prune_tokens / settings.chunk), len(training)))]
    some, size = own[_spread(len(own), math.ceil(WIDER * len(own)))], WIDER * len(own) * settings.chunk
    return [own, _scrambled(some, base.spec.vocab, settings.seed), _sampled(base, own, size, settings, sampling)]


def _spread(total: int, count: int) -> np.ndarray:
    return np.linspace(0, total, count, endpoint=False).astype(int)


def _scrambled(chunks: Chunks, vocab: int, seed: int) -> Chunks:
    random, shape = np.random.default_rng(seed), chunks.tokens.shape
    drawn = (random.random(shape) < SCRAMBLED) & (np.arange(shape[1]) > 0)
    return replace(chunks, tokens=np.where(drawn, random.integers(0, vocab, shape, np.int32), chunks.tokens))


def _sampled(base: Model, chunks: Chunks, size: float, settings: BakeSettings, sampling: Sampling | None) -> Chunks:
    """What the base writes, at temperature 1, after the first few tokens of some chunks."""
    count = math.ceil(size / (length := min(SAMPLE, settings.chunk)))
    rows, texts = min(count, SAMPLES_AT_ONCE), []
    prompts = chunks.tokens[_spread(len(chunks), round_up(count, rows)), : min(PROMPT, length // 2)]
    for number, group in enumerate(prompts.reshape(-1, rows, prompts.shape[1])):
        usual = {"temperature": 1.0, "key": jax.random.fold_in(jax.random.key(settings.seed), number)}
        texts.append(continued(base, group, length, settings.dtype, **sampling or usual))
    return Chunks(tokens := np.concatenate(texts), np.ones(tokens.shape, bool))


def texts_to_heal_on(unpruned: Model, training: ChunkFile, settings: BakeSettings) -> Chunks:
    """Its own continuations of the corpus. It half knows the corpus by heart, so fresh text teaches more."""
    count, length = min(settings.heal_steps * settings.batch, MOST_TEXTS), min(HEALING_TEXT, settings.chunk)
    prompts, key = (
        training[_spread(len(training), count)].tokens[:, : min(PROMPT, length // 2)],
        jax.random.key(settings.seed),
    )
    tokens = continued(unpruned, prompts, length, settings.dtype, temperature=1.0, key=key)
    return Chunks(tokens, np.broadcast_to(np.arange(length) > 0, tokens.shape))


def moments_by_layer(model: Model, texts: Sequence[Chunks], dtype: np.dtype) -> Iterator[Moments]:
    """Σ h hᵀ of what each down projection reads. Only the residual streams, and one layer's moments, are held."""
    executor = Executor(model)
    batches = (each for chunks in texts for each in _batches(model.spec, chunks, dtype))
    passes = [executor.embed(span, None, options) for span, options in batches]
    for layer in range(model.spec.layers):
        downs = (weight for weight in model.spec.weights_of(layer).values() if weight.by_column)
        moments = {down.name: np.zeros((*down.shape[:-2], down.shape[-1], down.shape[-1])) for down in downs}
        for number, current in enumerate(passes):
            if layer in model.spec.routers:
                _read_block(executor, replace(current), layer, moments, _in_turn(executor, current, layer, number))
            _read_block(executor, current, layer, moments)
        yield moments


def _batches(spec: Spec, chunks: Chunks, dtype: np.dtype) -> Iterator[tuple]:
    time = chunks.tokens.shape[1]
    rows = int(np.clip(TOKENS_AT_ONCE // time, 1, len(chunks)))
    for start in range(0, len(chunks), rows):
        span = batch_of(spec, part := chunks[start : start + rows], dtype, rows=rows).span
        yield span.replace(lengths=span.lengths * (np.arange(rows) < len(part))), Options(span.tokens.shape[1], dtype)


def _in_turn(executor: Executor, current: Pass, layer: int, number: int) -> np.ndarray:
    """Routes that deal the tokens out evenly, so that an expert which the text seldom visits is measured too."""
    router, (batch, time) = executor.spec.routers[layer], current.span.tokens.shape
    shape = router.shape(batch, time, time)
    return ((np.arange(np.prod(shape)) + number) % router.experts).reshape(shape).astype(np.int32)


def _read_block(
    executor: Executor, current: Pass, layer: int, moments: Moments, forced: np.ndarray | None = None
) -> None:
    """Takes `current` through one block, and adds to `moments`. Under `forced` routes, only to those of the experts."""
    sites, router = executor.spec.sites_of(layer).values(), executor.spec.routers.get(layer)
    operands = {site.role: site.name for site in sites if site.holds is Holds.OPERAND and site.role in moments}
    watcher = Capturer(frozenset([*operands.values(), *([router.name] if router else [])]))
    routes: dict = {} if forced is None else {layer: forced}
    executor.run_blocks(
        current, replace(current.options, routes=routes, observers={layer: (watcher,)}), range(layer, layer + 1)
    )
    valid = np.asarray(current.span.valid)
    seen = {name.partition(".")[2]: np.asarray(current.captured.pop(name))[valid] for name in list(current.captured)}
    for role, total in moments.items():
        hidden = seen[operands[role]]
        if router and total.ndim > 2:
            for expert in np.unique(seen[router.name]):
                rows = hidden[seen[router.name] == expert]
                total[expert] += (1 if forced is None else UNROUTED) * (rows.T @ rows)
        elif forced is None:
            total += hidden.T @ hidden


def pruned(model: Model, texts: list[Chunks], removed: Mapping[Part, int], dtype: np.dtype, show: Display) -> Trained:
    """Under a skill's names. The factors of a down projection include those that it already has."""
    found: Trained = {}
    for layer, moments in enumerate(moments_by_layer(model, texts, dtype)):
        for role in list(moments):
            part = str(model.spec.weights_of(layer)[role].neurons)
            if count := removed.get((layer, part)):
                alive, factors = _refitted(model.blocks[layer][role], moments.pop(role), count, dtype)
                arrays = found.setdefault(layer, {})
                arrays |= {f"{part}mask": alive, f"{role}.up": factors.up, f"{role}.down": factors.down}
        show("prune", layer + 1, model.spec.layers)
    return found


def _refitted(weight: Matrix, moments: np.ndarray, count: int, dtype: np.dtype) -> tuple[np.ndarray, LowRank]:
    """Each expert of a stack is refitted by itself."""
    *stack, rows, columns = weight.shape
    adapter = weight.low_rank or LowRank(np.zeros((*stack, 0, columns)), np.zeros((*stack, rows, 0)))  # type: ignore[arg-type]
    ups, downs, members = np.asarray(adapter.up, np.float64), np.asarray(adapter.down, np.float64), []
    for index in np.ndindex(*stack):
        stored = weight.replace(low_rank=None).member(*index) if index else weight
        values = np.asarray(stored.values(dtype), np.float64) + ups[index] @ downs[index]
        alive, up, down = refit(values, moments[index], count)
        members.append((alive, np.hstack([ups[index], up], dtype="f4"), np.vstack([downs[index], down], dtype="f4")))
    alive, up, down = (np.reshape(each, (*stack, *each[0].shape)) for each in zip(*members, strict=True))
    return alive, LowRank(down, up)  # type: ignore[arg-type]


def with_changes(model: Model, found: Trained, dtype: np.dtype) -> Model:
    """`found` has masks and factors under a skill's names."""
    blocks = (with_skill(each, found.get(at, {}), dtype) for at, each in enumerate(model.blocks))
    return model.replace(blocks=tuple(blocks))
