"""A LoRA over a base computes what the base does with the product of the factors added to its weights."""

import json
import shutil

import huggingface_hub.constants
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxref
from jaxref.corpus.encoder import Encoder
from jaxref.loading.layout import lay_out
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.peft_writing import write_adapter
from jaxref.loading.skill import Fingerprint, Skill
from tests.evaluation import tiny
from tests.training.cases import LLAMA, MODELS

TOKENS = np.random.default_rng(0).integers(3, 256, tiny.WINDOW - 1)
CONFIG = {
    "peft_type": "LORA",
    "r": 2,
    "lora_alpha": 3,
    "use_rslora": True,
    "alpha_pattern": {r"1\.mlp\.(up|x)_proj": 5},
}
MODULES = ["model.layers.0.self_attn.k_proj", "model.layers.1.mlp.up_proj", "lm_head", "model.embed_tokens"]


def adapter_for(base, folder, modules=MODULES, **config):
    """Writes an adapter, and gives the base's tensors with it merged."""
    source, draw, factors = jaxref.open(base)[1], np.random.default_rng(1), {}
    merged = {name: source.values(name) for name in source.tensors}
    merged.setdefault("lm_head.weight", merged["model.embed_tokens.weight"].copy())
    for module in modules:
        rows, columns = merged[f"{module}.weight"].shape
        up, down = (draw.normal(0, 0.1, shape).astype(np.float32) for shape in ((rows, 2), (2, columns)))
        merged[f"{module}.weight"] += up.astype(float) @ down * (5 if "1.mlp.up" in module else 3) / np.sqrt(2)
        table = {"lora_embedding_A": up.T.copy(), "lora_embedding_B": down.T.copy()}
        own = table if "embed" in module else {"lora_A.weight": down, "lora_B.weight": up}
        factors |= {f"base_model.model.{module}.{name}": factor for name, factor in own.items()}
    folder.mkdir(exist_ok=True)
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(CONFIG | {"target_modules": modules} | config))
    return merged


def lora_skill(base):
    draw, tensors = np.random.default_rng(2), {}
    for layer, role, at in lay_out(base.spec, base.source):
        if layer is not None and at.is_matrix and at.declared.trained:
            shapes = {"up": (*at.shape[:-1], 2), "down": (*at.shape[:-2], 2, at.shape[-1])}
            # Multiples of a power of two, so that the skill's merging into float32 rounds little.
            tensors |= {f"{layer}.{role}.{name}": draw.integers(-4, 5, shape) / 32 for name, shape in shapes.items()}
    return Skill(Fingerprint.of(base), {name: tensor.astype(np.float32) for name, tensor in tensors.items()})


