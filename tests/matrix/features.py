"""What every family must be able to do. A feature takes a checkpoint's folder, a scratch folder and a monkeypatch."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxref
from jaxref.generation import scheduling
from jaxref.hooks.sites import Holds
from jaxref.kernels import tiles
from jaxref.running import reader
from jaxref.running.watching import named_sites
from jaxref_training import bake
from jaxref_training.methods import neuron_count
from tests.cases import assert_close, random_tokens
from tests.diagnosis.engines import float32_dump, with_weight
from tests.evaluation.tiny import log_softmax
from tests.packed_rows import ids_of, logits_alone, logits_in_pieces, scores_of

CONTEXT = 64
TOKENS = random_tokens(42)
CUTS = [13, 14, 15]  # a prompt, two steps, and the rest


def _reference(folder):
    return jaxref.Reference.load(folder).with_context(CONTEXT)


def _whole(folder, tokens=TOKENS):
    logits = _reference(folder).step_every(tokens)
    assert logits.std() > 0.01
    return logits


def _has_cache(spec):
    return any(site.holds is Holds.CACHED for _, site in named_sites(spec).values())


def _in_pieces(reference):
    return np.concatenate([reference.step_every(piece) for piece in np.split(TOKENS, CUTS)])


def steps(folder, scratch, monkeypatch):
    """The last piece is read in two chunks, and makes the cache grow."""
    expected = _whole(folder)
    monkeypatch.setattr(reader, "SMALLEST_CAPACITY", 16)
    monkeypatch.setattr(reader, "chunk_length", lambda executor: 16)
    assert_close(_in_pieces(reference := _reference(folder)), expected)
    for layer in range(reference.spec.layers):
        assert len(reference.cached(layer)[0]) == len(TOKENS) * bool(reference.spec.site_that(Holds.CACHED, layer))


def padding(folder, scratch, monkeypatch):
    model, rows = jaxref.load(folder), [TOKENS, TOKENS[::-1]]
    state, found = jaxref.init_state(model.spec, 2, CONTEXT), [[], []]
    for lengths in ([16, 5], [0, 14], [11, 3], [15, 16]):
        tokens = random_tokens(2, 16, seed=1)
        for row, length in enumerate(lengths):
            tokens[row, :length] = rows[row][len(found[row]) :][:length]
        out = jaxref.forward(model, state, tokens, lengths)
        state = out.state
        for row, length in enumerate(lengths):
            found[row] += list(np.asarray(out.logits)[row, :length])
    for tokens, logits in zip(rows, found, strict=True):
        assert_close(np.array(logits), _whole(folder, tokens)[: len(logits)])


def generation(folder, scratch, monkeypatch):
    """Three prompts take turns in two places, and then go together under jit. Each is held to its whole text."""
    model, prompts, key = jaxref.load(folder), [TOKENS[:21], TOKENS[30:31], TOKENS[5:18]], jax.random.key(0)
    asked = {"max_tokens": 12, "temperature": 3.0, "stop": range(24), "context": CONTEXT}
    monkeypatch.setattr(scheduling, "rows_that_fit", lambda *_: 2)
    out = jax.device_get(jaxref.generate(model, prompts, key=key, **asked))
    for prompt, tokens, length, log_probs in zip(prompts, out.tokens, out.lengths, out.log_probs, strict=True):
        logits = _whole(folder, np.r_[prompt, tokens, TOKENS][:42])[len(prompt) - 1 :]
        assert_close(log_probs[:length], log_softmax(logits)[np.arange(length), tokens[:length]])
    together = jax.jit(lambda model, prompts, key: jaxref.generate(model, prompts, key=key, **asked))(
        model, prompts, key
    )
    assert_close(together.log_probs, out.log_probs)
    assert out.lengths.max() > 4


def streaming(folder, scratch, monkeypatch):
    assert_close(_reference(folder).with_cache_budget(0).step_every(TOKENS), _whole(folder), 1e-12)


def stacking(folder, scratch, monkeypatch):
    expected = _whole(folder)
    monkeypatch.setattr(tiles, "CPU", dataclasses.replace(tiles.CPU, stacks=True))
    assert_close(_in_pieces(_reference(folder)), expected)


def sites(folder, scratch, monkeypatch):
    """Watching every site selects every plain form."""
    reference = _reference(folder).with_hooks({"*": lambda value: value})
    reference.step_every(TOKENS[:21])
    captured = reference.capture(TOKENS[21:], "*")
    declared = {name: site.shape(1, 21, 42) for name, (_, site) in named_sites(reference.spec).items()}
    assert {name: value.shape for name, value in captured.items()} == declared
    assert_close(captured["logits"][0], _whole(folder)[21:])


def roundings(folder, scratch, monkeypatch):
    reference = _reference(folder).with_kv_storage("f16").with_state_storage("bf16")
    found = reference.step_every(TOKENS)
    assert 1e-9 < np.median(np.abs(found - _whole(folder))) < 0.1
    assert reference.near_calls() or not _has_cache(reference.spec)
    reference.reset()
    assert_close(_in_pieces(reference), found)


def late_cache(folder, scratch, monkeypatch):
    """Only the tokens after a prompt read rounded keys and values."""
    reference = _reference(folder).with_kv_storage("f16+from:21")
    errors = np.abs(reference.step_every(TOKENS) - _whole(folder))
    assert errors[:21].max() < 1e-11 and np.median(errors[21:]) < 0.1
    assert (errors[21:].max() > 1e-9) == _has_cache(reference.spec)


def gradients(folder, scratch, monkeypatch):
    """The backward pass, a block at a time, against the slope of the loss in a random direction."""
    model, random = jaxref.load(folder), np.random.default_rng(0)
    found, values = jaxref.grads(model, TOKENS), jax.device_get(model.parameters(as_stored=True))
    direction = {name: random.normal(size=each.shape) for name, each in values.items()}

    def loss_at(distance):
        moved = {name: each + distance * direction[name] for name, each in values.items()}
        return float(jaxref.loss(model.with_parameters(moved), TOKENS))

    slope = sum(np.vdot(found[name], direction[name]) for name in values)
    assert slope == pytest.approx((loss_at(1e-7) - loss_at(-1e-7)) / 2e-7, rel=1e-6, abs=1e-7)


def packing(folder, scratch, monkeypatch):
    """In calls that cut the sequences anywhere, and then in the plain forms."""
    model, lengths = jaxref.load(folder), [5, 1, 15, 2, 19]
    expected, ids = logits_alone(model, TOKENS, lengths, capacity=CONTEXT), ids_of(lengths)
    assert_close(logits_in_pieces(model, TOKENS, ids, [13, 21, 30]), expected)
    empty = jaxref.init_state(model, 1, CONTEXT)
    assert_close(jaxref.forward(model, empty, TOKENS[None], position_ids=ids, capture="*").logits[0], expected)


def packed_gradients(folder, scratch, monkeypatch):
    """Under jit, in small tiles. A sequence is alone when it is turned to the front, and the rest are masked."""
    model, lengths = jaxref.load(folder), [5, 1, 15, 2, 19]
    ids, owners = ids_of(lengths), np.repeat(range(len(lengths)), lengths)
    expected = scores_of(logits_alone(model, TOKENS, lengths), TOKENS, ids)
    monkeypatch.setattr(tiles, "CPU", dataclasses.replace(tiles.CPU, keys=4, chunk=8))

    @jax.jit
    @jax.value_and_grad
    def total(trained, tokens, ids, mask):
        return jaxref.log_probs(model.with_parameters(trained), tokens, position_ids=ids) @ mask[1:]

    trained = model.parameters()
    found = total(trained, TOKENS, ids, np.ones(len(ids)))
    alone = [
        total(trained, *(np.roll(each, -start) for each in (TOKENS, ids, 1.0 * (owners == number))))
        for number, start in enumerate(np.flatnonzero(ids == 0))
    ]
    assert_close(found[0], expected.sum())
    jax.tree.map(lambda whole, *parts: assert_close(whole, np.sum(parts, axis=0), 1e-9), found, *alone)


def check(folder, scratch, monkeypatch):
    def checked(engine):
        report = jaxref.check(model, **float32_dump(engine), precision="f32", cause=False)
        return report.verdict, report.first_layer

    model = jaxref.load(folder)
    layer = model.spec.layers - 1
    role = [role for role, weight in model.spec.weights_of(layer).items() if weight.is_matrix and weight.trained][-1]
    assert checked(model) == ("rounding", None)
    # Only some values grow, since a norm after the layer would undo a scale on them all.
    faulty = with_weight(model, f"{layer}.{role}", lambda values: np.where(values > 0, 1.2 * values, values))
    assert checked(faulty) == ("fault", layer)


def _baked(folder, scratch, **settings):
    """The report of a short bake, whose written model must score as the trained one did."""
    np.save(scratch / "ids.npy", np.resize(TOKENS[:8], 160))
    report = bake(folder, scratch / "ids.npy", scratch / "baked", chunk=16, held_out=2, polish_steps=3, **settings)
    assert report["written"] == pytest.approx(report["heal"] or report["prune"] or report["polish"], rel=1e-5)
    return report


def lora(folder, scratch, monkeypatch):
    report = _baked(folder, scratch, recipe="lora")
    assert report["written"] < report["base"]


def mask(folder, scratch, monkeypatch):
    settings = {
        "recipe": "mask",
        "mask_steps": 2,
        "mask_start": 0.05,
        "eval_every": 2,
        "width_multiple": 1,
        "target_sparsity": 0.1,
    }
    if neuron_count(jaxref.open(folder)[0]):
        assert _baked(folder, scratch, **settings)["masked"] > 0
    else:
        with pytest.raises(jaxref.JaxrefError, match="lora"):
            _baked(folder, scratch, **settings)


def prune(folder, scratch, monkeypatch):
    if neuron_count(jaxref.open(folder)[0]):
        assert _baked(folder, scratch, recipe="prune", width_multiple=1)["pruned"] >= 0.1 - 1e-9
    else:
        with pytest.raises(jaxref.JaxrefError, match="lora"):
            _baked(folder, scratch, recipe="prune")


FEATURES = {
    each.__name__: each
    for each in (
        *(steps, padding, generation, packing, streaming, stacking, sites, roundings, late_cache),
        *(gradients, packed_gradients, check, lora, mask, prune),
    )
}
