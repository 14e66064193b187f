"""Drafters against logits that `python -m tests.peers.record_logits` stored, and the ways of running them."""

import functools
import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxref
from jaxref.errors import CapacityError, CheckpointError, InputError, UnsupportedError
from tests.cases import DATA

pytestmark = pytest.mark.usefixtures("x64")
STORED = DATA / "drafters"
NAMES = sorted(path.parent.name for path in STORED.glob("*/expected.npz"))
ONE_OF_EACH = "qwen3_5", "eagle3", "gemma4"
TOKENS = np.load(STORED / "qwen3_5" / "expected.npz")["tokens"]


def drafter_in(folder):
    return folder / "drafter" if (folder / "drafter").exists() else True


@functools.cache
def model_of(name):
    return jaxref.load(STORED / name, drafter=drafter_in(STORED / name))


def expected(name, depth=1):
    return np.load(STORED / name / "expected.npz")[f"depth_{depth}"]


def assert_close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-10)


def altered(name, folder, config=None, tensors=None):
    """A copy with changes to the drafter's files. A tensor of None is left out."""
    shutil.copytree(STORED / name, folder, dirs_exist_ok=True)
    own = folder if drafter_in(folder) is True else folder / "drafter"
    (own / "config.json").write_text(json.dumps(json.loads((own / "config.json").read_text()) | (config or {})))
    stored = load_file(own / "model.safetensors") | (tensors or {})
    save_file({key: each for key, each in stored.items() if each is not None}, own / "model.safetensors")
    return jaxref.load(folder, drafter=drafter_in(folder))


@pytest.mark.parametrize("name", NAMES)
def test_draft_logits_are_the_stored_ones(name):
    assert_close(jaxref.draft(model_of(name), [TOKENS])[0], expected(name))


@pytest.mark.parametrize("name", ["glm4_moe-two", "deepseek_v32", *ONE_OF_EACH])
def test_further_steps_are_the_stored_ones(name):
    depth = 2 if name == "glm4_moe-two" else 3
    assert_close(jaxref.draft(model_of(name), [TOKENS], depth=depth)[0], expected(name, depth))


