"""A family may have a second stack of blocks, with its own width and tensors."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxref
from jaxref.architectures.registry import FAMILIES, spec_from_config
from jaxref.kernels.span import Span
from jaxref.kernels.tiles import tiles
from jaxref.loading.fresh import random_tensors
from jaxref.loading.opening import open_checkpoint
from jaxref.running import executor as executing
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from jaxref.running.watching import Watch
from jaxref.spec import Tower

pytestmark = pytest.mark.usefixtures("x64")
MAIN = {"model_type": "llama", "vocab_size": 32, "hidden_size": 16, "intermediate_size": 24}
MAIN |= {"num_hidden_layers": 1, "num_attention_heads": 2}
DRAFTER = MAIN | {"hidden_size": 8, "num_hidden_layers": 2}
TOKENS = np.arange(8)


@pytest.fixture
def tensors(tmp_path, monkeypatch):
    def describe(settings):
        tower = Tower("drafter", 8, spec_from_config(DRAFTER).blocks, "draft.layers.")
        return replace(FAMILIES["llama"].describe(settings), family="drafting", towers=(tower,))

    family = replace(FAMILIES["llama"], name="drafting", describe=describe, model_types=("drafting",))
    monkeypatch.setitem(FAMILIES, "drafting", family)
    (tmp_path / "config.json").write_text(json.dumps(config := MAIN | {"model_type": "drafting"}))
    save_file(tensors := random_tensors(spec_from_config(config)), tmp_path / "model.safetensors")
    return tensors


@pytest.mark.parametrize("placing", ["in memory", "stacked", "streamed"])
def test_a_tower_computes_as_its_blocks_do_in_a_model_of_their_own(placing, tensors, tmp_path, monkeypatch):
    spec = spec_from_config(DRAFTER)
    own = {name.replace("draft.", "model."): each for name, each in tensors.items() if name.startswith("draft.")}
    alone = jaxref.Reference(spec, jaxref.MemorySource(random_tensors(spec) | own))
    expected = alone.capture(TOKENS, ["embedding", "1.mixer.query", "1.out"])

    monkeypatch.setattr(executing, "tiles", lambda: replace(tiles(), stacks=placing == "stacked"))
    executor = Executor(open_checkpoint(tmp_path), budget=0 if placing == "streamed" else None)
    options = Options(8, watch=Watch.of(executor.spec, capture="*.1.mixer.query", tower="drafter"))
    finished = executor.run_tower("drafter", expected["embedding"], Span.of([TOKENS], 8), options)
    assert (executor.streams, bool(executor.stacked)) == (placing == "streamed", placing == "stacked")
    np.testing.assert_allclose(finished.stream, expected["1.out"], rtol=0, atol=1e-12)
    np.testing.assert_allclose(
        finished.captured["drafter.1.mixer.query"], expected["1.mixer.query"], rtol=0, atol=1e-12
    )


def test_the_models_own_run_leaves_its_tower_out(tensors, tmp_path):
    model = jaxref.load(tmp_path)
    assert jaxref.sites(model)["drafter.0.out"].shape[-1] == 8
    assert model.with_parameters(model.parameters("drafter.*.query")).parameters("drafter.1.query").keys() == {
        "drafter.1.query"
    }
    assert list(jaxref.Reference.load(model).capture(TOKENS, "*.mixer.query")) == ["0.mixer.query"]
    gradients = jaxref.grads(model, TOKENS, "*.0.mlp.up_proj.weight")
    assert {name[:5]: each.any() for name, each in gradients.items()} == {"model": True, "draft": False}
