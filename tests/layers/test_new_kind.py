"""A kind of mixer and a family that the package has never heard of get every feature from their declarations."""

import json
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from safetensors.numpy import save_file

import jaxref
from jaxref.architectures import names, parts
from jaxref.architectures.family import Family
from jaxref.architectures.registry import FAMILIES, spec_from_config
from jaxref.hooks.sites import Holds, site
from jaxref.layers.declaration import Layer, weight
from jaxref.layers.linear import linear, projection
from jaxref.spec import Block
from jaxref_training import bake
from tests.cases import assert_close, random_tokens
from tests.diagnosis.engines import float32_dump, with_weight
from tests.tiny import random_tensors


class Average(struct.PyTreeNode):
    total: jax.Array


@dataclass(frozen=True)
class FadingAverage(Layer):
    """total ← exp(log_decay) total + value. Each layer's values include half of the first layer's."""

    channels: int

    keeps = "average"
    shares = True

    def declare(self, width):
        yield from projection("collect", self.channels, width, "mixer_in")
        yield weight("rate", channels=self.channels)
        yield site("log_decay", "of the total", Holds.LOG_DECAY, channels=self.channels)
        yield site("totals", "after each token", channels=self.channels).given(steps=2)
        yield from projection("emit", width, self.channels, "totals")

    def init_state(self, zeros, width, capacity):
        return Average(zeros(self.channels))

    def apply(self, x, state, at):
        values, valid = linear(x, "collect", at), at.span.valid[..., None]
        values += at.shared.setdefault("first values", values) / 2
        log_decay = at("log_decay", jnp.broadcast_to(-jnp.exp(at.weights["rate"].astype(x.dtype)), values.shape))

        def step(total, token):
            return (total := jnp.exp(token[0]) * total + token[1]), total

        tokens = [jnp.where(valid, each, 0).swapaxes(0, 1) for each in (log_decay, values)]
        total, totals = jax.lax.scan(step, state.total, tokens)
        return linear(at("totals", totals.swapaxes(0, 1)), "emit", at), Average(total)


def describe(settings):
    mixer, norm = FadingAverage(settings.whole("channels")), parts.norm(settings)
    return parts.decoder(settings, "fading", (Block(mixer, parts.dense(settings, at), norm) for at in settings.layers))


def tensor_names(block):
    return names.weights(collect="mixer.collect", emit="mixer.emit") | {"rate": ["mixer.rate"]}


CONFIG = {"model_type": "fading", "channels": 24, "rms_norm_eps": 1e-6, "vocab_size": 256}
CONFIG |= {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
TOKENS = random_tokens(40)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "fading", Family("fading", describe, ("fading",), names=tensor_names))
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tensors = random_tensors(spec_from_config(CONFIG))
    save_file({name: values.astype(np.float32) for name, values in tensors.items()}, folder / "model.safetensors")
    return folder


def by_hand(folder, nudged=None, nudge=0.0):
    source = jaxref.open(folder)[1]
    w = {name.removeprefix("model.").removesuffix(".weight"): source.values(name) for name in source.tensors}
    w |= {nudged: w[nudged] + nudge} if nudged else {}

    def norm(x, gain):
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6) * w[gain]

    x, first, ages = w["embed_tokens"][TOKENS], None, np.subtract.outer(*[np.arange(len(TOKENS))] * 2)[..., None]
    for layer in (f"layers.{number}." for number in range(3)):
        values = norm(x, f"{layer}input_layernorm") @ w[f"{layer}mixer.collect"].T
        first = values if first is None else first
        fades = np.exp(-np.exp(w[f"{layer}mixer.rate"]) * ages.clip(0)) * (ages >= 0)
        x = x + (fades * (values + first / 2)).sum(axis=1) @ w[f"{layer}mixer.emit"].T
        gate, up = (norm(x, f"{layer}post_attention_layernorm") @ w[f"{layer}mlp.{a}_proj"].T for a in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{layer}mlp.down_proj"].T
    return norm(x, "norm") @ w["lm_head"].T


@pytest.mark.parametrize("budget", ["1GB", 0], ids=["resident", "streamed"])
def test_it_loads_steps_and_streams(folder, budget):
    reference = jaxref.Reference.load(folder).with_cache_budget(budget)
    found = [reference.step_every(TOKENS[:37]), *(reference.step_every(token) for token in TOKENS[37:])]
    assert_close(np.concatenate(found), by_hand(folder))


def test_it_differentiates(folder):
    def loss(*nudge):
        logits = by_hand(folder, "layers.0.mixer.collect", *nudge)[:-1]
        return np.mean(np.log(np.exp(logits).sum(axis=-1)) - logits[np.arange(39), TOKENS[1:]])

    direction = np.random.default_rng(0).normal(size=(24, 32))
    (gradient,) = jaxref.grads(jaxref.load(folder), TOKENS, "*.0.mixer.collect.weight").values()
    assert (gradient * direction).sum() == pytest.approx(
        (loss(1e-6 * direction) - loss(-1e-6 * direction)) / 2e-6, 1e-6
    )


def test_it_takes_lora(folder, tmp_path):
    np.save(tmp_path / "ids.npy", np.resize(TOKENS[:8], 160))
    settings = {"recipe": "lora", "chunk": 16, "held_out": 2, "polish_steps": 3, "dtype": "float32"}
    report = bake(folder, tmp_path / "ids.npy", tmp_path / "baked", **settings)
    before, after = (jaxref.open(each)[1] for each in (folder, tmp_path / "baked" / "model"))
    name = "model.layers.1.mixer.emit.weight"
    assert report["written"] < report["base"] and (before.values(name) != after.values(name)).any()


def test_check_judges_it_and_names_its_faults(folder):
    def forget(state):
        return replace(state, blocks=(*state.blocks[:2], jax.tree.map(jnp.zeros_like, state.blocks[2])))

    def checked(dump):
        report = jaxref.check(model, **dump, precision="f32")
        return report.verdict, report.first_layer, report.cause

    model = jaxref.load(folder)
    assert checked(float32_dump(model)) == ("rounding", None, None)
    assert checked(float32_dump(with_weight(model, "1.mixer_norm", lambda w: w + 1))) == ("fault", 1, "norm_offset")
    assert checked(float32_dump(model, cut=24, at_cut=forget)) == ("fault", 2, "lost_state")


def test_fp8_rounds_and_flips_an_operand_under_its_own_name(folder):
    reference = jaxref.Reference.load(folder).with_activations("fp8")
    rounded = reference.step_every(TOKENS)
    assert 1e-3 < np.abs(rounded - by_hand(folder)).max() < 1
    call = next(call for call in reference.near_calls() if call.site == "totals" and call.position > 0)
    reference.flip(call)
    reference.reset()
    moved = np.abs(reference.step_every(TOKENS) - rounded).max(axis=1)
    assert moved[: call.position].max() == 0 < moved[call.position]


def test_two_layers_of_a_block_cannot_share_a_state(folder):
    block = jaxref.open(folder)[0].blocks[1]
    with pytest.raises(jaxref.UnsupportedError, match="under different names"):
        Block(block.mixer, block.mixer, block.norm)
