import shutil

import jax
import numpy as np
import pytest

import jaxref
from jaxref.kernels.likelihood import divergence
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.skill import Skill
from jaxref_training import bake, phases, surgery
from jaxref_training.checkpoints import Checkpoints
from jaxref_training.chunk_file import Chunks
from jaxref_training.folder import BakeFolder
from jaxref_training.pruning import moments_by_layer, texts_to_fit, texts_to_heal_on, with_changes
from jaxref_training.settings import BakeSettings
from jaxref_training.widths import neurons_to_remove
from tests.training.cases import LLAMA, MODELS, PRUNE, files_of

pytestmark = pytest.mark.usefixtures("no_plot")

FLOAT64 = np.dtype(np.float64)
TOKENS = np.random.default_rng(0).integers(3, 256, (3, 16), np.int32)


def test_each_removal_is_the_best_and_the_rest_are_the_least_squares_fit(monkeypatch):
    monkeypatch.setattr(surgery, "DAMPING", 1e-13)
    random = np.random.default_rng(0)
    hidden, weight = random.normal(size=(60, 12)) @ random.normal(size=(12, 12)), random.normal(size=(5, 12))

    def fitted(kept):
        return np.linalg.lstsq(hidden[:, kept], hidden @ weight.T)[:2]

    kept = list(range(12))
    for _ in range(5):
        kept.remove(min(kept, key=lambda gone: fitted([each for each in kept if each != gone])[1].sum()))
    alive, up, down = surgery.refit(weight, hidden.T @ hidden, 5)
    assert np.flatnonzero(alive).tolist() == kept
    np.testing.assert_allclose((weight + up @ down)[:, alive], fitted(kept)[0].T, atol=1e-8)


@pytest.mark.parametrize(
    ("sparsity", "multiple", "kept"), [(0.1, 1, 72), (0.1, 32, 64), (0.1, 128, 72), (0.999, 1, 1), (0, 32, 80)]
)
def test_the_width_is_rounded_down_so_that_the_target_is_met(sparsity, multiple, kept):
    assert 80 - neurons_to_remove(open_checkpoint(LLAMA), sparsity, multiple).get((1, ""), 0) == kept


def test_the_moments_are_those_of_the_hidden_site_without_the_padding():
    model, lengths = jaxref.load(LLAMA), np.array([16, 9, 12])
    with jax.enable_x64(True):
        found = list(moments_by_layer(model, [Chunks(TOKENS, np.arange(16) < lengths[:, None])], FLOAT64))
        out = jaxref.forward(model, jaxref.init_state(model.spec, 3, 16), TOKENS, lengths, capture="1.ffn.hidden")
    hidden = np.asarray(out.captured["1.ffn.hidden"]).reshape(48, -1)
    np.testing.assert_allclose(found[1]["down"], hidden.T @ hidden, atol=1e-10)


def test_an_expert_that_is_never_visited_is_still_measured():
    model, text = jaxref.load(MODELS / "qwen3_moe"), Chunks(np.full((3, 16), 7, np.int32), np.ones((3, 16), bool))
    with jax.enable_x64(True):  # one token, over and over, goes to the same few experts
        energies = np.trace(next(moments_by_layer(model, [text], FLOAT64))["expert_down"], axis1=1, axis2=2)
    assert energies.min() > 0 and energies.max() > 10 * energies.min()


def test_the_wider_texts_bring_tokens_that_the_corpus_lacks():
    corpus = Chunks(np.full((9, 16), 7, np.int32), np.ones((9, 16), bool))
    with jax.enable_x64(True):
        own, scrambled, sampled = texts_to_fit(
            jaxref.load(LLAMA), corpus, BakeSettings.of(PRUNE | {"prune_tokens": 128})
        )
    assert (len(own), len(scrambled), len(sampled)) == (8, 2, 2)
    assert 0 < (scrambled.tokens != 7).mean() < 0.5
    assert (sampled.tokens[:, :8] == 7).all() and (sampled.tokens[0] != sampled.tokens[1]).any()


@pytest.fixture(scope="module")
def pruned(tmp_path_factory, corpus):
    out = tmp_path_factory.mktemp("pruned") / "out"
    return out, bake(LLAMA, corpus, out, **PRUNE)


