"""Captures and hooks. tests/peers holds their values to transformers'."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jaxref
from jaxref.running import watching
from tests.cases import DATA, assert_close, checkpoint, random_tokens
from tests.evaluation.tiny import result
from tests.tiny import model_of, random_model

pytestmark = pytest.mark.usefixtures("x64")

TOKENS = random_tokens(1, 7)


def run(model, tokens=TOKENS, capacity=12, **options):
    return jaxref.forward(model, jaxref.init_state(model.spec, len(tokens), capacity), tokens, **options)


@pytest.mark.parametrize("name", ["gemma2", "qwen3_next"])
def test_capturing_everything_changes_nothing_and_the_values_fit_together(name):
    model = model_of(name)
    out, plain = run(model, capture="*"), run(model, residuals=True)
    seen, last = out.captured, model.spec.layers - 1
    assert list(seen) == list(jaxref.sites(model.spec))
    jax.tree.map(assert_close, (out.logits, out.state), (plain.logits, plain.state))
    assert_close(seen["0.middle"], seen["embedding"] + seen["0.mixer.out"])
    assert_close(seen[f"{last}.out"], plain.residuals[last])
    assert_close(jaxref.unembed(model, seen[f"{last}.out"][0]), seen["logits"][0])
    pattern, values = seen[f"{last}.mixer.pattern"], seen[f"{last}.mixer.value"]
    assert pattern.shape[2:] == (7, 12) and not np.triu(pattern, 1).any()
    weighted = np.einsum("bhtk,bkhd->bthd", pattern[..., :7], np.repeat(values, len(pattern[0]) // values.shape[2], 2))
    assert_close(seen[f"{last}.mixer.attended"], weighted)


def test_a_patched_key_is_what_the_cache_keeps_and_embeddings_can_be_fed():
    model, other = model_of("llama"), random_tokens(1, 7, seed=1)
    donor = run(model, other, capture=["embedding", "1.mixer.key"])
    assert_close(run(model, hooks={"embedding": lambda _: donor.captured["embedding"]}).logits, donor.logits)
    patched = run(model, hooks={"1.mixer.key": lambda _: np.asarray(donor.captured["1.mixer.key"])})
    assert_close(patched.state.blocks[1].cache.keys, donor.state.blocks[1].cache.keys, 0)


def test_a_patched_memory_is_what_later_tokens_find():
    model = model_of("qwen3_5")
    first = run(model, TOKENS[:, :4]).state
    wiped = first.blocks[0].replace(delta=first.blocks[0].delta.replace(memory=first.blocks[0].delta.memory * 0.5))
    expected = jaxref.forward(model, first.replace(blocks=(wiped, *first.blocks[1:])), TOKENS[:, 4:])
    out = run(model, hooks={"0.mixer.memory": lambda x: x.at[:, 3].multiply(0.5)}, capture="0.mixer.memory")
    assert_close(out.logits[:, 4:], expected.logits)
    assert_close(out.captured["0.mixer.memory"][:, -1], expected.state.blocks[0].delta.memory)


@pytest.mark.parametrize(
    ("name", "site"),
    [("llama", "1.mixer.pattern"), ("qwen3_5", "0.mixer.memory"), ("qwen3_moe", "0.ffn.expert_hidden")],
)
@pytest.mark.thorough
def test_the_gradient_with_respect_to_a_site_matches_finite_differences(name, site):
    model = model_of(name)
    shape = [size or 7 for size in jaxref.sites(model.spec)[site].shape[1:]]
    direction = np.random.default_rng(0).normal(size=(1, *shape))

    def loss(nudge):
        return jaxref.loss(model, TOKENS, hooks={site: lambda x: x + nudge})

    # One token's memory: where a hook changes several, each takes its own new value.
    direction *= (np.arange(7) == 2)[:, None, None, None] if site.endswith("memory") else 1
    slope = (jax.grad(loss)(jnp.zeros(direction.shape)) * direction).sum()
    assert slope == pytest.approx(float(loss(1e-6 * direction) - loss(-1e-6 * direction)) / 2e-6, rel=1e-6)


def test_jit_vmap_and_jvp_pass_through_a_hook():
    model = model_of("llama")

    def scores(strength):
        return jaxref.log_probs(model, TOKENS[0], hooks={"0.ffn.hidden": lambda x: x * strength})

    together = jax.jit(jax.vmap(lambda each: jax.jvp(scores, (each,), (1.0,))))(jnp.array([1.0, 0.3]))
    assert_close(together[0], [jaxref.log_probs(model, TOKENS[0]), scores(0.3)])
    assert_close(together[1][1], (scores(0.3 + 1e-6) - scores(0.3 - 1e-6)) / 2e-6, 1e-7)
    assert_close(-together[0][0].mean(), jaxref.loss(model, TOKENS))


def test_a_sweep_compiles_once_and_never_reuses_a_stale_value(compilations):
    model = random_model("llama", num_hidden_layers=5)
    clean = run(model, random_tokens(1, 7, seed=1), capture="[0-4].out").captured

    def patched(layer, position, strength=1.0):
        def hook(x):
            return x.at[:, position].set(strength * clean[f"{layer}.out"][:, position]) * strength

        return run(model, hooks={f"{layer}.out": hook}, capture=f"{layer}.out").captured[f"{layer}.out"]

    compilations.clear()
    patched(1, 0, 0.5)
    assert sum("through_blocks" in name for name in compilations) <= 2
    compilations.clear()
    for layer, position, strength in ((0, 3, 2.0), (4, 6, 0.25), (2, 1, 1.0)):
        found = np.asarray(patched(layer, position, strength))[:, position]
        assert_close(found, strength**2 * np.asarray(clean[f"{layer}.out"])[:, position], 0)
    assert not [name for name in compilations if "through_blocks" in name]


def test_empty_hooks_and_captures_add_nothing_to_the_program():
    model, state = model_of("llama"), jaxref.init_state(model_of("llama").spec, 1, 12)
    programs = [
        jax.make_jaxpr(lambda ids, o=o: jaxref.forward(model, state, ids, **o))(TOKENS)
        for o in ({}, {"hooks": {}, "capture": []})
    ]
    assert str(programs[0]) == str(programs[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capture": "1.mixer.patern"}, "no site matches .* nearest are 1.mixer.pattern"),
        ({"hooks": {"*.ffn.router": abs}}, "no site matches"),
        ({"hooks": {"0.out": lambda x: x[:, 1:]}}, "'0.out' changes the shape"),
        ({"hooks": {"0.out": lambda x: x.astype("float32")}}, "narrows"),
        ({"hooks": {"0.out": lambda x: None}}, "must return an array"),
        ({"hooks": [abs]}, "must map"),
        ({"attention_mask": np.ones((1, 9))}, "covers just this call's tokens"),
        ({"attention_mask": np.full((1, 7), -1e9)}, "1 for a token"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(jaxref.InputError, match=message):
        run(model_of("llama"), **options)


def test_what_cannot_be_held_is_refused(monkeypatch):
    with pytest.raises(jaxref.InputError, match="never holds all the logits"):
        jaxref.loss(model_of("llama"), TOKENS, hooks={"logits": lambda x: x})
    monkeypatch.setattr(watching, "usable_memory", lambda: 10_000)
    with pytest.raises(jaxref.InputError, match=r"captures take .* GB"):
        run(model_of("llama"), capture="*.mixer.pattern")


@pytest.mark.thorough
def test_a_row_padded_on_the_left_is_that_row_alone_and_hooks_see_the_callers_columns():
    model, mask = model_of("qwen3_5"), np.array([[0, 0, 1, 1, 1, 1, 1], [1] * 7])
    tokens = np.where(mask, TOKENS, -100)
    options = {"capture": ["0.mixer.out", "*.mixer.pattern"]}
    padded = run(model, tokens, attention_mask=mask, hooks={"0.out": lambda x: x.at[:, 3].set(0)}, **options)
    alone = run(model, TOKENS[:, 2:], hooks={"0.out": lambda x: x.at[:, 1].set(0)}, **options)
    assert padded.state.position.tolist() == [5, 7] and not padded.logits[0, :2].any()
    assert_close(padded.logits[:1, 2:], alone.logits)
    for name, values in alone.captured.items():
        found = padded.captured[name][:1]
        assert_close(np.roll(found[:, :, 2:], -2, axis=-1) if "pattern" in name else found[:, 2:], values)
    scores = jax.jit(lambda ids, mask: jaxref.log_probs(model, ids, attention_mask=mask))(tokens, mask)
    assert_close(scores[0], np.pad(jaxref.log_probs(model, TOKENS[0, 2:]), (2, 0)))
    assert_close(jaxref.loss(model, tokens, attention_mask=mask), -scores.sum() / 10)


@pytest.mark.parametrize("earlier", [0, 2])
@pytest.mark.parametrize(("name", "site"), [("llama", "0.mixer.scores"), ("deepseek_v32", "0.mixer.index_scores")])
def test_under_padding_keys_are_counted_as_queries_are(name, site, earlier):
    model, real = jaxref.load(DATA / "families" / name), np.array([2, 3, 5, 6])
    ids = TOKENS % model.spec.vocab
    state = run(model, ids[:, :earlier]).state if earlier else jaxref.init_state(model.spec, 1, 12)

    def seen(tokens, query, key, **padding):
        hooks = {site: lambda x: x.at[..., query, earlier + key].add(3.0)}
        return jaxref.forward(model, state, tokens, hooks=hooks, capture=site, **padding)

    padded, alone = seen(ids, 6, 3, attention_mask=np.isin(range(7), real)[None]), seen(ids[:, real], 3, 1)
    assert_close(padded.logits[:, real], alone.logits)
    expected, keys = np.zeros(padded.captured[site].shape), np.r_[:earlier, earlier + real]
    expected[..., real[:, None], keys] = alone.captured[site][..., : len(keys)]
    assert_close(padded.captured[site], expected)


def test_keys_whose_columns_pass_the_capacity_are_refused():
    model, mask = model_of("llama"), np.array([[0, 0, 1, 1, 1, 1, 1]])

    def pattern(mask):
        return run(model, capacity=6, attention_mask=mask, capture="0.mixer.pattern").captured["0.mixer.pattern"]

    with pytest.raises(jaxref.CapacityError, match="must hold the padding too"):
        pattern(mask)
    traced = jax.jit(pattern)
    assert np.isnan(traced(mask)).any() and np.isfinite(traced(mask[:, ::-1])).all()


@pytest.mark.parametrize("budget", ["1GB", 0], ids=["resident", "streamed"])
def test_a_reference_captures_and_hooks_each_call_whole(budget):
    model, shapes = model_of("qwen3_moe"), []

    def halve(x):
        shapes.append(x.shape)
        return x.at[:, 0].multiply(0.5)

    hooks, sites = {"1.mixer.pattern": halve}, ["1.mixer.pattern", "0.ffn.routes", "1.ffn.expert_hidden", "head.in"]
    reference = jaxref.Reference.load(checkpoint("qwen3_moe")).with_cache_budget(budget).with_hooks(hooks)
    reference.step(TOKENS[0, :4])
    found = reference.capture(TOKENS[0, 4:], sites)
    assert [shape[2:] for shape in shapes] == [(4, 4), (3, 7)] and reference.position == 7
    whole = run(model, capacity=7, hooks=hooks, capture=sites).captured
    for name, values in found.items():
        assert type(values) is np.ndarray
        assert_close(values, whole[name][:, :, 4:] if "pattern" in name else whole[name][:, 4:])


def test_a_state_goes_between_a_reference_and_forward_and_through_bytes():
    model, reference = model_of("qwen3_5"), jaxref.Reference.load(checkpoint("qwen3_5"))
    expected = reference.step_every(TOKENS[0])
    reference.reset()
    reference.step(TOKENS[0, :3])
    state = reference.state
    reference.step(TOKENS[0, 5:])
    restored = serialization.from_bytes(jaxref.init_state(model.spec, 1, state.capacity), serialization.to_bytes(state))
    out = jaxref.forward(model, restored, TOKENS[:, 3:5])
    resumed = reference.with_state(out.state)
    assert_close(resumed.memory(0), out.state.blocks[0].delta.memory[0].swapaxes(1, 2), 0)
    assert_close(np.concatenate([out.logits[0], resumed.step_every(TOKENS[0, 5:])]), expected[3:])
    assert resumed.position == 7 and "memory" in state._repr_html_() and "embedding" in model._repr_html_()


@pytest.mark.parametrize("name", ["phi3", "qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_tensors_under_the_checkpoints_names_replace_the_right_weights(name):
    model, (spec, source) = model_of(name), jaxref.open(checkpoint(name))
    stored = model.parameters("*.layers.1.*", as_stored=True)
    changed = {key: values * 1.5 for key, values in stored.items() if ".experts.0." not in key}
    assert all((values == source.values(key)).all() for key, values in stored.items())
    edited = jaxref.MemorySource({key: changed.get(key, source.values(key)) for key in source.tensors})
    expected = jaxref.Model.from_source(spec, edited).parameters("1.*")
    jax.tree.map(np.testing.assert_array_equal, model.with_parameters(changed).parameters("1.*"), expected)


def test_the_commands_list_and_write_sites(tmp_path):
    np.save(tmp_path / "ids.npy", TOKENS[0])
    listed = result("inspect", checkpoint("llama"), "--sites")["sites"]
    assert listed["0.mixer.pattern"]["axes"] == ["batch", "heads", "time", "keys"]
    result("logits", checkpoint("llama"), tmp_path / "ids.npy", "--out", tmp_path / "a.npz", "--capture", "*.pattern")
    with np.load(tmp_path / "a.npz") as written:
        assert_close(
            written["1.mixer.pattern"],
            run(model_of("llama"), capacity=7, capture="*.pattern").captured["1.mixer.pattern"][0],
        )


def test_pictures_keep_tokens_as_text(tmp_path):
    labels = ["$a", "b$\n", r"$\frac$"]
    figures = jaxref.plots.pattern(np.tri(3, 8)[None, None], labels), jaxref.plots.by_layer([[1, -2, np.nan]], labels)
    for figure in figures:
        figure.savefig(tmp_path / "figure.png")
        assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == ["$a", r"b$\n", r"$\frac$"]
