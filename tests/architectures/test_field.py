"""Others' files, which the project does not hold. Each set is tried if the environment names its folder."""

import json
import os
from pathlib import Path

import pytest

import jaxref
from jaxref.architectures.registry import FAMILIES
from jaxref.loading.implied import open_or_imply
from tests.cases import assert_close, cases_of, expected_of, for_each

MODEL_TYPES = {name for family in FAMILIES.values() for name in family.model_types}
LLAMAS_LAYERS = 32  # which LLaVA's configs leave to transformers


def configs():
    if not (folder := os.environ.get("JAXREF_CONFIGS")):
        return []
    index = json.loads((Path(folder) / "index.json").read_text())
    return [Path(folder) / f"{name}.json" for name in index]


def reason_to_refuse(config):
    """What the refusal must name, or None for a config that must open."""
    if config.get("model_type") not in MODEL_TYPES:
        return "model_type"
    return "is_causal" if config.get("is_causal") is False else None


@pytest.mark.parametrize("path", configs(), ids=lambda path: path.stem)
def test_a_released_config_opens_or_is_refused_for_a_reason(path):
    config = json.loads(path.read_text())
    if reason := reason_to_refuse(config):
        with pytest.raises(jaxref.JaxrefError, match=reason):
            open_or_imply(path, {}, ())
    else:
        text = config.get("text_config", config)
        stated = (text[key] for key in ("num_hidden_layers", "n_layer", "num_layers") if key in text)
        layers = next(stated, None) or len(text.get("layers_block_type", ())) or LLAMAS_LAYERS
        assert open_or_imply(path, {}, ()).spec.layers == layers


@for_each(cases_of("converter") if os.environ.get("JAXREF_CONVERTER") else [])
def test_a_converted_file_has_its_checkpoints_logits(case):
    expected = expected_of(case)
    logits = jaxref.Reference.load(case["checkpoint"]).step_every(expected["tokens"])
    assert_close(logits[expected.get("positions", slice(None))], expected["logits"], case["tolerance"])
