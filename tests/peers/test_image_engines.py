"""Twins that have a vision tower, in transformers and in llama.cpp."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import jaxref
from jaxref.loading.byte_tokenizer import byte_vocabulary
from jaxref.loading.twin import write_twin
from tests.cases import assert_close
from tests.images.releases import RELEASES
from tests.peers.test_images import inputs_of

GRIDS = {"gemma3": [(16, 16)] * 2, "gemma4": [(12, 18), (15, 6)]}
TEXT = "Look: <__media__> and say what lies on the shore at low tide, in as few words as will do."


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    for name, config in RELEASES.items():
        (folder / name).mkdir()
        write_twin(folder / name, config, byte_vocabulary())
    return folder


def inputs_for(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return inputs_of(config, GRIDS.get(folder.name, [(10, 12), (14, 6)]), config.image_token_id, 256)


def engine_of(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16)


@pytest.mark.parametrize("name", RELEASES)
def test_a_twin_passes_from_transformers_in_bfloat16(name, twins, quick_compiling):
    dump = jaxref.testing.dump_transformers(engine_of(twins / name), *inputs_for(twins / name))
    report = jaxref.check(twins / name, **dump, precision="bf16", cause=False)
    assert report.verdict == "rounding", str(report)
    assert {"vision.embedding", "vision.1.out", "vision.merger.out"} <= {stage.name for stage in report.stages}
    report = jaxref.check(twins / name, dump["tokens"], dump["logits"], images=dump["images"], precision="bf16")
    assert report.verdict == "rounding", str(report)


@pytest.mark.parametrize(
    ("module", "setting", "value", "site", "cause"),
    [
        ("blocks.1.attn", "scaling", 0.15, "vision.1.out", "attention_scale"),
        ("merger", "act_fn", torch.nn.SiLU(), "vision.merger.out", None),
        ("deepstack_merger_list.1.norm", "eps", 0.5, "vision.deepstack.1.out", None),
    ],
)
def test_a_fault_in_a_tower_or_a_merger_is_found_there(module, setting, value, site, cause, twins, quick_compiling):
    engine = engine_of(folder := twins / "qwen3_vl")
    setattr(engine.model.visual.get_submodule(module), setting, value)
    report = jaxref.check(folder, **jaxref.testing.dump_transformers(engine, *inputs_for(folder)), precision="bf16")
    print(report)
    assert (report.verdict, report.first_site) == ("fault", site), str(report)
    assert cause in (None, report.cause), str(report)


@pytest.fixture(scope="module")
def converted(twins, llama_cpp_source, tmp_path_factory):
    """A folder for each family, with its model and its mmproj in float32."""
    scratch, commands = tmp_path_factory.mktemp("converted"), []
    for name in RELEASES:
        (scratch / name).mkdir()
        common = [str(twins / name), "--outtype", "f32", "--outfile"]
        commands += [[*common, str(scratch / name / "model.gguf"), *["--with-tokenizer"] * (name != "qwen3_5")]]
        commands += [[*common, str(scratch / name / "mmproj-f32.gguf"), "--mmproj"]]
    script = Path(__file__).with_name("run_converter.py")
    run = subprocess.run([sys.executable, script, llama_cpp_source, json.dumps(commands)], capture_output=True)
    assert run.returncode == 0, run.stderr[-3000:].decode(errors="replace")
    return scratch


@pytest.mark.parametrize("name", RELEASES)
def test_an_mmproj_means_what_its_checkpoint_does(name, twins, converted, quick_compiling):
    (tokens, images), reference = inputs_for(twins / name), jaxref.Reference.load(twins / name)
    stated = {"tokenizer.ggml.image_token_id": reference.spec.vision.token} if name == "qwen3_5" else {}
    found = jaxref.Reference.load(converted / name, overrides=stated).step_every(tokens, images=images)
    # The converter adds 1 to gains in float32, keeps Gemma 3's last matrix in float16, and has an epsilon in float32.
    assert_close(found, reference.step_every(tokens, images=images), 1e-3)


@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl"])
def test_llama_cpp_passes_with_an_image(name, converted, llama_cpp, quick_compiling):
    rows, columns = (224, 224) if name == "gemma3" else (168, 140)
    image = np.random.default_rng(0).integers(0, 256, (rows, columns, 3), np.uint8)
    files = converted / name / "model.gguf", converted / name / "mmproj-f32.gguf"
    tokens, embeddings, logits = llama_cpp.with_image(*files, TEXT, image)
    model = jaxref.load(files[0], mmproj=files[1])
    tokens, pixels = np.where(tokens < 0, model.spec.vision.token, tokens), image.transpose(2, 0, 1) / 127.5 - 1
    images = {"pixel_values": pixels[None]}
    if name != "gemma3":
        squares = np.stack([pixels] * 2, 1).reshape(3, 2, rows // 28, 2, 14, columns // 28, 2, 14)
        patches = squares.transpose(2, 5, 3, 6, 0, 1, 4, 7).reshape(-1, 6 * 14**2)
        images = {"pixel_values": patches, "image_grid_thw": [[1, rows // 14, columns // 14]]}
    for sites in ({"vision.merger.out": embeddings}, None):
        report = jaxref.check(model, tokens, logits, sites=sites, images=images, precision="llama.cpp", cause=False)
        print(report)
        assert report.verdict == "rounding", str(report)
