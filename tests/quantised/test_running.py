"""A quantised model goes wherever its twin in float64 does, with the same results."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxref
from jaxref.kernels import tiles as tuning
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.skill import Fingerprint
from tests.cases import assert_close, random_tokens
from tests.evaluation.tiny import result
from tests.quantised.writers import FORMATS, twins
from tests.training.test_export import assert_computes_the_masked_model

TOKENS = random_tokens(12)


def test_experts_and_tables_with_group_indices_stream(tmp_path):
    packed, plain = twins(tmp_path, "qwen3_moe", *FORMATS["ct int4 ordered"])
    streamed = jaxref.Reference.load(packed).with_cache_budget(1)
    assert_close(streamed.step_every(TOKENS), jaxref.Reference.load(plain).step_every(TOKENS))


@pytest.mark.thorough
def test_stacked_layers_keep_their_own_indices_and_give_gradients(tmp_path, monkeypatch):
    packed, plain = twins(tmp_path, "mistral", *FORMATS["gptq ordered"], layers=2)
    for name in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(tuning, name, dataclasses.replace(getattr(tuning, name), stacks=True))
    assert_close(*(jaxref.Reference.load(folder).step_every(TOKENS) for folder in (packed, plain)))
    monkeypatch.undo()
    model = jaxref.load(packed)
    found, expected = (jaxref.grads(each, TOKENS, "*.up_proj.weight") for each in (model, jaxref.load(plain)))
    assert len(found) == 2
    for name in expected:
        assert_close(found[name], expected[name])
    assert {leaf.dtype.kind for leaf in jax.tree.leaves(model.widen())} == {"f"}


def test_weights_compare_as_their_values(tmp_path):
    found = result("compare", *twins(tmp_path, "qwen3_moe", *FORMATS["gptq ordered"]), "--weights")
    assert found["identical"] == found["compared"] > 10 and not found["unmatched"]


@pytest.mark.parametrize("name", ["gptq ordered", "ct nvfp4", "mlx 3", "bnb nf4 nested"])
def test_a_bake_on_a_quantised_base_is_written_as_floats(tmp_path, name):
    packed, _ = twins(tmp_path, "qwen3_moe", *FORMATS[name])
    assert (
        "quantization_config" not in assert_computes_the_masked_model(open_checkpoint(packed), tmp_path).origin.settings
    )


def test_a_skill_knows_its_base_by_the_group_indices_too(tmp_path):
    in_order = {"model.layers.0.mlp.up_proj.g_idx": np.arange(96, dtype=np.int32) // 16}
    first, _ = twins(tmp_path / "first", "mistral", *FORMATS["gptq ordered"])
    second, _ = twins(tmp_path / "second", "mistral", *FORMATS["gptq ordered"], changes=in_order)
    assert Fingerprint.of(open_checkpoint(first)).sha256 != Fingerprint.of(open_checkpoint(second)).sha256
