"""A source in which each quantised module's tensors are one packed tensor, under the name of its plain weight."""

import math
from dataclasses import replace

import numpy as np

from jaxref.checkpoint.quantised.module import Method, Module, Packed
from jaxref.checkpoint.scaled_tensors import ScaledSource
from jaxref.checkpoint.source import Source, TensorInfo
from jaxref.weights.schemes import CACHE_SCALES, Asks, Scheme, Unhandled

CODES = ("weight", "weight_packed", "qweight")
KEY_MAKERS = ("self_attn.k_proj", "self_attn.qkv_proj", "self_attn.kv_a_proj_with_mqa")
CACHE_BIASES = ("k_proj.k_bias", "v_proj.v_bias")


def joined(stored: Source, method: Method | None) -> Source:
    if method is None:
        return ScaledSource(stored, None)
    return ScaledSource(QuantisedSource(stored, method), method.fp8_block)


class QuantisedSource(Source):
    def __init__(self, stored: Source, method: Method) -> None:
        self._stored, self._packed = stored, dict[str, Packed]()
        tensors = dict(stored.tensors)
        for module in _modules(stored):
            packed = method.packed(module)
            if method.cache and module.name.endswith(KEY_MAKERS):
                _add_cache(module, method)
            name = module.tensor("weight")
            if packed and name in stored.tensors and name not in module.used:
                raise module.wrong("weight", "is stored both plain and quantised")
            for used in module.used:
                tensors.pop(used, None)
            if packed:
                self._packed[name] = packed
                nbytes = math.prod(packed.shape[:-1]) * sum(packed.format.sizes(packed.shape[-1]))
                tensors[name] = TensorInfo(packed.shape, packed.format.kind, nbytes)
            if module.asks and name in tensors:
                tensors[name] = replace(tensors[name], asks=module.asks, shared=module.shared)
        self.tensors = tensors

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        if name in self._packed:
            return self._packed[name].read(slice(start, stop))
        return self._stored.read(name, start, stop)


def _modules(source: Source) -> list[Module]:
    found = {}
    for name, info in source.tensors.items():
        module, _, part = name.rpartition(".")
        if part in CODES:
            found[module] = Module(module, source)
        elif part.endswith("_proj") and len(info.shape) == 3:
            found[name] = Module(name, source, bare=True)
    return list(found.values())


def _add_cache(module: Module, method: Method) -> None:
    """The cache's scales lie in the attention module, or in its projections. The matrix of the keys carries them."""
    attention = Module(module.name.rpartition(".")[0], module.source, used=module.used)
    own, cache = module.name.rpartition(".")[2], method.cache_of(attention.name)
    parts = {
        scale: attention.first(f"{letter}_scale", f"{letter}_proj.{letter}_scale", f"{own}.{letter}_scale", "kv_scale")
        for letter, scale in zip("kv", CACHE_SCALES.values(), strict=True)
    }
    if isinstance(cache, Scheme) and not (method.cache_scales_optional or all(map(attention.has, parts.values()))):
        cache = Unhandled("a static scale for the cache, but stores no k_scale and v_scale")
    if any(map(attention.has, CACHE_BIASES)):
        cache = Unhandled("a cache from which a stored bias is subtracted")
    module.asks = replace(module.asks or Asks(), cache=cache)
    if not isinstance(cache, Scheme):
        attention.pass_over(*parts.values(), *CACHE_BIASES, "k_zero_point", "v_zero_point")
        return
    for scale, part in parts.items():
        module.shared[scale] = attention.positive(part) if attention.has(part) else lambda: np.ones(1, np.float32)
