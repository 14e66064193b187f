"""Files that are split, cut, absurd, or changed while open."""

import contextlib
import json
import os
import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxref
from jaxref.checkpoint.files import LocalFile
from jaxref.checkpoint.gguf_file import read_header
from jaxref_training import bake
from tests import vocabularies
from tests.checkpoint.tiny import (
    DATA,
    LLAMA_GGUF,
    SPLIT,
    altered_folder,
    altered_gguf,
    assert_same_model,
    config_of,
    copy_of,
)

INDEX = "model.safetensors.index.json"
MEMORY_CAP = 8 << 20
HUGE = 1 << 60


@contextlib.contextmanager
def refused_cheaply(message):
    """Also holds what was allocated, and so what was read, under a cap."""
    tracemalloc.start()
    try:
        with pytest.raises(jaxref.JaxrefError, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < MEMORY_CAP
    finally:
        tracemalloc.stop()


def test_shards_hold_what_safetensors_reads():
    _, source = jaxref.open(DATA / "llama_sharded")
    shards = [load_file(path) for path in (DATA / "llama_sharded").glob("*.safetensors")]
    expected = {name: tensor.astype(np.float64) for shard in shards for name, tensor in shard.items()}
    np.testing.assert_equal({name: source.values(name) for name in source.tensors}, expected)


def test_a_split_gguf_holds_what_gguf_reads():
    _, source = jaxref.open(DATA / "llama_q4_k_m_split" / SPLIT[1])
    parts = [gguf.GGUFReader(DATA / "llama_q4_k_m_split" / part).tensors for part in SPLIT]
    expected = {tensor.name: np.array(tensor.data) for part in parts for tensor in part}
    np.testing.assert_equal({name: source.read(name) for name in source.tensors}, expected)
    for start, stop in ((3, 9), (250, 10**6), (5, 5)):
        np.testing.assert_equal(
            source.read("token_embd.weight", start, stop), expected["token_embd.weight"][start:stop]
        )


def test_a_first_part_with_only_metadata_serves_every_part(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", split_max_tensors=1, small_first_shard=True)
    for key, value in (vocabularies.byte_level("smollm") | {"general.name": "split"}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name in ("a", "b"):
        writer.add_tensor(name, np.ones(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert read_header(LocalFile(tmp_path / SPLIT[0]))[1] == []
    first, *others = (jaxref.load_tokenizer(tmp_path / part).encode("the same ids").tolist() for part in SPLIT)
    assert first and others == [first, first]


def test_a_vocabulary_longer_than_one_read_is_whole(tmp_path):
    words = [f"é{number}" * (number % 19) for number in range(40_000)]
    path = altered_gguf(tmp_path / "model.gguf", keys={"tokenizer.ggml.tokens": words})
    assert path.stat().st_size > 2 << 20
    assert read_header(LocalFile(path))[0]["tokenizer.ggml.tokens"] == words


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, path.stat().st_size // 2)])
@pytest.mark.parametrize(
    ("case", "file"),
    [*(("llama_q4_k_m_split", part) for part in SPLIT), ("llama_sharded", "model-00002-of-00005.safetensors")],
)
def test_a_missing_or_cut_part_is_named(tmp_path, case, file, damage):
    folder = copy_of(case, tmp_path)
    damage(folder / file)
    with pytest.raises(jaxref.CheckpointError, match=file):
        jaxref.open(folder)


def test_parts_must_be_what_their_names_say(tmp_path):
    folder = copy_of("llama_q4_k_m_split", tmp_path)
    shutil.copyfile(folder / SPLIT[1], folder / SPLIT[2])
    with pytest.raises(jaxref.CheckpointError, match="not part 3 of 3"):
        jaxref.open(folder / SPLIT[0])
    with pytest.raises(jaxref.CheckpointError, match="one of 3 parts"):
        jaxref.open(shutil.copyfile(folder / SPLIT[0], tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        *(({"x": shard}, "outside its folder") for shard in ("../model.safetensors", "a/../../b", "..\\b", "C:b")),
        ({"x": str(DATA / "llama" / "model.safetensors")}, "outside its folder"),
        ({"x": "model-00001-of-00005.safetensors"}, "'x' is missing"),
        ({"x": "copy.safetensors"}, "stored twice"),
        ({"x": "pytorch_model-00001-of-00002.bin"}, "pickled"),
        ({"x": ""}, "not a file"),
        ({"x": 1}, "weight_map"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, entry, message):
    folder = copy_of("llama_sharded", tmp_path)
    shutil.copyfile(DATA / "llama" / "model.safetensors", tmp_path / "model.safetensors")
    shutil.copyfile(folder / "model-00001-of-00005.safetensors", folder / "copy.safetensors")
    (folder / INDEX).write_text(
        json.dumps({"weight_map": json.loads((folder / INDEX).read_text())["weight_map"] | entry})
    )
    with pytest.raises(jaxref.JaxrefError, match=message):
        jaxref.open(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "model.gguf", "config.json"])
def test_a_file_cut_at_any_point_is_refused(tmp_path, file):
    path = copy_of("llama", tmp_path) / file
    size = len(path.read_bytes().rstrip()) if file == "config.json" else path.stat().st_size
    # Every length among the first fields, then samples of the rest of the header and of the tensors.
    for length in sorted({*range(500), *range(0, min(size, 2600), 7), *range(0, size, 1999), size - 1}, reverse=True):
        os.truncate(path, length)
        with pytest.raises(jaxref.CheckpointError, match=file):
            jaxref.open(path)


def text(string):
    return struct.pack("<Q", len(string)) + string


def gguf_header(tensors, keys, rest=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + rest


def one_tensor(*shape, kind=0, offset=0):
    return gguf_header(1, 0, text(b"t") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset))


def one_array(kind, count):
    return gguf_header(0, 1, text(b"k") + struct.pack("<IIQ", 9, kind, count))


ABSURD_GGUFS = {
    "tensors": (gguf_header(HUGE, 0), "tensors, and the limit"),
    "keys": (gguf_header(0, HUGE), "keys, and the limit"),
    "empty keys": (gguf_header(0, 1 << 18), "twice"),
    "string": (gguf_header(0, 1, struct.pack("<Q", HUGE)), "cut short"),
    "string within the file": (gguf_header(0, 1, struct.pack("<Q", 1 << 29)), "over the limit"),
    "numbers": (one_array(4, HUGE), "elements"),
    "strings": (one_array(8, 1 << 26), "elements"),
    "nested arrays": (one_array(9, 1), "nested"),
    "alignment": (gguf_header(0, 1, text(b"general.alignment") + struct.pack("<II", 4, 0)), "power of two"),
    "axes": (one_tensor(*[1] * 5), "axes"),
    "shape": (one_tensor(HUGE, HUGE), "cut short"),
    "offset": (one_tensor(4, offset=HUGE), "cut short"),
    "type": (one_tensor(4, kind=999), "unknown type 999"),
    "ragged blocks": (one_tensor(33, kind=8), "blocks of 32"),
    "big-endian": (gguf_header(0, 0, version=3 << 24), "little-endian"),
}


@pytest.mark.parametrize(("header", "message"), ABSURD_GGUFS.values(), ids=ABSURD_GGUFS)
def test_an_absurd_gguf_header_is_refused(tmp_path, header, message):
    path = tmp_path / "model.gguf"
    path.write_bytes(header)
    os.truncate(path, 1 << 30)  # sparse, and large enough to make most claims possible
    with refused_cheaply(message):
        jaxref.open(path)


def entries(**tensors):
    fields = ("dtype", "shape", "data_offsets")
    return text(json.dumps({name: dict(zip(fields, entry, strict=True)) for name, entry in tensors.items()}).encode())


ABSURD_SAFETENSORS = {
    "length": (struct.pack("<Q", HUGE), "cut short"),
    "length within the file": (struct.pack("<Q", 1 << 29), "limit"),
    "nesting": (text(b"[" * 100_000), "nested too deeply"),
    "not an object": (text(b"[]"), "JSON object"),
    "shape": (entries(t=("U8", [HUGE], [0, HUGE])), "cut short"),
    "negative": (entries(t=("U8", [-2, -2], [0, 4])), "do not agree"),
    "size": (entries(t=("F32", [4], [0, 4])), "do not agree"),
    "overlap": (entries(a=("U8", [4], [0, 4]), b=("U8", [4], [2, 6])), "'b' does not begin"),
    "trailing bytes": (entries(t=("U8", [4], [0, 4])), "follow its last tensor"),
    "type": (entries(t=("Q8_0", [32], [0, 34])), "do not agree"),
    "offsets": (entries(t=("C64", [1], [8, 0])), "do not agree"),
}


@pytest.mark.parametrize(("header", "message"), ABSURD_SAFETENSORS.values(), ids=ABSURD_SAFETENSORS)
def test_an_absurd_safetensors_header_is_refused(tmp_path, header, message):
    shutil.copyfile(DATA / "llama" / "config.json", tmp_path / "config.json")
    (tmp_path / "model.safetensors").write_bytes(header)
    os.truncate(tmp_path / "model.safetensors", 1 << 30)
    with refused_cheaply(message):
        jaxref.open(tmp_path)


@pytest.mark.parametrize(
    ("kind", "shape"), [("C64", [3]), ("F4", [16, 3]), ("F6_E2M3", [4, 8]), ("F8_E4M3FNUZ", [24]), ("LATER", [5, 5])]
)
def test_a_type_that_we_lack_is_refused_only_in_a_tensor_that_is_used(tmp_path, kind, shape):
    def with_type(name):
        folder = altered_folder(tmp_path / name, "llama", tensors={name: np.arange(24, dtype=np.uint8)})
        stored = (folder / "model.safetensors").read_bytes()
        end = 8 + struct.unpack("<Q", stored[:8])[0]
        header = json.loads(stored[8:end])
        header[name] |= {"dtype": kind, "shape": shape}
        (folder / "model.safetensors").write_bytes(text(json.dumps(header).encode()) + stored[end:])
        return folder

    folder = with_type(unused := "vision_tower.frequencies")
    assert_same_model(folder, DATA / "llama")
    source = jaxref.open(folder)[1]
    assert source.read(unused).tobytes() == bytes(range(24))
    with pytest.raises(jaxref.UnsupportedError, match=kind):
        source.values(unused)
    with pytest.raises(jaxref.UnsupportedError, match=rf"model\.norm\.weight.*{kind}"):
        jaxref.open(with_type("model.norm.weight"))
    with pytest.raises(jaxref.UnsupportedError, match=f"{unused}.*{kind}"):
        bake(folder, [{"input_ids": list(range(99))}], tmp_path / "baked", recipe="lora")


@pytest.mark.parametrize("size", [1 << 30, HUGE])
@pytest.mark.parametrize("key", ["num_hidden_layers", "num_experts", "head_dim", "vocab_size", "moe_intermediate_size"])
def test_an_absurd_config_is_refused(tmp_path, key, size):
    folder = copy_of("qwen3_moe", tmp_path)
    (folder / "config.json").write_text(json.dumps(config_of("qwen3_moe", {key: size})))
    with refused_cheaply(f"{key}|has the shape"):
        jaxref.open(folder)


def test_a_huge_or_ambiguous_config_is_refused(tmp_path):
    path = tmp_path / "config.json"
    path.write_text('{"rope_theta": 1, "rope_theta": 2}')
    with refused_cheaply("'rope_theta' has two values"):
        jaxref.open(tmp_path)
    os.truncate(path, 50 << 20)
    with refused_cheaply("limit"):
        jaxref.open(tmp_path)


def replace_with_a_copy(path):
    os.replace(shutil.copy2(path, path.with_suffix(".new")), path)


def overwrite_the_end(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"1234")


@pytest.mark.parametrize(
    "change", [replace_with_a_copy, overwrite_the_end, os.unlink, lambda path: os.truncate(path, 100)]
)
@pytest.mark.parametrize("file", ["model.safetensors", "model.gguf"])
def test_a_file_that_changes_while_open_is_an_error(tmp_path, file, change):
    path = copy_of("llama", tmp_path) / file
    os.utime(path, (0, 0))  # file times are coarser than this test is long
    _, source = jaxref.open(path)
    change(path)
    for name in source.tensors:
        with pytest.raises(jaxref.CheckpointError, match=file):
            source.read(name)


def test_opening_reads_no_weights(monkeypatch):
    sizes, read = [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda file, offset, size: sizes.append(size) or read(file, offset, size))
    jaxref.open(DATA / "llama")
    assert sum(sizes) < LLAMA_GGUF.stat().st_size / 20
