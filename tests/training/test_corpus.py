import json
import shutil

import numpy as np
import pytest
import tokenizers

from jaxref import JaxrefError
from jaxref.corpus.corpus import Corpus
from jaxref.corpus.encoder import Encoder
from jaxref.loading.opening import open_checkpoint
from jaxref_training.chunk_file import ChunkFile
from jaxref_training.corpus import Chunker, SplitCorpus
from jaxref_training.loss import batch_of
from jaxref_training.settings import BakeSettings
from tests.training.cases import LLAMA

BOS, EOS = 1, 2


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """Its tokens are character codes, but for "ab", which is 200."""
    folder = tmp_path_factory.mktemp("model")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(LLAMA / name, folder)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({chr(code): code for code in range(128)} | {"ab": 200}, [("a", "b")])
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("\x01 $A", special_tokens=[("\x01", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return Encoder(open_checkpoint(folder))


def documents(paths):
    return Corpus(list(map(str, paths)), training=True)


def records(path, *lines):
    path.write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))
    return path


def test_texts_are_joined_by_eos_and_cut_into_whole_chunks_that_open_with_bos(encoder, tmp_path):
    (tmp_path / "one.txt").write_text("ABCD")
    np.save(tmp_path / "two.npy", [BOS, 7, 8])
    three = records(tmp_path / "three.jsonl", {"text": "EF", "id": 1}, "", {"text": "GHI"})
    chunks = Chunker(encoder, 4).read(documents([tmp_path / "one.txt", tmp_path / "two.npy", three]))[:]
    assert chunks.tokens.tolist() == [[BOS, 65, 66, 67], [BOS, 68, EOS, 7], [BOS, 8, EOS, 69], [BOS, 70, EOS, 71]]
    assert chunks.scored.tolist() == [[False, True, True, True]] * 4


def test_only_an_answer_is_scored(encoder, tmp_path):
    pairs = [("AB", "C"), ("Xa", "bY"), ("PQRSTU", "VWX")]
    reader = Chunker(encoder, 5)
    chunks = reader.read(
        documents([records(tmp_path / "pairs.jsonl", *({"prompt": p, "answer": a} for p, a in pairs))])
    )[:]
    assert [row[scored].tolist() for row, scored in zip(chunks.tokens, chunks.scored, strict=True)] == [
        [67], [200, 89], [86, 87], [88],
    ]  # fmt: skip
    assert "1 records are longer" in reader.notes[0]
    batch = batch_of(encoder.spec, chunks[:2], np.float32, rows=3)
    shares = np.asarray(batch.shares)
    assert np.asarray(batch.targets)[shares > 0].tolist() == [67, 200, 89]
    assert shares.sum(axis=1) == pytest.approx([1 / 3, 2 / 3, 0])


@pytest.mark.parametrize(
    "line",
    [
        '{"text": "cut',
        '["text"]',
        '{"text": 3}',
        '{"prompt": "a"}',
        '{"prompt": "a", "answer": ""}',
        '{"text": "a", "prompt": "b", "answer": "c"}',
        '{"text": "\\ud800"}',
        "[" * 100_000,
    ],
    ids=lambda line: line[:24],
)
def test_a_bad_record_is_named_by_its_line(line, encoder, tmp_path):
    path = records(tmp_path / "bad.jsonl", '{"text": "a\u2028b"}', "", line)
    with pytest.raises(JaxrefError, match=r"bad\.jsonl, line 3[: ]"):
        Chunker(encoder, 4).read(documents([path]))


def test_a_token_out_of_range_is_named_with_its_file(encoder, tmp_path):
    np.save(tmp_path / "ids.npy", [5, 256])
    with pytest.raises(JaxrefError, match=r"ids\.npy: the token id 256"):
        Chunker(encoder, 4).read(documents([tmp_path / "ids.npy"]))


def learnt(chunks):
    return [row[scored].tolist() for row, scored in zip(chunks.tokens, chunks.scored, strict=True)]


def test_an_answer_gets_an_end_token_unless_it_has_one_or_is_given_as_ids(encoder):
    answers = [{"prompt": "A", "answer": answer} for answer in ("B", "B\2", "B\2\n")]
    given = Corpus([[*answers, {"input_ids": [5, 6], "labels": [-100, 6]}]], training=True)
    chunks = Chunker(encoder, 8, add_end_token=True).read(given)
    assert learnt(chunks[:]) == [[66, EOS], [66, EOS], [66, EOS, 10], [6]]


def test_records_are_held_out_from_all_over_and_packed_whatever_their_order(encoder):
    pairs = [{"prompt": "P" * (number % 5 + 1), "answer": chr(20 + number)} for number in range(60)]
    settings = BakeSettings(chunk=16, held_out=10)
    ours, others = (
        SplitCorpus.split(Chunker(encoder, 16).read(Corpus([[{"text": "T" * 90}], each], training=True)), settings)
        for each in (pairs, pairs[::-1])
    )
    held = [row[0] - 20 for row in learnt(ours.held_out[:]) if len(row) == 1]
    assert ours.sha256() == others.sha256() and len(held) == 9 and min(held) < 20 and max(held) > 40
    rows = [ours.batch(step) for step in range(len(ours.starts) - 1)]
    answers = [token - 20 for row in rows for token in learnt(row)[0] if token != ord("T")]
    assert sorted(answers + held) == list(range(60)) and len(rows) < 30
    for row in (row for row in rows if row.position_ids is not None):
        end = np.flatnonzero(row.scored[0])[-1]
        assert ((row.position_ids == 0) == (row.tokens == BOS))[0, :end].all()


def numbered(count):
    chunks = ChunkFile(1)
    for number in range(count):
        chunks.append(np.array([number]), np.array([True]))
    return chunks


def test_a_short_corpus_is_refused_with_what_it_needs():
    with pytest.raises(JaxrefError, match=r"too short: it makes 23 chunks of 256 tokens, and at least 24"):
        SplitCorpus.split(numbered(23), BakeSettings())


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_pass_trains_on_every_chunk_once_and_never_on_a_held_out_one(shuffle):
    settings = BakeSettings(held_out=3, train_chunks=10, batch=4, shuffle=shuffle, pack=0)
    corpus = SplitCorpus.split(numbered(20), settings)
    first, second = np.reshape([corpus.batch(step).tokens for step in range(5)], (2, 10)).tolist()
    assert corpus.held_out[:].tokens.ravel().tolist() == [0, 1, 2]
    assert sorted(first) == sorted(second) == list(range(3, 13))
    assert (first != second) == shuffle
