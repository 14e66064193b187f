import codecs
import gc
import gzip
import io
import json
import tracemalloc

import numpy as np
import pytest

from jaxref.corpus import files as reading
from jaxref.corpus.columns import Columns
from jaxref.corpus.corpus import Corpus
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.files import read_text
from jaxref.corpus.formats import ReadOptions
from jaxref.corpus.windows import Windowing
from jaxref.errors import InputError
from jaxref.evaluation.documents import named_windows
from jaxref.loading.opening import open_checkpoint
from jaxref.text import tokenising
from tests.evaluation.tiny import TEXT

WINDOWS_TEXT = TEXT.replace("\n", "\r\n")
LINES = '{"text": "one\u2028two"}\n\n  \n{"text": "", "id": 2}\n{"text": "caf\\u00e9\\r\\n"}'


def documents(*paths, field=None, raw=False, skipped=None):
    corpus = Corpus(list(map(str, paths)), ReadOptions(columns=Columns(field), raw=raw), skipped=skipped)
    return [(each.file, each.line, "".join(each.pieces)) for each in corpus]


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("block", [65536, 101])
@pytest.mark.parametrize(
    ("data", "changes"),
    [
        (TEXT.encode(), ()),
        (gzip.compress(TEXT.encode()), ()),
        (codecs.BOM_UTF8 + TEXT.encode(), ("byte-order mark removed",)),
        (WINDOWS_TEXT.encode(), ("line ends changed to \\n",)),
        (TEXT.replace("\n", "\r").encode(), ("line ends changed to \\n",)),
        (TEXT.encode("utf-16-be"), ("decoded from utf-16-be",)),
        (("\ufeff" + TEXT).encode("utf-32-le"), ("byte-order mark removed", "decoded from utf-32-le")),
        (
            ("\ufeff" + WINDOWS_TEXT).encode("utf-16-le"),
            ("byte-order mark removed", "decoded from utf-16-le", "line ends changed to \\n"),
        ),
    ],
    ids=range(8),
)
def test_saved_text_reads_as_the_clean_file(tmp_path, monkeypatch, block, data, changes):
    monkeypatch.setattr(reading, "BLOCK_BYTES", block)
    (tmp_path / "text").write_bytes(data)
    found = read_text(tmp_path / "text")
    assert (found.content, found.normalised) == (TEXT, changes)


def test_a_line_end_or_a_character_may_straddle_two_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_BYTES", 1)
    (tmp_path / "text").write_bytes(WINDOWS_TEXT.encode())
    assert read_text(tmp_path / "text").content == TEXT


@pytest.mark.parametrize("block", [65536, 1, 7])
def test_invalid_bytes_give_their_place_and_the_flag(tmp_path, monkeypatch, block):
    monkeypatch.setattr(reading, "BLOCK_BYTES", block)
    (tmp_path / "text").write_bytes("one\ntwo\ncafé au lait".encode("cp1252"))
    with pytest.raises(InputError, match=r"byte 11 \(line 3\).*--encoding"):
        read_text(tmp_path / "text")
    assert read_text(tmp_path / "text", "cp1252").content == "one\ntwo\ncafé au lait"


@pytest.mark.parametrize(
    ("name", "data", "field"),
    [
        ("a.jsonl", LINES.encode(), None),
        ("a.JSON.gz", gzip.compress(LINES.encode()), None),
        ("a.ndjson", LINES.replace("\n", "\r\n").encode("utf-16"), None),
        ("a.dat", codecs.BOM_UTF8 + LINES.replace('"text"', '"body"').encode(), "body"),
    ],
    ids=range(4),
)
@pytest.mark.parametrize("raw", [False, True])
def test_json_lines_give_a_document_a_line(tmp_path, name, data, field, raw):
    (tmp_path / name).write_bytes(data)
    found = [(line, content) for _, line, content in documents(tmp_path / name, field=field, raw=raw)]
    assert found == [(1, "one\u2028two"), (4, ""), (5, "café\r\n")]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"', "line 2 is not JSON"),
        ("a.jsonl", b'\n{"body": "a"}', "line 2 has no field 'text'.*--field.*'body'"),
        ("a.jsonl", b'{"text": null}', "should be text or a list of token ids, not null"),
        ("a.jsonl", b'{"text": [1.5]}', "should be text or a list of token ids"),
        ("a.jsonl", b'{"text": "\\ud800"}', "half a surrogate pair"),
        ("a.json", b'[{"text": "a"},', "array does not end"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-9], "cannot read"),
        ("a.zst", b"\x28\xb5\x2f\xfd\x00", "cannot read"),
        ("a.npy", b"1 2 3", "not a usable .npy"),
        ("a.npy", saved(np.ones(3)), "whole numbers"),
        ("a.npy", saved(np.ones((2, 3), int)), "one sequence"),
        ("a.npy", saved(np.ones(3, int))[:-1], "cut short"),
        ("a.npy", saved(np.ones(3, int)) * 2, "more bytes follow"),
    ],
    ids=range(13),
)
def test_a_damaged_input_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}.*{message}|{message}.*{name}"):
        [list(each.pieces) for each in Corpus([str(tmp_path / name)])]


def test_token_ids_of_any_integer_type_are_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_BYTES", 131)
    np.save(tmp_path / "ids.npy", np.arange(300, dtype=">u2")[None])
    np.testing.assert_array_equal(read_text(tmp_path / "ids.npy").content, np.arange(300))


def test_folders_are_read_in_order_of_name_through_links_and_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "mes données"
    (folder / "a" / "out").mkdir(parents=True)
    for name in ("b.txt", "a/z.txt", ".hidden", "Thumbs.db", "a/out/run.json", "../outside"):
        (folder / name).write_text(name)
    (folder / "c").symlink_to(tmp_path / "outside")
    (folder / "loop").symlink_to(folder)
    found = documents("~/mes données", skipped=folder / "a" / "out")
    assert [content for _, _, content in found] == ["a/z.txt", "b.txt", "../outside"]


@pytest.mark.parametrize("form", ["one line", pytest.param("json lines", marks=pytest.mark.thorough)])
def test_memory_does_not_grow_with_the_corpus(tmp_path, model, form, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_BYTES", 2048)
    monkeypatch.setattr(tokenising, "STRETCH", 1024)
    monkeypatch.setattr(tokenising, "MARGIN", 64)

    def peak(repeats):
        line = TEXT.replace("\n", " ") * 12
        path = tmp_path / ("a.txt" if form == "one line" else "a.jsonl")
        path.write_text((line if form == "one line" else json.dumps({"text": line}) + "\n") * repeats, "utf-8")
        gc.collect()  # empties Python's free lists, which would hide allocations from one run only
        tracemalloc.start()
        try:
            tokens = sum(len(window.tokens) for _, window in named_windows(Corpus([str(path)]), encoder, Windowing()))
            assert tokens == len(line.encode()) * repeats
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    encoder = Encoder(open_checkpoint(model))
    peak(50)  # fills NumPy's caches of small buffers
    assert peak(200) < 1.05 * peak(20)  # a shorter corpus does not fill the buffers that have a fixed size
