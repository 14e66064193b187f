"""A file gives all its rows as they were meant, or a message that names the cause."""

import bz2
import csv
import gzip
import lzma

import numpy as np
import pytest

from jaxref.corpus.corpus import Corpus
from jaxref.corpus.files import read_text
from jaxref.corpus.formats import ReadOptions
from jaxref.corpus.protocols import Format
from jaxref.errors import InputError
from jaxref.text.contents import Pair
from tests.text.test_formats import FORMS, corpus_of, meanings

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123\n".encode()
QUOTES = b'id\ttext\n0\t"Stop she said.\n1\tHe did not.\n2\tIt is 12"\n3\tLast.\n'
CUT = b"prompt,answer\nFrance?, Paris\nSp"


def contents(*arguments):
    return [content for _, content in meanings(corpus_of(*arguments))]


def second_damaged(compress):
    second = bytearray(compress(b"two\n"))
    second[12] ^= 0xFF
    return compress(b"one\n") + second


REFUSED = {
    "quotes.tsv": (QUOTES, "line 2 has a quote that joins 3 lines"),
    "quotes.csv": (QUOTES.replace(b"\t", b","), "line 2 has a quote that joins 3 lines"),
    "cut.csv": (CUT, "line 3 has 1 cell.*cut short"),
    "cut": (CUT, "line 3 has 1 cell.*cut short"),
    "rival.csv": (b"kind,body\ntext,one\ntext,two\n", "header on line 2 or on line 1"),
    "unknown.txt": (b"title,body\na,b\nc,d\n", "a table or prose"),
    "records.yaml": (b"- text: one\n", "YAML"),
    "twice.jsonl": (b'{"text": "a", "text": "b"}', "two values for 'text'"),
    "damaged": (b'{"text": "a"\n{"text": "b"}\n', "line 1 is not JSON"),
    "beside.json": (b'{"system": "a", "data": [{"text": "b"}]}', "'system' beside its records"),
    "joined.arrow": (FORMS["stream"] * 2, "more bytes follow"),
    "ids.bin": (np.arange(300, dtype="<u4").tobytes()[400:], "binary file"),
    "a.txt.bz2": (second_damaged(bz2.compress), "bzip2 data is damaged"),
    "a.txt.xz": (second_damaged(lzma.compress), "xz data is damaged"),
    "pointer.txt": (POINTER, "Git LFS pointer"),
    "pointer.txt.gz": (gzip.compress(POINTER), "Git LFS pointer"),
    "pointer.parquet": (POINTER, "Git LFS pointer"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_damaged_or_ambiguous_file_is_refused(tmp_path, name):
    data, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        contents(tmp_path, name, data)


def test_quotes_can_be_read_as_text(tmp_path):
    assert contents(tmp_path, "a.tsv", QUOTES, Format.UNQUOTED) == [
        '"Stop she said.',
        "He did not.",
        'It is 12"',
        "Last.",
    ]


def test_a_space_within_a_name_does_not_take_the_answers_own(tmp_path):
    data = b'"source, year",prompt,answer\r\nx,France?, Paris\r\n'
    assert contents(tmp_path, "a.csv", data) == [Pair("France?", " Paris")]


@pytest.mark.parametrize("padding", [4, 1 << 18])
def test_xz_streams_may_have_padding_between_them(tmp_path, padding):
    (tmp_path / "a").write_bytes(lzma.compress(b"one\n") + bytes(padding) + lzma.compress(b"two\n") + bytes(4))
    assert read_text(tmp_path / "a").content == "one\ntwo\n"


def test_a_long_cell_leaves_the_limit_of_csv_alone(tmp_path):
    before = csv.field_size_limit(1000)
    try:
        assert contents(tmp_path, "a.csv", b"n,text\n1," + b"a" * 200_000) == ["a" * 200_000]
        assert csv.field_size_limit() == 1000
    finally:
        csv.field_size_limit(before)


def test_scripts_and_checksums_are_not_data(tmp_path):
    for name, text in {
        "a.jsonl": '{"text": "one"}',
        "load.py": "import os",
        "sums.txt": "f" * 64 + "  a.jsonl",
    }.items():
        (tmp_path / name).write_text(text)
    assert meanings(Corpus([str(tmp_path)])) == [(None, "one")]
    described = Corpus([str(tmp_path)]).describe()["inputs"]
    assert [each.get("format") for each in described] == [None, "skipped", "skipped"]
    (tmp_path / "setup.cfg").write_text("Unknown.")
    with pytest.raises(InputError, match=r"setup\.cfg may not be part"):
        meanings(Corpus([str(tmp_path)]))
    assert len(meanings(Corpus([str(tmp_path)], ReadOptions(Format.TEXT)))) == 4
