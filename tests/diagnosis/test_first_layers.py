"""A dump of only the first layers."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxref
from jaxref.loading.opening import spec_of
from tests.cases import checkpoint
from tests.diagnosis.engines import TOKENS, float32_dump, with_part
from tests.evaluation.tiny import refusal, result
from tests.tiny import config_of, random_tensors


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """A model of four layers, and a folder that lacks the shards of the last two."""
    folder, config = tmp_path_factory.mktemp("sharded"), config_of("llama", num_hidden_layers=4)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: each.astype(np.float32) for name, each in random_tensors(spec_of(folder)).items()}
    shard_of = {name: f"{name.split('.')[2] if '.layers.' in name else 'ends'}.safetensors" for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    for shard in set(shard_of.values()):
        save_file({name: each for name, each in tensors.items() if shard_of[name] == shard}, folder / shard)
    model = jaxref.load(folder)
    for shard in ("2.safetensors", "3.safetensors"):
        (folder / shard).unlink()
    return model, folder


def with_embedding(model, layers):
    return [model.parameters("embedding", dtype=np.float32)["embedding"][TOKENS], *layers]


@pytest.mark.parametrize("embedding", [False, True])
def test_only_their_shards_are_needed(sharded, embedding):
    model, folder = sharded
    faulty = with_part(model, 1, "mixer", scale=1.05 * model.spec.blocks[1].mixer.scale)
    for engine, first_layer in ((model, None), (faulty, 1)):
        layers = float32_dump(engine)["layers"][:2]
        layers = with_embedding(model, layers) if embedding else layers
        for given in (folder, model):
            report = jaxref.check(given, TOKENS, layers=layers, precision="f32", cause=False)
            assert (report.verdict, report.first_layer) == ("fault" if first_layer else "rounding", first_layer)
            assert "only the first 2 of its 4 layers" in " ".join(report.notes)


def test_the_command_takes_layers_or_sites_and_logits_need_the_whole_model(sharded, tmp_path):
    (model, folder), flags = sharded, ("--precision", "f32")
    dump = float32_dump(model)
    np.savez(tmp_path / "layers.npz", tokens=TOKENS, layers=with_embedding(model, dump["layers"][:2]))
    save_file({"tokens": TOKENS, "site/1.out": dump["layers"][1]}, tmp_path / "site.safetensors")
    for name in ("layers.npz", "site.safetensors"):
        assert result("check", folder, tmp_path / name, *flags)["verdict"] == "rounding"
    np.savez(tmp_path / "deeper.npz", tokens=TOKENS, layers=dump["layers"][:3])
    assert "2.safetensors is missing" in refusal("check", folder, tmp_path / "deeper.npz", *flags)
    with pytest.raises(jaxref.InputError, match="without logits may stop short"):
        jaxref.check(model, TOKENS, dump["logits"], dump["layers"][:2], precision="f32")


def test_a_gguf_is_cut_short_too():
    name = checkpoint("llama_q8_0")
    layers = float32_dump(jaxref.load(name))["layers"][:1]
    assert jaxref.check(name, TOKENS, layers=layers, precision="f32").verdict == "rounding"
