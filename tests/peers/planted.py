"""Faults planted in transformers. Each is a function of the engine, and of a monkeypatch that undoes it."""

import sys

import torch

from tests.cases import random_tokens
from tests.peers import transformers_runs

TOKENS = random_tokens(64, seed=5)
QUERIES, KEYS = torch.arange(len(TOKENS))[:, None], torch.arange(len(TOKENS))


def weights(ending, change):
    def plant(engine, patch):
        found = [weight for name, weight in engine.named_parameters() if name.endswith(ending)]
        assert found
        for weight in found:
            weight.data = change(weight.data.clone())

    return plant


def outputs(ending, change):
    def plant(engine, patch):
        found = [module for name, module in engine.named_modules() if name.endswith(ending)]
        assert found
        for module in found:
            module.register_forward_hook(lambda module, inputs, output: change(output))

    return plant


def exchanged(one, other):
    def change(stack):
        stack[[one, other]] = stack[[other, one]]
        return stack

    return change


def one_scaled(member, factor):
    def change(stack):
        stack[member] *= factor
        return stack

    return change


def gate_for_up(engine, patch):
    mlp = engine.model.layers[1].mlp
    mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj


def attending(start, edit, layer=None):
    """Queries from `start` on get `edit(keys, values, sees, another request's keys and values)`."""

    def plant(engine, patch):
        source, others = sys.modules[type(engine).__module__], {}
        sound = source.eager_attention_forward

        def forward(module, queries, keys, values, mask, *more, **options):
            other = others.setdefault(module.layer_idx, (keys, values))
            heads, pattern = sound(module, queries, keys, values, mask, *more, **options)
            if layer in (None, module.layer_idx):
                keys, values, sees = edit(keys.clone(), values.clone(), mask == 0, other)
                mask = torch.where(sees, 0, torch.finfo(keys.dtype).min).to(keys.dtype)
                heads[:, start:] = sound(module, queries, keys, values, mask, *more, **options)[0][:, start:]
            return heads, pattern

        patch.setattr(source, "eager_attention_forward", forward)
        transformers_runs.dump(engine, random_tokens(len(TOKENS), seed=6))

    return plant


def masked(start, change, layer=None):
    return attending(start, lambda keys, values, sees, other: (keys, values, change(sees)), layer)


def stale(start, first, end, layer=None, heads=slice(None), share=1):
    def edit(keys, values, sees, other):
        for own, others in zip((keys, values), other, strict=True):
            own[:, heads, first:end] = share * others[:, heads, first:end]
        return keys, values, sees

    return attending(start, edit, layer)


def cached_as(start, rounded):
    return attending(start, lambda keys, values, sees, other: (rounded(keys), rounded(values), sees))


def int8_by_head(rows):
    step = rows.abs().amax(-1, keepdim=True) / 127
    return (rows / step).round() * step


def rope(angles):
    """`angles(positions, frequencies)`. The rope has no gain."""

    def plant(engine, patch):
        def tables(module, inputs, output):
            half = angles(QUERIES.float(), module.inv_freq.float()).float()
            whole = torch.cat([half, half], -1)[None]
            return whole.cos().to(output[0].dtype), whole.sin().to(output[0].dtype)

        engine.model.rotary_emb.register_forward_hook(tables)

    return plant


def unscaled_rope(engine, patch):
    rotary = engine.model.rotary_emb
    pairs = len(rotary.inv_freq)
    rotary.inv_freq, rotary.attention_scaling = 1e4 ** -(torch.arange(pairs) / pairs), 1.0


def short_factors(engine, patch):
    engine.config.rope_parameters["long_factor"] = engine.config.rope_parameters["short_factor"]


def overflowing(factor):
    """The norms square in float16. A tiny model's stream is small, so what they read is multiplied first."""

    def plant(engine, patch):
        def lost(module, inputs, output):
            finite = (factor * inputs[0].half()).square().isfinite().all(-1, keepdim=True)
            return output * finite

        for module in engine.modules():
            if type(module) is type(engine.model.norm):
                module.register_forward_hook(lost)

    return plant


def gains_in_bfloat16(engine, patch):
    """Gemma's gains are stored less 1."""
    weights("norm.weight", lambda gain: (1 + gain).bfloat16().float() - 1)(engine, patch)


def norms_by_shard(shards):
    """The norms of the queries and the keys span all the heads."""

    def by_shard(module, inputs, output):
        pieces = inputs[0].float().unflatten(-1, (shards, -1))
        normed = pieces * (pieces.square().mean(-1, keepdim=True) + module.variance_epsilon).rsqrt()
        return module.weight * normed.flatten(-2).to(output.dtype)

    def plant(engine, patch):
        for layer in engine.model.layers:
            layer.self_attn.q_norm.register_forward_hook(by_shard)
            layer.self_attn.k_norm.register_forward_hook(by_shard)

    return plant


def merged(start, shard_of_key, power):
    """Queries from `start` on attend to each shard alone, and weigh the results by exp(power * log-sum-exp)."""

    def plant(engine, patch):
        source = sys.modules[type(engine).__module__]
        sound = source.eager_attention_forward

        def forward(module, queries, keys, values, mask, *more, **options):
            heads, pattern = sound(module, queries, keys, values, mask, *more, **options)
            keys, values = (source.repeat_kv(each, module.num_key_value_groups).float() for each in (keys, values))
            scores = queries.float() @ keys.mT * module.scaling + mask
            parts = torch.stack([scores.where(shard_of_key == each, -1e30) for each in shard_of_key.unique()])
            weights = (power * parts.logsumexp(-1, keepdim=True)).softmax(0)
            heads[:, start:] = (weights * (parts.softmax(-1) @ values)).sum(0).transpose(1, 2)[:, start:]
            return heads, pattern

        patch.setattr(source, "eager_attention_forward", forward)

    return plant


def interleaved_by_key_head(engine, patch):
    """The engine takes a tensor of all the queries, keys and values for one that has each key head's together."""
    for layer in engine.model.layers:
        matrices = [getattr(layer.self_attn, f"{name}_proj").weight for name in "qkv"]
        heads = engine.config.num_key_value_heads
        pieces = torch.cat(matrices).unflatten(0, (heads, -1)).split([len(each) // heads for each in matrices], 1)
        for matrix, piece in zip(matrices, pieces, strict=True):
            matrix.data = piece.flatten(0, 1)


def cut_to_fp8(rows):
    fraction, exponent = rows.float().frexp()
    return torch.ldexp((16 * fraction).trunc() / 16, exponent).to(rows.dtype)
