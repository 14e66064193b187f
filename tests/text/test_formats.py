"""The same records in every form, and what is refused or remarked on."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from jaxref.corpus import files
from jaxref.corpus.columns import Columns
from jaxref.corpus.compressed import zstd
from jaxref.corpus.corpus import Corpus
from jaxref.corpus.formats import ReadOptions
from jaxref.corpus.protocols import Format
from jaxref.errors import InputError
from jaxref.text.contents import Conversation, Instruction, Pair, Question

TURNS = [{"role": "user", "content": "Hi; there"}, {"role": "assistant", "content": 'Say "é"\n'}]
RECORDS = [
    {"id": "a", "text": 'One, "two";\tthree\n\nfour\u2028five | six\r\n'},
    {"id": "b", "prompt": " 2 + 2 =", "answer": " 4"},
    {"id": "c", "messages": TURNS},
    {"id": "d", "instruction": "Add.", "input": "1, 2", "output": "3"},
    {"id": "e", "prompt": "Pick", "choices": ["1", "0"], "label": 1},
]
MEANT = [
    ("a", RECORDS[0]["text"]),
    ("b", Pair(" 2 + 2 =", " 4")),
    ("c", Conversation(TURNS)),
    ("d", Instruction("Add.", "1, 2", "3")),
    ("e", Question("Pick", ["1", "0"], 1)),
]
NAMES = list(dict.fromkeys(name for record in RECORDS for name in record))


def as_csv(separator=",", above="", case=str, spell=json.dumps):
    writer = csv.writer(file := io.StringIO(), delimiter=separator)
    writer.writerow(map(case, NAMES))
    for record in RECORDS:
        cells = [spell(cell) if isinstance(cell := record.get(name, ""), list) else cell for name in NAMES]
        writer.writerows([cells, [""] * len(NAMES), []])
    return (above + file.getvalue()).encode()


def as_arrow(writer):
    table = pyarrow.table({name: [record.get(name) for record in RECORDS] for name in NAMES})
    with writer(file := pyarrow.BufferOutputStream(), table.schema) as opened:
        opened.write_table(table)
    return file.getvalue().to_pybytes()


def as_tar():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return file.getvalue()


LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
FORMS = {
    "a.jsonlines": LINES,
    "lines": LINES,
    "array": json.dumps(RECORDS).encode(),
    "indented.json": json.dumps(RECORDS, indent=2).encode("utf-32-be"),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}).encode(),
    "a.csv": as_csv(),
    "table": as_csv(),
    "excel.CSV": b"\xef\xbb\xbf" + as_csv(";", 'sep=;\r\nThe 5" set, again\r\n\r\n', str.upper),
    "pandas.tsv": as_csv("\t", spell=repr),
    "piped.csv.xz": lzma.compress(as_csv("|")),
    "a.jsonl.bz2": bz2.compress(LINES),
    "a.jsonl.zst": zstd.compress(LINES[:50]) + zstd.compress(LINES[50:]),
    "a.parquet": as_arrow(pyarrow.parquet.ParquetWriter),
    "a.parquet.gz": gzip.compress(as_arrow(pyarrow.parquet.ParquetWriter)),
    "file.arrow": as_arrow(pyarrow.ipc.new_file),
    "stream": as_arrow(pyarrow.ipc.new_stream),
}


def meanings(corpus):
    return [(each.id, each.content or "".join(each.pieces)) for each in corpus]


def corpus_of(folder, name, data, format=Format.AUTO, **columns):
    (folder / name).write_bytes(data)
    return Corpus([str(folder / name)], ReadOptions(format, Columns(**columns)))


@pytest.mark.parametrize("block", [65536, 211])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_records(tmp_path, monkeypatch, name, block):
    monkeypatch.setattr(files, "BLOCK_BYTES", block)
    assert meanings(corpus := corpus_of(tmp_path, name, FORMS[name])) == MEANT
    assert corpus.accounts[0]["records"] == dict.fromkeys(["text", "prompt", "messages", "alpaca", "choices"], 1)


def test_records_in_python_and_sharegpt_mean_the_same():
    assert meanings(Corpus([iter(RECORDS)])) == MEANT
    turns = [{"from": who, "value": turn["content"]} for who, turn in zip(["human", "gpt"], TURNS, strict=True)]
    assert meanings(Corpus([[{"conversations": turns}]])) == [(None, Conversation(TURNS))]


@pytest.mark.parametrize(
    ("data", "columns", "meant"),
    [
        (b'text\na, b\n"c, ""d"""\n', {}, ["a, b", 'c, "d"']),
        (b'n, text\n1, "a, b"\nn, text\n2, c\n', {}, ["a, b", "c"]),
        (b'n,text\r\n1,"a\r\nb"\r\n', {}, ["a\nb"]),
        (b"Q,A,text\nx,y,z\n", {"prompt": "q", "answer": "a"}, [Pair("x", "y")]),
    ],
)
def test_a_table_is_read_as_it_was_meant(tmp_path, data, columns, meant):
    assert [content for _, content in meanings(corpus_of(tmp_path, "a.csv", data, **columns))] == meant


