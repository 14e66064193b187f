"""Generates a checkpoint's tensors for a spec."""

from collections.abc import Iterator

import numpy as np

from jaxref.checkpoint.source import MemorySource
from jaxref.layers.declaration import Use, Weight
from jaxref.layers.hashed_experts import HashedExperts
from jaxref.loading.layout import lay_out, layer_prefix
from jaxref.loading.tables import ROUTE_TABLES, with_tables
from jaxref.spec import Spec

NO_TENSORS = MemorySource({})


def random_tensors(spec: Spec, seed: int = 0, dtype: type = np.float32) -> dict[str, np.ndarray]:
    """Of sizes that keep the stream near 1, so that no softmax saturates and every weight matters."""
    random, tensors = np.random.default_rng(seed), dict[str, np.ndarray]()
    constants = dict(_constants(spec, random))
    for _, _, placement in lay_out(with_tables(spec, MemorySource(constants))[0], NO_TENSORS, check=False):
        placement.write(_values(placement.declared, random).astype(dtype), tensors)
    return tensors | constants


def _values(weight: Weight, random: np.random.Generator) -> np.ndarray:
    noise = random.normal(size=weight.shape)
    if weight.use is Use.GAIN:
        return 1 - (weight.offset or 0) + noise / 5
    return noise * (weight.shape[-1] ** -0.5 if weight.is_matrix else 0.5)


def _constants(spec: Spec, random: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    for layer, block in enumerate(spec.blocks):
        prefix = layer_prefix(spec, NO_TENSORS, layer)
        if isinstance(experts := block.feed_forward, HashedExperts):
            yield prefix + ROUTE_TABLES[0], random.integers(0, experts.count, (spec.vocab, experts.chosen))
        if ngram := block.ngram:
            moduli, prefix = random.integers(50, 100, ngram.heads), f"{prefix}ple.ple_embedding."
            yield f"{prefix}ngram_heads_vocab_sizes", moduli
            yield f"{prefix}ngram_heads_offsets", moduli.cumsum() - moduli
            yield f"{prefix}layer_multipliers", random.integers(1 << 40, size=ngram.size)
