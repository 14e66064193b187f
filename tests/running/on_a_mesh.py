"""Run by test_sharding.py in a process with four virtual devices. It fails unless they give what one device does."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import jaxref
from jaxref import lora
from tests.architectures.variants import family_config
from tests.cases import random_tokens

AXES = "data", "experts"
TOKENS, LENGTHS = random_tokens(4, 9), np.array([9, 4, 7, 9])
SMALL = {"model_type": "qwen3_moe", "vocab_size": 256, "hidden_size": 16, "moe_intermediate_size": 8}
SMALL |= {"num_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
SMALL |= {"num_key_value_heads": 1}


def with_gradient(function):
    """`function` gives a number for each row, and whatever else is to be compared."""

    def summed(*arguments):
        numbers, rest = function(*arguments)
        return numbers.sum(), rest

    return jax.grad(summed, has_aux=True)


def scored(model, tokens, lengths):
    scores = jaxref.log_probs(model, tokens, lengths)
    return scores.sum(axis=1), scores


def read(model, tokens, lengths):
    out = jaxref.forward(model, jaxref.init_state(model.spec, len(tokens), 16), tokens, lengths)
    return jnp.square(out.logits).mean(axis=(1, 2)), (out.logits, out.state)


def steered(trained, tokens, own):
    """With a LoRA, packed rows, and a hook that closes over a vector for all the rows and one for each."""
    model, factors, vector = trained

    def steer(x, at):
        return (x + vector * at.mask[..., None]).at[:, 3].set(own)

    positions = jnp.zeros_like(tokens) + np.arange(9) % 5
    scores = jaxref.log_probs(lora.apply(model, factors), tokens, hooks={"embedding": steer}, position_ids=positions)
    return scores.sum(axis=1), scores


def sampled(model, tokens, keys):
    return jaxref.generate(model, tokens, 3, temperature=1.0, key=keys)


def compare(function, common, rows, differentiated=True):
    """On explicit axes with every weight split, and under a `shard_map` of one axis, while the other repeats it."""
    mesh = jax.make_mesh((2, 2), AXES)
    whole = functools.partial(jax.device_put, device=jax.NamedSharding(mesh, P()))

    def split(each):
        if isinstance(each, jaxref.Model):
            return jax.device_put(each, jaxref.shardings(each, mesh, weights=AXES, experts="experts"))
        return whole(each)

    def run(function, common, axes=None):
        own = jax.device_put(rows, jax.NamedSharding(mesh, P(axes))) if axes else rows
        return jax.jit(with_gradient(function) if differentiated else function)(common, *own)

    expected = jax.device_get(run(function, common))
    in_specs = (P(), *[P("data")] * len(rows))
    with jax.set_mesh(mesh):
        explicit = run(function, jax.tree.map(split, common, is_leaf=lambda each: isinstance(each, jaxref.Model)), AXES)
        mapped = run(jax.shard_map(function, in_specs=in_specs, out_specs=P("data")), whole(common), "data")
    assert jax.tree.leaves(explicit)[-1].sharding.spec[0] == AXES
    for found in (explicit, mapped):
        for own, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert np.isfinite(wanted).all()
            np.testing.assert_allclose(own, wanted, rtol=0, atol=1e-10 * np.abs(wanted).max(initial=1))


def model_of(config):
    """Its biases and gains are moved, so that none hides a fault by being 0 or 1."""
    model, random = jax.device_get(jaxref.init(config, jax.random.key(0))), np.random.default_rng(0)
    return jax.tree.map(lambda leaf: leaf + random.normal(0, 0.05, leaf.shape), model)


def main(family=None):
    jax.config.update("jax_enable_x64", True)
    model = model_of(family_config(family) if family else SMALL)
    if family:
        compare(scored, model, [TOKENS, LENGTHS])
        compare(read, model, [TOKENS, LENGTHS])
    else:
        factors = jax.tree.map(lambda each: each + 0.1, lora.init(model, jax.random.key(1), "*.expert_up", rank=2))
        vectors = np.random.default_rng(0).normal(size=(5, 16))
        compare(steered, (model, factors, vectors[0]), [TOKENS, vectors[1:]])
        compare(sampled, model, [TOKENS, jax.random.split(jax.random.key(0), 4)], differentiated=False)
        mesh = jax.make_mesh((4,), ("data",))
        split = jax.device_put(model, jaxref.shardings(model, mesh, weights="data"))
        assert all(len(leaf.devices()) == 1 for leaf in jax.tree.leaves(jaxref.load(split)))


if __name__ == "__main__":
    main(*sys.argv[1:])