def test_the_written_model_is_smaller_and_better_and_is_what_the_skill_gives(pruned):
    out, report = pruned
    assert report["pruned"] == pytest.approx(0.1) == report["masked"]
    assert report["written"] == pytest.approx(report["heal"], rel=1e-6) and report["improved"]
    assert report["parameters"]["base"] - report["parameters"]["model"] == 2 * 3 * 8 * jaxref.load(LLAMA).spec.width
    assert report["phases"]["heal"]["chosen_step"] > 0 and report["sample"] is None
    with jax.enable_x64(True):
        models = jaxref.load(out / "model"), jaxref.load(LLAMA, skill=out / "skill")
        np.testing.assert_allclose(*(jaxref.log_probs(model, TOKENS) for model in models), atol=1e-10)


def test_healing_minimises_the_divergence_from_the_unpruned_model_on_the_corpus_and_on_its_continuations(
    corpus, tmp_path
):
    def apart(tokens):
        logits = (jaxref.forward(each, jaxref.init_state(each.spec, 3, 16), tokens).logits for each in (base, model))
        return float(divergence(*(jax.nn.log_softmax(each[:, :-1]) for each in logits)).mean())

    rows, out = np.load(corpus)[48:192].reshape(9, 16), tmp_path / "out"
    report = bake(LLAMA, corpus, out, **(settings := PRUNE | {"polish_steps": 0, "anchor": 0, "shuffle": False}))
    with jax.enable_x64(True):
        base = jaxref.load(LLAMA)
        model = with_changes(base, Checkpoints(BakeFolder(out)).load().phases["prune"].best, FLOAT64)
        own = texts_to_heal_on(base, Chunks(rows, rows >= 0), BakeSettings.of(settings)).tokens[:3]
        parts = apart(rows[:3]), apart(own)
    assert (own[0, :8] == rows[0, :8]).all() and (own[0, 8:] != rows[0, 8:]).any()
    assert min(parts) > 1e-4 and report["phases"]["heal"]["losses"][0] == pytest.approx(sum(parts), rel=1e-10)


def test_the_adapters_are_those_of_lora_at_their_share(pruned, corpus, tmp_path):
    bake(LLAMA, corpus, tmp_path, **PRUNE | {"adapter_share": BakeSettings.of(PRUNE).adapter_share / 2})
    usual, halved = (Skill.read(out / "skill").tensors for out in (pruned[0], tmp_path))
    assert usual["0.query.up"][:, :2].any() and usual["0.query.up"].shape[1] == 4  # healing adds two more
    np.testing.assert_array_equal(usual["0.query.up"][:, :2], 2 * halved["0.query.up"][:, :2])
    np.testing.assert_array_equal(usual["0.query.down"][:2], halved["0.query.down"][:2])


def test_a_bake_stopped_while_it_prunes_or_heals_resumes_to_the_same_bytes(pruned, corpus, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(phases, "pruned", stop)
        bake(LLAMA, corpus, tmp_path, **PRUNE)
    train_step = phases.train_step

    def stop_in_mid_healing(method, mesh, model, training, lessons):
        assert method.phase == "heal"
        return stop() if training.step == 3 else train_step(method, mesh, model, training, lessons)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(phases, "train_step", stop_in_mid_healing)
        bake(LLAMA, corpus, tmp_path, **PRUNE)
    assert bake(LLAMA, corpus, tmp_path, **PRUNE) == pruned[1]
    assert files_of(tmp_path / "model") == files_of(pruned[0] / "model")

    monkeypatch.setattr(phases, "pruned", stop)
    monkeypatch.setattr(phases, "train_step", stop)
    shutil.rmtree(tmp_path / "model")
    assert bake(LLAMA, corpus, tmp_path, **PRUNE) == pruned[1]
    with pytest.raises(jaxref.InputError, match="--width-multiple was 2, not 4"):
        bake(LLAMA, corpus, tmp_path, **PRUNE | {"width_multiple": 4})


@pytest.mark.thorough
def test_experts_and_a_shared_expert_are_pruned_with_no_training(corpus, tmp_path):
    report = bake(MODELS / "deepseek_v3", corpus, tmp_path, **PRUNE | {"polish_steps": 0, "heal_steps": 0})
    assert report["masked"] == pytest.approx(report["pruned"]) and report["pruned"] >= 0.1
    assert report["written"] == pytest.approx(report["prune"], rel=1e-6)
