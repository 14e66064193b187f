"""Each kind of drafter against other implementations."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from scipy.special import softmax

import jaxref
from tests.diagnosis.test_drafts import checked, drafted
from tests.evaluation.tiny import refusal, result
from tests.peers import drafters
from tests.peers.test_families import TOKENS, TOLERANCE
from tests.test_drafting import STORED, drafter_in, model_of

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("name", drafters.NAMES)
def test_draft_logits_are_the_oracles(name, tmp_path):
    model = jaxref.load(tmp_path, drafter=drafters.write(name, tmp_path))
    for depth, logits in drafters.expected(tmp_path, TOKENS).items():
        assert logits[np.isfinite(logits)].std() > 0.1
        np.testing.assert_allclose(jaxref.draft(model, [TOKENS], depth=depth)[0], logits, rtol=0, atol=TOLERANCE)


# The converter writes no draft layer of DeepSeek-V3's and no clusters.
# It knows neither `fc_norm` nor a second block of EAGLE-3's.
OWN_IN_GGUF = (
    "deepseek_v32",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "qwen3_next",
    "qwen3_5",
    "qwen3_5_moe",
)
SEPARATE_IN_GGUF = "eagle3", "eagle3-speculators", "gemma4"


def convert(source, commands):
    script = Path(__file__).with_name("run_converter.py")
    listed = json.dumps([[str(each) for each in (*command, "--outtype", "f32")] for command in commands])
    run = subprocess.run([sys.executable, script, source, listed], capture_output=True)
    assert run.returncode == 0, run.stderr[-3000:].decode(errors="replace")


@pytest.fixture(scope="module")
def converted(llama_cpp_source, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("drafters")
    commands = [[STORED / name, "--outfile", scratch / f"{name}.gguf", "--with-drafts"] for name in OWN_IN_GGUF]
    commands.append([STORED / "qwen3_5", "--outfile", scratch / "mtp.gguf", "--with-drafts", "--mtp"])
    for name in SEPARATE_IN_GGUF:
        target = shutil.copytree(STORED / name, scratch / name)
        for folder in (target, target / "drafter"):  # Gemma's embedding is cut to the size of its tokenizer
            words = tokenizers.models.WordLevel({str(token): token for token in range(47)}, "0")
            tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
        commands.append([target, "--outfile", f"{target}.gguf"])
        commands.append([target / "drafter", "--outfile", f"{target}-drafter.gguf", "--target-model-dir", target])
    convert(llama_cpp_source, commands)
    return scratch


def assert_same_drafts(model, name, **overrides):
    """The converter adds 1 to gains, and takes an exponential, in float32."""
    original = jaxref.load(STORED / name, drafter=drafter_in(STORED / name), overrides=overrides)
    np.testing.assert_allclose(
        *(jaxref.draft(each, [TOKENS], depth=2) for each in (model, original)), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("name", OWN_IN_GGUF)
def test_draft_layers_mean_the_same_in_gguf(name, converted):
    if name not in ("deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"):
        return assert_same_drafts(jaxref.load(converted / f"{name}.gguf", drafter=True), name)
    # GGUF has one epsilon, which must be that of transformers' latent norms.
    architecture = jaxref.Reference.load(converted / f"{name}.gguf").config["general.architecture"]
    overrides = {f"{architecture}.attention.layer_norm_rms_epsilon": 1e-6}
    assert_same_drafts(
        jaxref.load(converted / f"{name}.gguf", drafter=True, overrides=overrides), name, rms_norm_eps=1e-6
    )


@pytest.mark.parametrize("name", SEPARATE_IN_GGUF)
def test_a_separate_drafter_means_the_same_in_gguf_whatever_its_targets_format(name, converted):
    assert_same_drafts(jaxref.load(converted / f"{name}.gguf", drafter=converted / f"{name}-drafter.gguf"), name)
    assert_same_drafts(jaxref.load(converted / f"{name}.gguf", drafter=STORED / name / "drafter"), name)
    assert_same_drafts(jaxref.load(STORED / name, drafter=converted / f"{name}-drafter.gguf"), name)


def test_draft_layers_may_lie_in_a_gguf_of_their_own(converted):
    assert_same_drafts(jaxref.load(STORED / "qwen3_5", drafter=converted / "mtp.gguf"), "qwen3_5")


def twin_of(name, folder):
    separate = drafter_in(STORED / name)
    result("tiny", STORED / name, "--out", folder, *["--drafter", separate] * (separate is not True))
    return jaxref.load(folder, drafter=drafter_in(folder))


@pytest.mark.parametrize("name", ["deepseek_v3", "glm_moe_dsa", "qwen3_next", "qwen3_5", "eagle3", "gemma4-clusters"])
def test_a_twin_passes_in_bfloat16_and_a_fault_in_its_drafter_is_found_there(name, tmp_path, quick_compiling):
    model, tokens = twin_of(name, tmp_path), np.random.default_rng(0).integers(0, 256, 48)
    engine = drafters.Engine(tmp_path, torch.bfloat16)

    def report(with_layers):
        out, drafted = engine.run(tokens)
        layers = out.hidden_states if with_layers else None
        return jaxref.check(model, tokens, out.logits, layers, draft_logits=drafted, precision="bf16", cause=False)

    # Without layers, the floor holds every near choice of an indexer's, and is too wide for a pass.
    for with_layers in (True,) if name == "glm_moe_dsa" else (True, False):
        assert ((found := report(with_layers)).verdict, found.draft_convention) == ("rounding", "plain"), str(found)
    weights = getattr(engine.drafter, "weights", None) or engine.drafter.state_dict()
    next(each for key, each in weights.items() if "o_proj" in key).mul_(-1 if "gemma" in name else 1.25)
    assert ((found := report(True)).verdict, found.first_site) == ("fault", "drafter.logits"), str(found)


def test_a_fault_in_the_drafters_block_gets_its_site_and_its_cause():
    model, hooks = model_of("qwen3_5"), {"drafter.0.mixer.query": lambda query: 1.2 * query}
    capture = ["drafter.0.joined", "drafter.0.mixer.key", "drafter.0.middle", "drafter.logits"]
    out = jaxref.draft_step(model, jaxref.init_draft_state(model, capacity=16), [TOKENS], capture=capture, hooks=hooks)
    report = jaxref.check(model, TOKENS, sites=out.captured, precision="f32")
    assert (report.first_site, report.first_layer, report.cause) == ("drafter.0.middle", None, "attention_scale")


def test_an_assistants_choice_of_clusters_is_judged_too():
    assert checked("gemma4-clusters", drafted("gemma4-clusters")).verdict == "rounding"
    worst = drafted("gemma4-clusters", {"drafter.clusters.product": lambda scores: -scores})
    assert checked("gemma4-clusters", worst).cause == "draft_vocabulary"


def test_a_long_window_is_compared_row_by_row_and_a_folder_keeps_its_rates(tmp_path):
    np.save(ids := tmp_path / "ids.npy", tokens := np.random.default_rng(0).integers(3, 47, 100))
    command = "eval", STORED / "qwen3_5", ids, "--no-bos", "--out", tmp_path / "scores"
    first, again = result(*command, "--draft"), result(*command, "--draft")
    p = jaxref.Reference.load(STORED / "qwen3_5").step_every(tokens)[1:-1]
    q = np.asarray(jaxref.draft(STORED / "qwen3_5", [tokens])[0, :-1])
    assert first["acceptance_greedy"] == pytest.approx((p.argmax(axis=1) == q.argmax(axis=1)).mean())
    assert first["acceptance_greedy"] > 0
    assert first["acceptance_sampled"] == pytest.approx(np.minimum(softmax(p, 1), softmax(q, 1)).sum(axis=1).mean())
    assert (again["resumed_windows"], again["acceptance_sampled"]) == (1, first["acceptance_sampled"])
    assert "draft" in refusal(*command)
