"""Seeded damage to headers and configs. Each result is a right load or a JaxrefError."""

import copy
import json
import random

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxref
from jaxref.loading.checkpoint import Checkpoint
from tests.checkpoint.tiny import DATA, copy_of

CONFIGS = sorted(path.relative_to(DATA).as_posix() for path in DATA.glob("*/config*.json"))
GGUFS = sorted(path.relative_to(DATA).as_posix() for path in DATA.glob("*/model.gguf"))
VALUES = [None, True, False, 0, 1, 2, 3, -1, 0.5, 1e-320, 1e29, 1e308, 2**31 - 1, 10**400, float("nan"), float("inf"),
          "", "yarn", "4", [], [1], [[]], [None, "x"], {}, {"type": {}}]  # fmt: skip


def load_or_none(path):
    """The source, once every weight has been read at the shape that the spec needs."""
    try:
        spec, source = jaxref.open(path)
    except jaxref.JaxrefError:
        return None
    assert hash(spec) == hash(copy.deepcopy(spec)) and "nan" not in repr(spec.blocks)
    for _, _, placement in Checkpoint.of(spec, source).layout:
        assert placement.read(source).shape == placement.shape
    return source


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(min(len(tree), 2)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def mutated(tree, chance):
    tree = copy.deepcopy(tree)
    parent, key = chance.choice(list(places(tree)))
    match chance.randrange(4), parent[key]:
        case 0, _:
            del parent[key]
        case 1, int(value):
            parent[key] = chance.choice([value - 1, value + 1, value * 2, value // 2])
        case _:
            parent[key] = chance.choice(VALUES)
    return tree


def with_a_changed_byte(data, header_size, chance):
    at = chance.randrange(header_size)
    return data[:at] + bytes([chance.choice([data[at] ^ 1 << chance.randrange(8), 0, 255])]) + data[at + 1 :]


@pytest.mark.parametrize("name", CONFIGS)
def test_mutated_configs(tmp_path, name):
    chance, path = random.Random(name), copy_of(name.split("/")[0], tmp_path) / "config.json"
    original, loaded = json.loads((DATA / name).read_text()), []
    for _ in range(40):
        path.write_text(json.dumps(mutated(original, chance)))
        loaded.append(load_or_none(path) is not None)
    assert 0 < sum(loaded) < len(loaded)


@pytest.mark.parametrize("case", ["llama", "gpt_oss", "qwen4_exp"])
def test_mutated_safetensors_headers(tmp_path, case):
    chance, path = random.Random(case), copy_of(case, tmp_path) / "model.safetensors"
    data, refused = path.read_bytes(), 0
    end = 8 + int.from_bytes(data[:8], "little")
    for turn in range(100):
        header = json.dumps(mutated(json.loads(data[8:end]), chance)).encode()
        rewritten = len(header).to_bytes(8, "little") + header + data[end:]
        path.write_bytes(rewritten if turn % 2 else with_a_changed_byte(data, end, chance))
        if (source := load_or_none(path)) is None:
            refused += 1
            continue
        for name, tensor in load_file(DATA / case / "model.safetensors").items():
            assert source.read(name).dtype == tensor.dtype and source.read(name).tobytes() == tensor.tobytes()
    assert refused > 50


@pytest.mark.parametrize("name", GGUFS)
def test_mutated_gguf_headers(tmp_path, name):
    chance, path = random.Random(name), tmp_path / "model.gguf"
    reader, data, refused = gguf.GGUFReader(DATA / name), (DATA / name).read_bytes(), 0
    for turn in range(100):
        end = reader.data_offset if turn % 2 else reader.tensors[0].field.offset  # half of them among the keys
        path.write_bytes(with_a_changed_byte(data, end, chance))
        if (source := load_or_none(path)) is None:
            refused += 1
            continue
        for tensor in reader.tensors:
            assert source.read(tensor.name).tobytes() == np.asarray(tensor.data).tobytes()
    assert 0 < refused < 100
