"""The prune recipe's last phase: from a specialised model to its masks and its refitted down projections."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from jaxref.generation.sampling import Sampler
from jaxref.kernels.tiles import round_up
from jaxref.model import Model
from jaxref.weights.matrix import LowRank, Matrix
from jaxref_training.chunk_file import ChunkFile, Chunks
from jaxref_training.methods import Lora, Trained, with_skill
from jaxref_training.moments import moments_by_layer
from jaxref_training.progress import Progress
from jaxref_training.sampling import continued
from jaxref_training.settings import BakeSettings
from jaxref_training.surgery import refit
from jaxref_training.widths import Part

WIDER = 0.25  # the size of each wider text, as a share of the corpus's
SCRAMBLED = 0.25  # the share of tokens that are drawn at random
PROMPT, SAMPLE = 8, 128  # tokens
SAMPLES_AT_ONCE = 32


def weakened(adapters: Trained, settings: BakeSettings) -> Trained:
    """Under a skill's names. The last part of the way from the base fits the corpus, at a cost to all other text."""
    weaker = Lora(replace(settings, lora_alpha=settings.lora_alpha * settings.adapter_share))
    return {layer: weaker.for_skill(arrays) for layer, arrays in adapters.items()}


def texts_to_fit(base: Model, training: ChunkFile, settings: BakeSettings) -> list[Chunks]:
    """Chunks from all over the corpus, and wider text, which wakes the neurons that the corpus happens not to need."""
    own = training[_spread(len(training), min(math.ceil(settings.prune_tokens / settings.chunk), len(training)))]
    some = own[_spread(len(own), math.ceil(WIDER * len(own)))]
    return [own, _scrambled(some, base.spec.vocab, settings.seed), _sampled(base, own, settings)]


def _spread(total: int, count: int) -> np.ndarray:
    return np.linspace(0, total, count, endpoint=False).astype(int)


def _scrambled(chunks: Chunks, vocab: int, seed: int) -> Chunks:
    random, shape = np.random.default_rng(seed), chunks.tokens.shape
    drawn = (random.random(shape) < SCRAMBLED) & (np.arange(shape[1]) > 0)
    return replace(chunks, tokens=np.where(drawn, random.integers(0, vocab, shape, np.int32), chunks.tokens))


def _sampled(base: Model, chunks: Chunks, settings: BakeSettings) -> Chunks:
    """What the base writes, at temperature 1, after the first few tokens of some chunks."""
    length, sampler = min(SAMPLE, settings.chunk), Sampler(1.0, seed=settings.seed)
    count = math.ceil(WIDER * len(chunks) * settings.chunk / length)
    rows = min(count, SAMPLES_AT_ONCE)
    prompts = chunks.tokens[_spread(len(chunks), round_up(count, rows)), : min(PROMPT, length // 2)]
    batches = prompts.reshape(-1, rows, prompts.shape[1])
    tokens = np.concatenate([continued(base, each, length, np.dtype(settings.dtype), sampler) for each in batches])
    return Chunks(tokens, np.ones(tokens.shape, bool))


def pruned(
    model: Model, texts: list[Chunks], removed: Mapping[Part, int], dtype: np.dtype, show: Callable[[Progress], None]
) -> Trained:
    """Under a skill's names. The factors of a down projection include those that it already has."""
    found: Trained = {}
    for layer, moments in enumerate(moments_by_layer(model, texts, dtype)):
        for role in list(moments):
            part = str(model.spec.weights_of(layer)[role].neurons)
            if count := removed.get((layer, part)):
                alive, factors = _refitted(model.blocks[layer][role], moments.pop(role), count, dtype)
                arrays = found.setdefault(layer, {})
                arrays |= {f"{part}mask": alive, f"{role}.up": factors.up, f"{role}.down": factors.down}
        show(Progress("prune", layer + 1, model.spec.layers))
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
