"""Twins: what they keep of a model, and that each of their tensors counts."""

import json

import numpy as np
import pytest

import jaxref
from jaxref.architectures.registry import FAMILIES, spec_from_config
from jaxref.layers.declaration import with_each
from jaxref.loading.byte_tokenizer import byte_vocabulary
from jaxref.loading.shrinking import shrunk
from jaxref.loading.twin import write_twin
from jaxref.spec import tower_places
from tests.architectures.variants import family_config
from tests.cases import random_tokens
from tests.checkpoint.tiny import LLAMA_GGUF
from tests.evaluation.tiny import refusal, result
from tests.test_drafting import STORED, drafter_in

BYTES = byte_vocabulary()
HUGE = {"vocab_size": 150_000, "hidden_size": 8192, "num_attention_heads": 64, "intermediate_size": 28672}
LLAMA = HUGE | {"model_type": "llama", "num_hidden_layers": 80, "num_key_value_heads": 8}
EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
LARGE = {
    "implied heads": LLAMA,
    "repeated keys": LLAMA | {"model_type": "lfm2", "block_dim": 8192, "num_heads": 64, "full_attn_idxs": [2, 50]},
    "late windows": LLAMA | {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 70},
    "shared keys": LLAMA | {
        "model_type": "gemma4_text", "num_hidden_layers": 36, "num_kv_shared_layers": 18,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 6},
    "groups": HUGE | EXPERTS | {"model_type": "deepseek_v32", "num_hidden_layers": 61, "rope_scaling": YARN},
    "n-grams": LLAMA | EXPERTS | {
        "model_type": "qwen4_moe_text", "shared_expert_intermediate_size": 512, "ple_layer_ids": [2],
        "eos_token_id": 9},
    "mamba": LLAMA | {
        "model_type": "granitemoehybrid", "num_local_experts": 64, "mamba_n_heads": 256,
        "layer_types": ["mamba", "attention"] * 40},
    "two mixers": LLAMA | {"model_type": "falcon_h1", "mamba_d_ssm": 4096, "mamba_n_heads": 32, "mamba_d_head": 128},
}  # fmt: skip
HEAD_SIZES = ("head_dim", "key_dim", "value_dim", "plain_dim", "latent_rank", "dims")


def features(spec):
    """Each kind of block, as its weights, its sites and the sizes of its heads."""

    def sizes(block):
        found = []
        with_each(block, lambda part: found.extend(getattr(part, name, None) for name in HEAD_SIZES) or part)
        return tuple(found)

    return {(*spec.weights_of(at), *spec.sites_of(at), sizes(block)) for at, block in enumerate(spec.blocks)}


def twin_of(config):
    return shrunk(config, BYTES.size, BYTES.tokens)


@pytest.mark.parametrize("config", [*LARGE.values(), *map(family_config, FAMILIES)], ids=[*LARGE, *FAMILIES])
def test_a_twin_is_small_and_keeps_each_kind_of_layer_and_its_heads(config):
    twin = twin_of(config).spec
    assert features(twin) == features(spec_from_config(config))
    assert sum(weight.size for at in (None, *range(twin.layers)) for weight in twin.weights_of(at).values()) < 20e6


def test_a_short_prompt_reaches_every_length_that_the_release_uses():
    assert {block.mixer.window for block in twin_of(LARGE["late windows"]).spec.blocks} == {None, 16}
    mixer = twin_of(LARGE["groups"]).spec.blocks[0].mixer
    assert (mixer.rope.scaling.original_context, mixer.indexer.budget) == (64, 8)
    never_reached = LLAMA | {"model_type": "phi3", "sliding_window": 262144}
    assert twin_of(never_reached).spec.blocks[0].mixer.window == 262144


def test_a_multimodal_quantised_release_has_a_plain_text_twin():
    text = LLAMA | {"model_type": "qwen3_vl_text", "rope_theta": 5e6, "rope_scaling": {"mrope_section": [24, 20, 20]}}
    outer = {"model_type": "qwen3_vl", "vision_config": {}, "quantization_config": {"quant_method": "fp8"}}
    twin = twin_of(outer | {"text_config": text}).settings
    assert (twin["architectures"], twin["dtype"]) == (["Qwen3ForCausalLM"], "bfloat16")
    assert not twin.keys() & {"text_config", "vision_config", "quantization_config"}


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next", "nemotron_h"])
def test_every_tensor_moves_the_logits(family, tmp_path):
    write_twin(tmp_path, family_config(family), BYTES)
    model, tokens = jaxref.load(tmp_path), random_tokens(40)
    gradients, (_, source) = jaxref.grads(model, tokens), jaxref.open(tmp_path)
    choosing = {name for _, role, at in model.layout if role == "selection_bias" for name in at.names}
    drafting = {name for name in source.tensors if name.startswith("mtp.")}
    for name in source.tensors.keys() - choosing - drafting:  # a choice has no gradient
        assert np.linalg.norm(np.asarray(gradients[name]) * source.values(name)) > 1e-5, name


@pytest.mark.parametrize("name", ["glm4_moe-two", "qwen3_next", "eagle3", "eagle3-speculators", "gemma4-clusters"])
def test_a_twin_keeps_the_drafter(name, tmp_path):
    def features(folder):
        spec = jaxref.Reference.load(folder, drafter=drafter_in(folder)).spec
        return [(str(place), *spec.sites_of(place)) for place in tower_places(spec)]

    separate = drafter_in(release := STORED / name)
    result("tiny", release, "--out", tmp_path / "twin", *["--drafter", separate] * (separate is not True))
    assert features(tmp_path / "twin") == features(release)


def test_the_command_writes_a_model_that_reads_text_and_follows_its_seed(tmp_path):
    (config := tmp_path / "large.json").write_text(json.dumps(LLAMA))
    for name, seed in (("one", 1), ("again", 1), ("other", 2)):
        assert result("tiny", config, "--out", tmp_path / name, "--seed", seed)["bytes"] < 10e6
    one, again, other = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("one", "again", "other"))
    assert one == again != other
    tokenizer = jaxref.load(tmp_path / "one").tokenizer
    assert tokenizer.encode("né").tolist() == list("né".encode())
    assert tokenizer.decode(tokenizer.encode("a b\n🦙")) == "a b\n🦙"


def test_the_command_replaces_nothing_and_leaves_nothing_when_it_fails(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(LLAMA))
    assert "not an empty folder" in refusal("tiny", config, "--out", tmp_path)
    assert "has no config.json" in refusal("tiny", LLAMA_GGUF, "--out", tmp_path / "twin")
    assert list(tmp_path.iterdir()) == [config]
