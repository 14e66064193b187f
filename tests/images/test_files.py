"""A tower in llama.cpp's mmproj, and under an adapter. tests/peers holds an mmproj to what the converter read."""

import json
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxref
from tests.cases import DATA
from tests.images.stored import FOLDER, case_of

pytestmark = pytest.mark.usefixtures("x64")
MODEL = DATA / "conformance" / "qwen3_5" / "model.gguf"
WIDTH, NEURONS = 8, 12


def write_mmproj(path, text_width, up="up", down="down"):
    block = {"attn_qkv": (3 * WIDTH, WIDTH), "attn_out": (WIDTH, WIDTH), "ln1": (WIDTH,), "ln2": (WIDTH,)}
    block |= {f"ffn_{up}": (NEURONS, WIDTH), f"ffn_{down}": (WIDTH, NEURONS)}
    biased = {f"v.blk.0.{name}": shape for name, shape in block.items()} | {"v.patch_embd": (WIDTH, 3, 2, 2)}
    biased |= {"v.post_ln": (WIDTH,), "mm.0": (4 * WIDTH, 4 * WIDTH), "mm.2": (text_width, 4 * WIDTH)}
    shapes = {"v.patch_embd.weight.1": (WIDTH, 3, 2, 2), "v.position_embd.weight": (9, WIDTH)}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    writer, random = gguf.GGUFWriter(path, "clip"), np.random.default_rng(0)
    writer.add_clip_projector_type("qwen3vl_merger")
    writer.add_vision_attention_layernorm_eps(1e-6)
    sizes = {"projection_dim": text_width, "embedding_length": WIDTH, "block_count": 1, "patch_size": 2}
    for key, size in (sizes | {"attention.head_count": 2}).items():
        writer.add_uint32(f"clip.vision.{key}", size)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(size=shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_an_mmproj_is_found_only_beside_one_model_and_must_fit_it(tmp_path):
    model, width = shutil.copy(MODEL, tmp_path / "model-Q8_0.gguf"), jaxref.open(MODEL)[0].width
    shutil.copy(MODEL, tmp_path / "model-F16.gguf")
    mmproj = write_mmproj(tmp_path / "mmproj.gguf", width)
    assert jaxref.load(model).with_vision().parameters("vision.merger_down")["vision.merger_down"].shape == (width, 32)
    shutil.copy(MODEL, tmp_path / "other-F16.gguf")
    with pytest.raises(jaxref.UnsupportedError, match="name it as the mmproj"):
        jaxref.load(model).with_vision()
    assert jaxref.open(model, mmproj=mmproj)[0].vision.tower
    with pytest.raises(jaxref.CheckpointError, match="of another model"):
        jaxref.open(model, mmproj=write_mmproj(tmp_path / "wider.gguf", width + 1))


def test_an_early_mmproj_has_the_names_of_up_and_down_exchanged(tmp_path):
    width = jaxref.open(MODEL)[0].width
    files = write_mmproj(tmp_path / "usual.gguf", width), write_mmproj(tmp_path / "early.gguf", width, "down", "up")
    usual, early = (jaxref.load(MODEL, mmproj=each).with_vision().parameters("vision.*") for each in files)
    assert usual.keys() == early.keys() and all(np.array_equal(usual[name], early[name]) for name in usual)


def test_an_adapter_that_changes_the_tower_is_refused_only_with_an_image(tmp_path):
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["qkv"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    module = "base_model.model.model.visual.blocks.0.attn.qkv"
    factors = {f"{module}.lora_A.weight": np.ones((1, 16), "f"), f"{module}.lora_B.weight": np.ones((48, 1), "f")}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    reference, (tokens, images, _) = jaxref.Reference.load(FOLDER / "qwen3_vl", adapter=tmp_path), case_of("qwen3_vl")
    with pytest.raises(jaxref.UnsupportedError, match="adapter changes the vision tower"):
        reference.step(tokens, images=images)
