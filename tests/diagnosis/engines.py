"""Engines to check: labelled dumps of real ones, and jaxref's own float32 path with a fault planted in it."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

import jaxref
from jaxref.layers.declaration import with_each
from tests.cases import DATA, random_tokens

FOLDER = Path(os.environ.get("JAXREF_ENGINES") or DATA / "engines")
TOKENS = random_tokens(48)


def labelled(folder=FOLDER):
    cases = sorted(json.loads((folder / "cases.json").read_text()), key=lambda case: case["checkpoint"])
    checkpoints = folder.parent / "conformance"
    return [case | {"dump": folder / case["dump"], "checkpoint": checkpoints / case["checkpoint"]} for case in cases]


def kept(name):
    return next(case for case in labelled(DATA / "engines") if case["dump"].stem == name)


def arrays_of(case):
    with np.load(case["dump"]) as arrays:
        return dict(arrays)


def float32_dump(model, tokens=TOKENS, cut=None, at_cut=lambda state: state):
    """In one call, or in two with `at_cut` done to the state between them."""
    state, outputs = jaxref.init_state(model.spec, capacity=64, dtype=np.float32), []
    for piece in np.split(tokens, [cut] if cut else []):
        outputs.append(jaxref.forward(model, at_cut(state) if outputs else state, piece[None], residuals=True))
        state = outputs[-1].state
    logits, layers = (np.concatenate([getattr(out, name) for out in outputs], -2) for name in ("logits", "residuals"))
    return {"tokens": tokens, "logits": logits[0], "layers": layers[:, 0]}


def without_layers(dump):
    return {"tokens": dump["tokens"], "logits": dump["logits"]}


def top_entries(dump, k):
    log_probs = log_softmax(dump["logits"].astype(np.float32), axis=-1)
    ids = np.argsort(-log_probs, axis=-1)[..., :k]
    return {"tokens": dump["tokens"], "logits": np.take_along_axis(log_probs, ids, -1), "top_ids": ids}


def with_part(model, layer, part, **changes):
    """`part` is "mixer", "feed_forward" or "norm"."""
    blocks, own = list(model.spec.blocks), getattr(model.spec.blocks[layer], part)
    blocks[layer] = with_each(blocks[layer], lambda each: replace(own, **changes) if each == own else each)
    return model.replace(spec=replace(model.spec, blocks=tuple(blocks)))


def with_weight(model, label, change):
    return model.with_parameters({label: change(model.parameters(dtype=np.float32)[label])})


def dump_with_sites(model, hooks=None, tokens=TOKENS):
    """Every value that a float32 engine computes."""
    state = jaxref.init_state(model.spec, capacity=64, dtype=np.float32)
    out = jaxref.forward(model, state, tokens[None], hooks=hooks, capture="*")
    sites = {name: np.array(value) for name, value in out.captured.items() if not name.endswith(".window")}
    return {"tokens": tokens, "sites": sites}


def golden_shares(golden, logits, layers=None):
    """[the logits and then each layer, time]: each row's score as a share of its limit."""

    def shares(found, name, prefix):
        ratios = (found - golden[name]) / golden[f"{prefix}floor"]
        return np.nan_to_num(np.sqrt(np.mean(ratios**2, axis=-1)) / golden[f"{prefix}limit"], nan=np.inf)

    return np.vstack([shares(logits, "logits", ""), *([] if layers is None else shares(layers, "layers", "layers_"))])