@pytest.mark.parametrize("name", ["eagle3", "eagle3-speculators"])
def test_eagle_3_has_llama_cpps_logits(name):
    """tests/peers/dump_drafts.c made them, in float32."""
    stored = np.load(STORED / name / "llama_cpp.npy")
    np.testing.assert_allclose(jaxref.draft(model_of(name), [TOKENS])[0], stored, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_state_carries_a_draft_on(name):
    model, rows = model_of(name), []
    state = jaxref.init_draft_state(model, capacity=16, depth=3)
    for piece in (TOKENS[:9], TOKENS[6:]):
        out = jaxref.draft_step(model, state, [piece])
        state, rows = out.state, [*rows, *out.logits[0]]
    assert_close(rows, expected(name, 3))
    assert [each.position.tolist() for each in (state.target, *state.drafters)] == [[13], [13]]
    with pytest.raises(CapacityError, match="cache is full"):
        jaxref.draft_step(model, state, [TOKENS])


def test_padding_gives_zeros_and_jit_the_same():
    logits = jax.jit(jaxref.draft)(model_of("eagle3"), np.stack([TOKENS, TOKENS]), np.array([16, 6]))
    assert_close(logits[0], expected("eagle3"))
    assert_close(logits[1], np.pad(expected("eagle3")[:5], [(0, 10), (0, 0)]))


def test_a_streamed_model_and_a_name_draft_the_same():
    streamed = jaxref.Reference.load(STORED / "gemma4", drafter=STORED / "gemma4" / "drafter").with_cache_budget(0)
    assert_close(jaxref.draft(streamed, [TOKENS])[0], expected("gemma4"))
    assert_close(jaxref.draft(STORED / "qwen3_5", [TOKENS])[0], expected("qwen3_5"))


@pytest.mark.parametrize("name", ["qwen3_5", "eagle3-speculators", "gemma4-clusters"])
def test_every_site_of_a_drafter_has_its_declared_shape(name):
    model = model_of(name)
    captured = jaxref.draft_step(model, jaxref.init_draft_state(model, capacity=16), [TOKENS], capture="*").captured
    sites = {site: info for site, info in jaxref.sites(model).items() if site.startswith("drafter.")}
    assert list(captured) == list(sites)
    for site, info in sites.items():
        sizes = {"batch": 1, "time": 15, "keys": 16}
        assert captured[site].shape == tuple(
            size or sizes[axis] for axis, size in zip(info.axes, info.shape, strict=True)
        )


def test_a_drafter_reads_the_targets_normed_state_and_a_hook_can_change_it():
    model = model_of("qwen3_5")
    normed = jaxref.forward(model, jaxref.init_state(model, capacity=16), [TOKENS], capture="head.in").captured[
        "head.in"
    ]
    assert_close(
        jaxref.draft(model, [TOKENS], hooks={"drafter.0.input.hidden": lambda _: normed[:, :-1]})[0],
        expected("qwen3_5"),
    )
    skipped = jaxref.draft(model, [TOKENS], hooks={"drafter.0.out": lambda _, at: at["middle"]})
    assert_close(skipped, jaxref.draft(model, [TOKENS], hooks={"*.ffn.out": lambda out: 0 * out}))
    assert np.abs(skipped[0] - expected("qwen3_5")).max() > 0.1


def test_a_borrowed_head_follows_the_targets():
    model = model_of("eagle3-norms")
    doubled = model.with_parameters({"head": 2 * model.parameters("head")["head"]})
    assert_close(jaxref.draft(doubled, [TOKENS])[0], 2 * expected("eagle3-norms"))


def test_a_models_own_drafter_is_saved_with_its_changes_and_a_separate_one_is_refused(tmp_path):
    model = model_of("glm4_moe")
    jaxref.save(
        model.with_parameters({"drafter.norm": 2 * model.parameters("drafter.norm")["drafter.norm"]}), tmp_path / "own"
    )
    assert_close(jaxref.draft(tmp_path / "own", [TOKENS])[0], 2 * expected("glm4_moe"))
    jaxref.save(jaxref.load(STORED / "qwen3_next"), tmp_path / "unasked")
    assert_close(jaxref.draft(tmp_path / "unasked", [TOKENS])[0], expected("qwen3_next"))
    with pytest.raises(UnsupportedError, match="separate drafter"):
        jaxref.save(model_of("eagle3"), tmp_path / "apart")


ONE = np.ones(1, np.float32)


@pytest.mark.parametrize(
    ("name", "config", "tensors", "error", "words"),
    [
        ("qwen3_5", {}, {"mtp.fc.weight": None}, CheckpointError, "'mtp.fc.weight' is missing"),
        ("qwen3_5", {}, {"mtp.gate.weight": ONE}, CheckpointError, "do not use the tensor 'mtp.gate.weight'"),
        ("qwen3_5", {"mtp_use_dedicated_embeddings": True}, {}, UnsupportedError, "mtp_use_dedicated_embeddings"),
        ("glm4_moe", {}, {"model.layers.2.gate.weight": ONE}, CheckpointError, "model.layers.2.gate.weight"),
        ("eagle3", {}, {"fc.bias": ONE}, CheckpointError, "drafter/fc.bias"),
        ("eagle3", {}, {"d2t": np.arange(20)[::-1].copy()}, CheckpointError, "20 different tokens"),
        ("eagle3", {}, {"lm_head.weight": None}, CheckpointError, "lm_head.weight' is missing"),
        ("eagle3", {"logit_scale": 2.0}, {}, UnsupportedError, "'logit_scale'"),
        ("eagle3", {"vocab_size": 50}, {}, CheckpointError, "drafter for another model"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, {}, CheckpointError, "which has 8"),
        ("eagle3", {"architectures": ["DFlashDraftModel"]}, {}, UnsupportedError, "DFlashDraftModel"),
        ("gemma4", {"backbone_hidden_size": 32}, {}, CheckpointError, "drafter for another model"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(name, config, tensors, error, words, tmp_path):
    with pytest.raises(error, match=words):
        altered(name, tmp_path, config, tensors)


def test_a_drafter_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="no tensors of draft layers"):
        jaxref.load(DATA / "families" / "deepseek_v3", drafter=True)
    with pytest.raises(UnsupportedError, match="no draft layers of a deepseek_v4"):
        jaxref.load(DATA / "families" / "deepseek_v4", drafter=True)
    with pytest.raises(CheckpointError, match="needs a Gemma 4"):
        jaxref.load(STORED / "eagle3", drafter=STORED / "gemma4" / "drafter")
    with pytest.raises(InputError, match="without a drafter"):
        jaxref.draft(jaxref.load(STORED / "qwen3_5"), [TOKENS])
    with pytest.raises(UnsupportedError, match="none for 3"):
        jaxref.draft(model_of("glm4_moe-two"), [TOKENS], depth=3)
    with pytest.raises(UnsupportedError, match="index_share_for_mtp_iteration"):
        jaxref.draft(altered("glm_moe_dsa", tmp_path, {"index_share_for_mtp_iteration": True}), [TOKENS], depth=2)
    for tokens in ([[5]], TOKENS, [[5, 47]], []):
        with pytest.raises(InputError):
            jaxref.draft(model_of("qwen3_5"), tokens)
