"""What users store, and the command lines that write it and read it."""

import json
import math
import zipfile
from pathlib import Path

import numpy as np

import jaxref
from tests.release.commands import printed
from tests.release.names import MODELS

FORMATS = MODELS.parent / "formats"
RECORDS = {path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("*.json"))}
CHECKPOINTS = [case["checkpoint"] for case in json.loads((MODELS / "cases.json").read_text())]

LOGITS = "jaxref logits llama ids.npy --layers --out"
GRADIENTS = "jaxref grads llama ids.npy --only *.1.self_attn.k_proj.weight --only *norm* --out"
CAPTURES = "jaxref logits llama ids.npy --capture 1.mixer.pattern --capture *.ffn.hidden --out"
_BAKE = "--chunk 16 --held-out 3 --batch 3 --shuffle --eval-every 2 --polish-steps 4 --export-type float32"
RECIPES = {
    "mask": f"{_BAKE} --mask-steps 4 --mask-rate 0.5 --mask-start 0.3 --target-sparsity 0.2 --polish-rate 1e-3 "
    "--polish-layers 1 --train-attention --width-multiple 2",
    "lora": f"{_BAKE} --recipe lora --polish-rate 3e-3 --lora-rank 2",
    "prune": f"{_BAKE} --recipe prune --polish-rate 3e-3 --lora-rank 2 --prune-tokens 96 --width-multiple 2",
}
# They describe the machine, or are wording.
_UNPROMISED = {"versions", "device", "notes", "explanation"}


def each(section):
    return [(release, key) for release, record in RECORDS.items() for key in record[section]]


def workplace(folder, release=None):
    """Fills `folder` with links to the tiny models, and with all that `release` stored."""
    if release:
        with zipfile.ZipFile(FORMATS / f"{release}.zip") as archive:
            archive.extractall(folder)
    (folder / "models").symlink_to(MODELS)
    (folder / "families").symlink_to(MODELS.parent / "families")
    (folder / "llama").mkdir(exist_ok=True)
    for name in ("config.json", "model.safetensors"):
        (folder / "llama" / name).symlink_to(MODELS / "llama" / name)
    return folder


def documents(out, name="documents"):
    return [json.loads(line) for line in (Path(out) / f"{name}.jsonl").read_text().splitlines()]


def rows(out):
    """Those of each file of results that an evaluation has."""
    return {name: documents(out, name) for name in ("documents", "tokens") if (Path(out) / f"{name}.jsonl").exists()}


def weight_sums(model):
    """Each tensor's values under fixed, unequal weights, so that a change of any one shows."""
    source = jaxref.open(model)[1]
    values = {name: source.values(name).ravel() for name in source.tensors}
    return {name: float(each @ np.cos(np.arange(each.size))) for name, each in values.items()}


def loss_with(model, folder, flag="--skill"):
    return printed(f"jaxref eval {model} ids.npy --window 40 {flag} {folder}")["nll"]


def differences(recorded, found, tolerance, path=""):
    """Where `found` departs from `recorded`. It may have more keys."""
    if isinstance(recorded, dict) and isinstance(found, dict):
        pairs = {key: (item, found.get(key, "absent")) for key, item in recorded.items() if key not in _UNPROMISED}
    elif isinstance(recorded, list) and isinstance(found, list) and len(recorded) == len(found):
        pairs = dict(enumerate(zip(recorded, found, strict=True)))
    else:
        numbers = isinstance(recorded, float) and isinstance(found, float)
        same = math.isclose(recorded, found, rel_tol=tolerance, abs_tol=tolerance) if numbers else recorded == found
        return [] if same else [f"{path}: {found!r}, and was {recorded!r}"]
    return [line for key, pair in pairs.items() for line in differences(*pair, tolerance, f"{path}/{key}")]