@pytest.mark.parametrize(("label", "meant"), [(1, 1), ("B", 1), (" no", 1), ("0", 0), (-1, None), ("", None)])
def test_a_label_is_an_index_a_letter_or_a_text(label, meant):
    (document,) = Corpus([[{"prompt": "?", "choices": [" yes", " no"], "label": label}]])
    assert document.content.label == meant


@pytest.mark.parametrize(("choices", "meant"), [(["5", "-1"], 1), (["5", "7"], None)])
def test_minus_one_as_text_can_be_the_right_choice(choices, meant):
    (document,) = Corpus([[{"prompt": "2 - 3 =", "choices": choices, "answer": "-1"}]])
    assert document.content.label == meant


def test_training_refuses_an_ambiguous_record_in_any_letter_case():
    with pytest.raises(InputError, match="both a text and a prompt"):
        list(Corpus([[{"Text": "a", "Prompt": "b", "Answer": "c"}]], training=True))


@pytest.mark.parametrize(
    ("name", "data", "columns", "message"),
    [
        ("a.csv", b"title,body\na,b\n", {}, "--field.*'title', 'body'"),
        ("a.csv", b"n,text\n1,a, b\n", {}, "line 2 has 3 cells"),
        ("a.csv", b'n,text\n1,"a\n2,b\n', {}, "line 2 is not valid CSV"),
        ("a.txt", b"Plain words.", {"text": "body"}, "--field names a column"),
        ("a.jsonl", LINES, {"id": "key"}, "no field 'key', which --id-field"),
        ("a.jsonl", b'{"prompt": "?", "choices": ["1", "0"], "answer": "1"}', {}, "could mean"),
        ("a.jsonl", b'{"prompt": "?", "choices": ["a", "b"], "label": 2}', {}, "index from 0 to 1"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', {}, "should be text"),
        ("ids.txt", b"[504, 12, 9, 3301]\n", {}, "--format ids"),
        ("a.tgz", gzip.compress(as_tar()), {}, "Tape Archive"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(40), {}, "Portable Network Graphics"),
        ("a.txt", np.arange(500, dtype="<i4").tobytes(), {}, "binary file"),
        ("a.parquet", FORMS["a.parquet"][:-20], {}, "not a usable Parquet"),
    ],
    ids=range(13),
)
def test_what_cannot_be_read_is_named(tmp_path, name, data, columns, message):
    with pytest.raises(InputError, match=message):
        meanings(corpus_of(tmp_path, name, data, **columns))


def test_format_overrules_what_a_file_looks_like(tmp_path):
    assert meanings(corpus_of(tmp_path, "a.jsonl", LINES, Format.TEXT)) == [(None, LINES.decode())]
    (document,) = corpus_of(tmp_path, "ids.txt", b"[504, 12,\n 9]\n", Format.IDS)
    assert np.concatenate(list(document.pieces)).tolist() == [504, 12, 9]


def test_a_dataset_folder_is_read_without_its_papers(tmp_path):
    for name in ("README.md", "dataset_info.json", "state.json", "cache-1.arrow"):
        (tmp_path / name).write_text("{}")
    (tmp_path / "data.arrow").write_bytes(FORMS["stream"])
    assert meanings(corpus := Corpus([str(tmp_path)])) == MEANT
    assert [account["format"] for account in corpus.accounts].count("skipped") == 4
