"""Overrides and BOS in a bake, what it says of NaN, and its bytes."""

import itertools
import json
import math

import gguf
import jax
import numpy as np
import pytest

import jaxref
from jaxref import JaxrefError
from jaxref.loading.opening import open_checkpoint
from jaxref.text.tokenizer import load_end_tokens, load_tokenizer
from jaxref_training import bake
from jaxref_training.loss import Scored
from jaxref_training.phases import Trainer
from tests.checkpoint.tiny import altered_gguf
from tests.evaluation import tiny
from tests.training.cases import LLAMA, MASK, MODELS, as_flags, files_of, made_up_skill, written

pytestmark = pytest.mark.usefixtures("no_plot")


def test_a_bake_with_overrides_records_them_and_its_export_loads(unbroken, corpus, tmp_path):
    model, out = tiny.with_tokenizer(tmp_path / "m"), tmp_path / "out"
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5, "twist": 2}))
    command = "bake", model, corpus, "--out", out, "--ignore-key", "twist", *as_flags(MASK)
    report = json.loads(tiny.run(*command, "--set", "rms_norm_eps=1e-5", "--json").out)
    assert (report["overrides"], report["ignored_keys"]) == ({"rms_norm_eps": 1e-5}, ["twist"])
    assert report["written"] == unbroken.report["written"]
    assert open_checkpoint(out / "model").origin.settings["rms_norm_eps"] == 1e-5
    assert "overrides was" in tiny.refusal(*command)


def test_a_gguf_export_holds_keys_that_overrides_added(tmp_path):
    overrides = {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4, "llama.rope.freq_base": 500}
    base = open_checkpoint(MODELS / "llama_q8_0", overrides=overrides)
    export = written(base, made_up_skill(base, trains=False), tmp_path / "model")
    assert export.spec.blocks[0].mixer == base.spec.blocks[0].mixer
    fields = gguf.GGUFReader(tmp_path / "model" / "model.gguf").fields
    assert [fields[key].types[0].name for key in overrides] == ["STRING", "FLOAT32", "FLOAT32"]


def test_a_bake_resumes_with_the_bos_that_it_began_with(corpus, tmp_path):
    model, out = tiny.with_tokenizer(tmp_path / "m"), tmp_path / "out"
    first = bake(model, corpus, out, bos=True, **MASK)
    assert first["bos"] == tiny.BOS and "trained with BOS" in first["notes"][0]
    with pytest.raises(JaxrefError, match="bos was 1, and is now null"):
        bake(model, corpus, out, **MASK)
    # As the first release wrote it, had the tokenizer's default then been to add BOS.
    manifest = json.loads((out / "bake.json").read_text())
    kept = manifest.keys() - {"bos", "asked_bos", "overrides", "ignored_keys"}
    (out / "bake.json").write_text(json.dumps({key: manifest[key] for key in kept}))
    assert bake(model, corpus, out, **MASK) == first


def test_the_sample_is_each_models_greedy_text(corpus, tmp_path):
    model, prompt = tiny.with_tokenizer(tmp_path / "m"), np.load(corpus)[:8]
    sample = bake(model, corpus, tmp_path / "out", bos=False, **MASK)["sample"]
    tokenizer, ends = load_tokenizer(model), load_end_tokens(model)
    assert sample["prompt"] == tokenizer.decode(prompt) and sample["before"] != sample["after"]
    assert sample["expected"] == tokenizer.decode(np.load(corpus)[8:16])
    for name, folder in (("before", model), ("after", tmp_path / "out" / "model")):
        tokens, reference = prompt, jaxref.load(folder)
        with jax.enable_x64(True):
            while len(tokens) < 16:
                row, state = np.resize(tokens, (1, 16)), jaxref.init_state(reference.spec, 1, 16)
                tokens = np.append(tokens, jaxref.forward(reference, state, row).logits[0, len(tokens) - 1].argmax())
        text = "".join(map(tokenizer.continuation(prompt), itertools.takewhile(lambda t: t not in ends, tokens[8:])))
        assert sample[name] == text


def test_a_written_model_that_gives_nan_is_no_improvement(finished, unbroken, corpus, monkeypatch):
    monkeypatch.setattr(Trainer, "scored", lambda *_: Scored([np.full(3, math.nan)], []))
    report = bake(LLAMA, corpus, finished, eval=unbroken.other, **MASK)
    assert unbroken.report["improved"] and not report["improved"]
    assert "held-out loss is not finite" in report["verdict"] and f"not finite on {unbroken.other}" in report["verdict"]


def test_equal_bakes_write_equal_bytes(unbroken, corpus, tmp_path):
    bake(LLAMA, corpus, tmp_path / "out", eval=unbroken.other, **MASK)
    for name in ("model", "skill"):
        assert files_of(tmp_path / "out" / name) == files_of(unbroken.out / name)
    assert (tmp_path / "out" / "report.json").read_bytes() == (unbroken.out / "report.json").read_bytes()
    skill = made_up_skill(open_checkpoint(LLAMA))
    for number in range(8):
        skill.write(tmp_path / str(number))
    assert len({(tmp_path / str(number) / "skill.safetensors").read_bytes() for number in range(8)}) == 1


def test_token_ids_are_baked_though_the_tokenizer_cannot_be_read(tmp_path):
    changes = {"tokenizer.ggml.model": "rwkv", "tokenizer.ggml.tokens": [f"t{number}" for number in range(256)]}
    base = altered_gguf(tmp_path / "base.gguf", keys=changes)
    np.save(tmp_path / "ids.npy", np.arange(160))
    settings = {"recipe": "lora", "chunk": 16, "held_out": 2, "polish_steps": 1, "dtype": "float32", "bos": False}
    assert bake(base, tmp_path / "ids.npy", tmp_path / "out", **settings)["bos"] is None