@pytest.mark.parametrize("budget", [[], ["--cache-budget", "150KiB"]], ids=["resident", "streamed"])
def test_an_adapter_is_applied_exactly(tmp_path, budget):
    (merged := tmp_path / "merged").mkdir()
    save_file(adapter_for(LLAMA, tmp_path / "adapter"), merged / "model.safetensors")
    config = json.loads((LLAMA / "config.json").read_text())
    (merged / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    np.save(tmp_path / "ids.npy", TOKENS)
    result = tiny.result("eval", LLAMA, tmp_path / "ids.npy", "--adapter", tmp_path / "adapter", *budget)
    assert result["nll"] == pytest.approx(tiny.oracle_nll(TOKENS, merged), abs=1e-11)
    assert tiny.result("compare", merged, LLAMA, "--weights", "--adapter", tmp_path / "adapter")["max_error"] < 1e-14


def test_an_adapter_is_found_beside_its_base_and_finds_its_base(tmp_path):
    beside = shutil.copytree(LLAMA, tmp_path / "beside")
    for folder in (beside, tmp_path / "alone"):
        adapter_for(LLAMA, folder, MODULES[:1], base_model_name_or_path=str(LLAMA))
    named = jaxref.load(LLAMA, adapter=tmp_path / "alone").blocks[0]["key"].low_rank
    for model in (jaxref.load(beside), jaxref.load(beside, adapter=beside), jaxref.load(tmp_path / "alone")):
        np.testing.assert_array_equal(model.blocks[0]["key"].low_rank.up, named.up)
    assert "has a PEFT adapter" in tiny.refusal("bake", beside, "-", "--out", tmp_path / "out")


def test_another_revision_of_a_repository_is_another_adapter(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--owner--repo"
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    for branch, commit, module in zip(("main", "v2"), ("a" * 40, "b" * 40), MODULES, strict=False):
        (repository / "refs" / branch).write_text(commit)
        adapter_for(LLAMA, repository / "snapshots" / commit, [module], base_model_name_or_path=str(LLAMA))
    assert open_checkpoint("owner/repo", adapter="owner/repo").source.low_rank
    with pytest.raises(jaxref.UnsupportedError, match="only one can be applied"):
        open_checkpoint("owner/repo", adapter="hf.co/owner/repo/tree/v2")


@pytest.mark.parametrize("case", ["llama_q8_0", "phi3", "deepseek_v3", "gpt_oss", "llama4", "qwen4_exp"])
def test_a_bakes_adapter_changes_the_weights_as_its_skill_does(tmp_path, case):
    skill = lora_skill(base := open_checkpoint(MODELS / case))
    skill.write(tmp_path / "skill")
    write_adapter(tmp_path / "adapter", base, skill.tensors, case)
    sides = MODELS / case, MODELS / case, "--a-skill", tmp_path / "skill"
    assert tiny.result("compare", *sides, "--weights")["max_error"] > 0.01
    assert tiny.result("compare", *sides, "--weights", "--adapter", tmp_path / "adapter")["max_error"] < 1e-6


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"some_new_variant": {"on": True}}, "some_new_variant"),
        ({"r": 4}, "has the rank 2"),
        ({"rank_pattern": {"(.*)*x": 1}}, "repeats so much"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(tmp_path, config, message):
    adapter_for(LLAMA, tmp_path, **config)
    with pytest.raises(jaxref.JaxrefError, match=message):
        jaxref.open(LLAMA, adapter=tmp_path)


def test_an_adapter_for_another_base_is_refused(tmp_path):
    adapter_for(LLAMA, tmp_path, MODULES[:2])
    with pytest.raises(jaxref.CheckpointError, match=r"for another base|no matrix of this"):
        jaxref.open(MODELS / "qwen3_moe", adapter=tmp_path)


def test_an_adapters_tokenizer_files_come_before_the_bases(tmp_path):
    base, folder = tiny.with_template(tiny.with_tokenizer(tmp_path / "base")), tmp_path / "adapter"
    adapter_for(LLAMA, folder, MODULES[:1], base_model_name_or_path=str(base))

    def seen():
        encoders = Encoder(open_checkpoint(base, adapter=folder)), Encoder(open_checkpoint(folder))
        (found,) = {(each.chat.templates["default"].source, each.bos, each.tokenizer.eos_token) for each in encoders}
        return found

    assert seen() == (tiny.TEMPLATE, None, tiny.EOS)
    tiny.byte_tokenizer(bos=True).save(str(folder / "tokenizer.json"))
    assert seen() == (tiny.TEMPLATE, tiny.BOS, tiny.EOS)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "stated", "eos_token": "a"}))
    assert seen() == ("stated", None, tiny.byte_tokenizer().token_to_id("a"))
    (folder / "chat_template.jinja").write_text("in a file")
    assert seen()[0] == "in a file"
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 77}))
    assert 77 in Encoder(open_checkpoint(folder)).end_tokens
    for each in (base, folder):
        (each / "tokenizer.model").write_text(each.name)
    with pytest.raises(jaxref.CheckpointError, match=r"tokenizer\.model differs"):
        seen()


def test_without_target_modules_only_pefts_default_is_applied(tmp_path):
    usual = [
        f"model.layers.{layer}.self_attn.{name}_proj" for layer in range(jaxref.open(LLAMA)[0].layers) for name in "qv"
    ]
    adapter_for(LLAMA, tmp_path, [*usual, MODULES[0]], target_modules=None)
    spec, source = jaxref.open(LLAMA, adapter=tmp_path)
    assert len(source.low_rank) == len(usual) and "k_proj.weight' are not applied" in spec.notes[-1]
    with pytest.raises(jaxref.UnsupportedError, match="PEFT has no default for qwen3_moe"):
        jaxref.open(MODELS / "qwen3_moe", adapter=tmp_path)


def test_a_token_that_only_an_adapters_settings_name_is_added(tmp_path):
    base, folder = tiny.with_tokenizer(tmp_path / "base"), tmp_path / "adapter"
    adapter_for(LLAMA, folder, MODULES[:1])
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": {"256": {"content": "<x>"}}}))
    assert jaxref.Reference.load(base, adapter=folder).tokenizer.encode("<x>").tolist() == [256]
