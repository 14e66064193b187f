"""The families with recurrent layers against transformers: their states, their sound dumps, and what a bake writes."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import jaxref
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.peft_writing import write_adapter
from tests.cases import assert_close, random_tokens
from tests.checkpoint.tiny import write_folder
from tests.loading.test_adapter import lora_skill
from tests.matrix.checkpoints import write_checkpoint
from tests.peers import transformers_runs, true_float64
from tests.peers.test_adapters import assert_same_logits, with_peft
from tests.peers.test_bake import TOKENS, loaded, narrow_and_whole
from tests.training.cases import made_up_skill

pytestmark = pytest.mark.usefixtures("quick_compiling")

MECHANISMS = ["mamba2", "lfm2", "kimi_linear", "falcon_h1"]


def checkpoint(family, scratch):
    """In bfloat16, and with decays from slow to fast, as a trained model has."""
    folder = write_checkpoint(family, scratch / family)
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name, values in tensors.items():
        tensors[name] = (values + name.endswith("A_log") - 3 * name.endswith("dt_bias")).astype(ml_dtypes.bfloat16)
    config |= {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]], "pad_token_id": None}
    return write_folder(folder, config, tensors)


@pytest.mark.parametrize("family", MECHANISMS)
def test_memory_and_conv_are_transformers_cache(family, tmp_path):
    reference, model = jaxref.Reference.load(checkpoint(family, tmp_path)), true_float64.load(tmp_path / family)
    reference.step(TOKENS)
    with true_float64.true_float64(audit=False), torch.no_grad():
        cache = model(torch.tensor(TOKENS[None]), use_cache=True).cache
    taps = reference.conv(0).shape[0] + 1
    assert taps > 2
    assert_close(reference.conv(0), cache.get_conv_state(0, state_idx=0)[0, :, 1 - taps :].T.numpy())
    if family == "lfm2":
        assert reference.memory(0).size == 0
    else:
        memory = cache.get_recurrent_state(0, state_idx=0)[0].numpy()
        assert_close(reference.memory(0), memory.swapaxes(1, 2) if family == "kimi_linear" else memory)


@pytest.mark.parametrize("family", MECHANISMS)
def test_sound_dumps_pass(family, tmp_path):
    folder, tokens = checkpoint(family, tmp_path), random_tokens(300)
    model = jaxref.load(folder)
    for precision in ("bf16", "f32"):
        logits, states = transformers_runs.dump(transformers_runs.load(folder, precision, "eager"), tokens)
        for layers in (states, None):
            report = jaxref.testing.assert_matches(model, tokens, logits, layers, precision=precision)
            print(family, precision, report.error_over_floor)


@pytest.mark.parametrize("family", ["mamba2", "nemotron_h", "lfm2_moe", "kimi_linear", "granitemoehybrid"])
def test_peft_loads_the_adapter(family, tmp_path):
    base = open_checkpoint(folder := checkpoint(family, tmp_path))
    write_adapter(adapter := tmp_path / "adapter", base, lora_skill(base).tensors, family)
    assert_same_logits(with_peft(folder, adapter), jaxref.Reference.load(folder, adapter=adapter))


@pytest.mark.parametrize("family", ["lfm2", "nemotron_h", "granitemoehybrid"])
def test_transformers_loads_a_narrowed_export(family, tmp_path):
    base = open_checkpoint(checkpoint(family, tmp_path))
    folders = narrow_and_whole(base, made_up_skill(base, trains=False), tmp_path, width_multiple=1)
    narrow, whole = (loaded(folder).float()(torch.tensor(TOKENS[None])).logits.numpy() for folder in folders)
    np.testing.assert_allclose(narrow, whole, rtol=0, atol=1e-4 * np.abs(whole).max())
