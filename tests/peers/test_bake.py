"""transformers and llama.cpp load what a bake writes, and compute with it what the bake meant."""

import numpy as np
import pytest
import torch
import transformers

from jaxref.loading.opening import open_checkpoint
from jaxref.loading.skill import Fingerprint, Skill
from jaxref_training import bake
from tests.evaluation import tiny
from tests.training.cases import LLAMA, LORA, MASK, MODELS, PRUNE, made_up_skill, write_tokens, written

TOKENS = np.random.default_rng(0).integers(3, 256, 24)


def loaded(folder):
    """As a user would load it: in the type that its config names."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model, problems = getattr(transformers, config.architectures[0]).from_pretrained(
        folder, experts_implementation="eager", output_loading_info=True
    )
    assert not any(problems.values()), problems
    return model.eval().requires_grad_(False)


def narrow_and_whole(base, skill, folder, **settings):
    """The same model twice: with its dead neurons removed, and with them zeroed in place."""
    narrow = written(base, skill, folder / "narrow", **settings)
    whole = written(base, skill, folder / "whole", **settings | {"width_multiple": 1 << 20})
    assert narrow.spec != whole.spec == base.spec
    return folder / "narrow", folder / "whole"


@pytest.mark.parametrize("settings", [MASK, PRUNE], ids=["mask", "prune"])
def test_transformers_gives_the_reported_perplexity(settings, tmp_path):
    corpus = write_tokens(tmp_path / "tokens.npy")
    report = bake(LLAMA, corpus, tmp_path / "out", **settings | {"export_type": "auto"})
    held_out = torch.tensor(np.load(corpus)[:48].reshape(3, 16))
    loss = loaded(tmp_path / "out" / "model")(held_out, labels=held_out).loss
    assert report["pruned"] > 0 and loss.exp().item() == pytest.approx(report["written"], rel=1e-5)


@pytest.mark.parametrize("family", sorted(path.parent.name for path in MODELS.glob("*/model.safetensors")))
def test_transformers_loads_a_narrowed_export(family, tmp_path):
    base = open_checkpoint(MODELS / family)
    folders = narrow_and_whole(base, made_up_skill(base), tmp_path, width_multiple=1)
    narrow, whole = (loaded(folder)(torch.tensor(TOKENS[None])).logits.numpy() for folder in folders)
    np.testing.assert_allclose(narrow, whole, rtol=0, atol=1e-4 * np.abs(whole).max())


@pytest.mark.parametrize("family", sorted(path.parent.name for path in MODELS.glob("*/model.gguf")))
def test_llama_cpp_loads_a_narrowed_export(family, llama_cpp, tmp_path):
    base = open_checkpoint(MODELS / family / "model.gguf")
    folders = narrow_and_whole(base, made_up_skill(base), tmp_path, width_multiple=4, export_type="float32")
    narrow, whole = (llama_cpp.logits(folder / "model.gguf", TOKENS, "f32") for folder in folders)
    # llama.cpp rounds what a 16-bit or quantised matrix reads, and a last-place difference can flip such a rounding.
    np.testing.assert_allclose(narrow, whole, rtol=0, atol=2e-2 * np.abs(whole).max())


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_llama_cpp_gives_a_pruned_ggufs_perplexity(family, llama_cpp, tmp_path):
    corpus = write_tokens(tmp_path / "tokens.npy")
    report = bake(MODELS / family / "model.gguf", corpus, tmp_path / "out", **PRUNE | {"width_multiple": 4})
    held_out = np.load(corpus)[:48].reshape(3, 16)
    logits = np.stack([llama_cpp.logits(tmp_path / "out" / "model" / "model.gguf", row, "f32") for row in held_out])
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits[:, :-1]).mT, torch.tensor(held_out[:, 1:]))
    assert report["pruned"] >= 0.1 and loss.exp().item() == pytest.approx(report["written"], rel=2e-3)


def test_llama_cpp_runs_a_pruned_quantised_smollm2_with_its_tokenizer(llama_cpp, smollm2_gguf, tmp_path):
    path, text = smollm2_gguf("Q4_K_M"), "One, two, three, four, five, six, seven, eight,"
    base = open_checkpoint(path)
    skill = Skill(Fingerprint.of(base), {f"{layer}.mask": np.arange(1536) % 40 != 7 for layer in range(30)})
    export = written(base, skill, tmp_path / "model")
    assert export.origin.settings == base.origin.settings | {"llama.feed_forward_length": 1504}
    tokens = llama_cpp.tokenize(tmp_path / "model" / "model.gguf", text)
    assert tokens == llama_cpp.tokenize(path, text)
    logits = llama_cpp.logits(tmp_path / "model" / "model.gguf", tokens, "f32")
    assert [logits[-1].argmax()] == llama_cpp.tokenize(path, " nine")


def test_transformers_reads_the_tokenizer_that_a_bake_was_given(tmp_path):
    base = tiny.with_template(tiny.with_tokenizer(tmp_path / "base"), "old")
    named = tiny.with_template(tiny.with_tokenizer(tmp_path / "named", bos=True))
    bake(base, write_tokens(tmp_path / "tokens.npy"), tmp_path / "out", tokenizer=named, **LORA)
    for part in ("model", "adapter"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out" / part)
        assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<s>user\na</s>\n"
        assert tokenizer.encode("ab") == [tiny.BOS, 97, 98]
