"""transformers passes a twin's golden file, and fails it when any one part of the model is taken away."""

import copy
import subprocess

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from jaxref.diagnosis.golden.making import golden_of
from jaxref.diagnosis.precisions import Precision, Profile
from jaxref.hooks.modes import EXACT
from jaxref.loading.byte_tokenizer import byte_vocabulary
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.twin import write_twin
from jaxref.running.executor import Executor
from tests import manual
from tests.diagnosis.engines import golden_shares

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192, "rope_theta": 1e6}
# transformers' defaults have the sizes of releases.
CONFIGS = {
    "dense": transformers.Qwen2Config(
        num_key_value_heads=8, use_sliding_window=True, max_window_layers=1, rope_parameters=YARN
    ),
    "hybrid": transformers.Qwen3_5TextConfig(),
    "experts": transformers.GptOssConfig(),
    "chosen with a bias": transformers.DeepseekV3Config(),
}


def loaded(folder, dtype, **changes):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **changes)


@torch.no_grad()
def worst_share(engine, golden):
    """Of the logits, and of any layers but the last, which transformers gives after the final norm."""
    out = engine(torch.tensor(golden["tokens"][None], dtype=torch.long), output_hidden_states=True, use_cache=False)
    layers = golden["layers"].copy()
    layers[:-1] = torch.cat(out.hidden_states[1:-1]).double().numpy()
    shares = golden_shares(golden, out.logits[0].double().numpy(), layers)
    return shares[0].max(), shares[1:].max()


def lacking(folder, engine):
    """The name of each part, and the engine without it."""
    config = engine.config
    if getattr(config, "sliding_window", None):
        yield "the window", loaded(folder, engine.dtype, sliding_window=1 << 20)
    if config.rope_parameters["rope_type"] != "default":
        plain = {"rope_type": "default", "rope_theta": config.rope_parameters["rope_theta"]}
        yield "the rope's scaling", loaded(folder, engine.dtype, rope_parameters=plain)
    fresh = dict(AutoModelForCausalLM.from_config(copy.deepcopy(config)).named_parameters())
    for name, weight in engine.state_dict().items():
        changes = {}
        if name.endswith("bias"):
            changes[name] = ..., 0
        elif "norm" in name:
            changes[name] = ..., fresh[name].data
        elif name.endswith("experts.down_proj"):
            changes = {f"{name}[{expert}]": (expert, 0) for expert in range(len(weight))}
        for label, (part, neutral) in changes.items():
            own = weight.data.clone()
            weight.data[part] = neutral
            yield label, engine
            weight.data.copy_(own)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", CONFIGS)
def test_transformers_passes_whole_and_fails_without_any_part(kind, seed, tmp_path):
    write_twin(tmp_path, CONFIGS[kind].to_dict(), byte_vocabulary(), seed)
    executor, wrong = Executor(open_checkpoint(tmp_path)), []
    for precision, dtype in DTYPES.items():
        golden = golden_of(executor, Profile.of(Precision(precision), EXACT), layers=True, seed=seed)
        engine = loaded(tmp_path, dtype)
        sound = worst_share(engine, golden.arrays)
        faults = {name: worst_share(each, golden.arrays)[0] for name, each in lacking(tmp_path, engine)}
        faintest = min(faults, key=faults.get)
        print(
            f"{kind} {seed} {precision}: sound {max(sound):.2f}, {golden.near_ties} near ties;",
            f"of {len(faults)} faults, {faintest} has {faults[faintest]:.2f}",
        )
        wrong += [(precision, "a false alarm", sound)] * bool(max(sound) > 1) + [*golden.not_exercised]
        wrong += [(precision, name, round(share, 2)) for name, share in faults.items() if share <= 1]
    assert not wrong


def test_the_guides_program_fails_and_then_passes(tmp_path):
    page, folder = "docs/guides/bring-up-a-model.md", tmp_path / "reader"
    (tmp_path / "files").mkdir()
    manual.run_page(page, manual.write_files(tmp_path / "files"), folder, peers=True)
    (code,) = (found[4] for found in manual.FENCE.finditer((manual.ROOT / page).read_text("utf-8")) if found[3] == "c")
    (folder / "golden.c").write_text(code)
    compiling, *runs = manual.blocks(page)[-1].code.splitlines()
    subprocess.run(compiling, shell=True, cwd=folder, check=True)
    for line, status in zip(runs, (1, 0), strict=True):
        done = subprocess.run(line, shell=True, cwd=folder, capture_output=True, text=True)
        assert (done.returncode, done.stdout.strip()) == (status, line.partition("# ")[2])
