"""The ways to name a model on disk."""

import json
import shutil

import pytest
import tokenizers

import jaxref
from jaxref.loading.opening import open_checkpoint
from tests.checkpoint.tiny import DATA, LLAMA_GGUF, SPLIT, assert_same_model, config_of, copy_of

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"
TOKENIZER = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "é": 1}, "a")).to_str()


@pytest.mark.parametrize(
    ("case", "file"),
    [
        ("llama", "config.json"),
        ("llama", "model.safetensors"),
        ("llama_sharded", "model.safetensors.index.json"),
        ("llama_sharded", "model-00003-of-00005.safetensors"),
        *(("llama_q4_k_m_split", part) for part in SPLIT),
        ("llama_q8_0", "model.gguf"),
    ],
)
def test_a_file_names_its_folders_model(case, file):
    assert_same_model(DATA / case / file, DATA / case)


def test_a_config_under_another_name_is_the_one_read(tmp_path):
    folder = copy_of("mistral", tmp_path)
    (folder / "narrow.json").write_text(json.dumps(config_of("mistral", {"sliding_window": 3})))
    (folder / "generation_config.json").write_text("{}")
    assert jaxref.open(folder / "narrow.json")[0].blocks[0].mixer.window == 3
    assert jaxref.open(folder / "generation_config.json")[0] == jaxref.open(folder)[0]


def test_paths_may_have_spaces_accents_a_tilde_and_links(tmp_path, monkeypatch):
    snapshot = tmp_path / "mes modèles [v1]"
    snapshot.mkdir()
    for number, name in enumerate(("config.json", "model.safetensors")):  # as in the hub's cache
        shutil.copyfile(DATA / "llama" / name, tmp_path / f"blob{number}")
        (snapshot / name).symlink_to(f"../blob{number}")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_same_model("~/mes modèles [v1]/", DATA / "llama")
    assert_same_model("~/mes modèles [v1]/config.json", DATA / "llama")


def test_an_open_model_outlives_a_change_of_directory(tmp_path, monkeypatch):
    folder = copy_of("llama", tmp_path)
    (folder / "tokenizer.json").write_text(TOKENIZER)
    monkeypatch.chdir(folder)
    checkpoint = open_checkpoint(".")
    monkeypatch.chdir(tmp_path)
    assert checkpoint.origin.has_tokenizer and checkpoint.source.read("model.norm.weight").shape == (
        checkpoint.spec.width,
    )


def test_a_gguf_is_known_by_its_first_bytes(tmp_path):
    assert_same_model(shutil.copyfile(LLAMA_GGUF, tmp_path / "sha256-0123"), LLAMA_GGUF)


def test_a_folder_names_its_one_gguf(tmp_path):
    shutil.copyfile(LLAMA_GGUF, tmp_path / "one.gguf")
    for beside in ("mmproj-F16.gguf", "one.mmproj-f16.gguf", "imatrix.gguf", "._one.gguf", "config.json"):
        (tmp_path / beside).write_text("not a model")
    assert_same_model(tmp_path, LLAMA_GGUF)
    shutil.copyfile(LLAMA_GGUF, tmp_path / "two.gguf")
    with pytest.raises(jaxref.CheckpointError, match=r"several.*one\.gguf, two\.gguf"):
        jaxref.open(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_may_be_saved_as_on_windows(tmp_path, encoding):
    folder = copy_of("llama_sharded", tmp_path)
    (folder / "tokenizer.json").write_text(TOKENIZER, "utf-8")
    for file in folder.glob("*.json"):
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert_same_model(folder, DATA / "llama_sharded")
    assert jaxref.load_tokenizer(folder).encode("é").tolist() == [1]


@pytest.mark.parametrize(
    ("case", "file"),
    [
        ("llama", "model.safetensors"),
        ("llama_sharded", "model-00004-of-00005.safetensors"),
        ("llama_q8_0", "model.gguf"),
        ("llama_q4_k_m_split", SPLIT[2]),
    ],
)
def test_a_git_lfs_pointer_is_called_that(tmp_path, case, file):
    folder = copy_of(case, tmp_path)
    (folder / file).write_text(LFS_POINTER)
    with pytest.raises(jaxref.CheckpointError, match=f"{file} is a Git LFS pointer"):
        jaxref.open(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "does not exist"),
        ("with\0nul", "does not exist"),
        ("", r"config\.json is missing"),
        ("notes.txt", "not a model"),
        ("dangling.gguf", "cannot read"),
    ],
)
def test_what_is_no_model_is_explained(tmp_path, name, message):
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "dangling.gguf").symlink_to("gone")
    with pytest.raises(jaxref.CheckpointError, match=message):
        jaxref.open(tmp_path / (name or "elsewhere"))


@pytest.mark.parametrize("name", [None, 3, ""])
def test_a_name_is_text_or_a_path(name):
    with pytest.raises(jaxref.InputError, match="a model is a folder"):
        jaxref.open(name)
