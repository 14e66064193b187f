"""Writes tests/data/families: a tiny checkpoint of each family, and its logits from transformers in true float64.

`python -m tests.peers.record_logits` records the families that have no folder yet. Each is recorded from its first
case in `tests/peers/test_families.py`, so a new family needs only a case there. It does the same for the drafters
of `tests/peers/drafters.py`, in tests/data/drafters, and for the towers of `tests/peers/test_images.py`.
"""

import shutil
from pathlib import Path

import numpy as np

from jaxref.architectures.registry import FAMILIES
from jaxref.architectures.vision import TOWERS
from tests.cases import DATA
from tests.peers import drafters, test_images, true_float64
from tests.peers.test_families import CASES, TOKENS, save_random_model

STORED = DATA / "families"


def record(family, folder: Path):
    cases = [case.values for case in CASES if case.values[0] in FAMILIES[family].model_types]
    if not cases:
        raise SystemExit(f"tests/peers/test_families.py has no case of {family}")
    shutil.rmtree(folder, ignore_errors=True)
    save_random_model(folder, *cases[0])
    (folder / "generation_config.json").unlink(missing_ok=True)
    logits = true_float64.logits(true_float64.load(folder), TOKENS)
    assert logits.dtype == np.float64 and logits.std() > 0.1
    np.savez(folder / "expected.npz", tokens=TOKENS, logits=logits)


def record_drafter(name, folder: Path):
    shutil.rmtree(folder, ignore_errors=True)
    drafters.write(name, folder)
    by_depth = {f"depth_{depth}": logits for depth, logits in drafters.expected(folder, TOKENS).items()}
    np.savez_compressed(folder / "expected.npz", tokens=TOKENS, **by_depth)


def record_tower(name, folder: Path):
    test_images.save_case(folder, name)
    (folder / "generation_config.json").unlink(missing_ok=True)
    tokens, images, logits = test_images.expected_of(folder, name)
    images["pixel_values"] = images["pixel_values"].astype(np.float32)  # which holds them exactly
    np.savez_compressed(folder / "expected.npz", tokens=tokens, logits=logits, **images)


if __name__ == "__main__":
    for name in [name for name in TOWERS if not (DATA / "images" / name / "expected.npz").exists()]:
        record_tower(name, DATA / "images" / name)
        print("recorded the tower of", name, flush=True)
    for name in [name for name in FAMILIES if not (STORED / name / "expected.npz").exists()]:
        record(name, STORED / name)
        print("recorded", name, flush=True)
    for name in [name for name in drafters.NAMES if not (DATA / "drafters" / name / "expected.npz").exists()]:
        record_drafter(name, DATA / "drafters" / name)
        print("recorded the drafter", name, flush=True)
