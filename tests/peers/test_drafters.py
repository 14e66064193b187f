"""Each kind of drafter against other implementations."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import jaxref
from tests.peers import drafters
from tests.peers.test_families import TOKENS, TOLERANCE
from tests.test_drafting import STORED, drafter_in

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
