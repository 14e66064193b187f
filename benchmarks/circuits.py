"""Patches each of GPT-2's 144 heads, here and in TransformerLens: `python -m benchmarks.circuits [ROW ...]`."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import figures

MODEL = "openai-community/gpt2"
# Each sentence is used with either of its names as the subject. The third name is for a source that differs early.
SENTENCES = {
    "When {} and {} went to the shops, {} gave the bag to": ("John", "Mary", "Paul"),
    "When {} and {} went to the park, {} gave the ball to": ("Tom", "James", "Anna"),
    "When {} and {} went to the shops, {} gave an apple to": ("Dan", "Sid", "Kate"),
    "After {} and {} went to the park, {} gave a drink to": ("Martin", "Amy", "Mark"),
}
ROWS = {
    "TransformerLens, float32": ("transformer_lens", "float32", "subject"),
    "jaxref, float32": ("jaxref", "float32", "subject"),
    "jaxref, float64": ("jaxref", "float64", "subject"),
    "jaxref, float32, first name changed": ("jaxref", "float32", "first name"),
    "jaxref, float64, first name changed": ("jaxref", "float64", "first name"),
}


def task(changed: str = "subject") -> tuple[np.ndarray, ...]:
    """Eight prompts of 15 tokens, the same with one name changed, and each one's right and wrong answer."""
    import jaxref

    encode, rows = jaxref.load_tokenizer(MODEL).encode, []
    for sentence, (first, second, third) in SENTENCES.items():
        for subject, answer in ((first, second), (second, first)):
            names = (first, second, answer) if changed == "subject" else (third, second, subject)
            prompts = (encode("<|endoftext|>" + sentence.format(*each)) for each in ((first, second, subject), names))
            rows.append((*prompts, encode(f" {answer}")[0], encode(f" {subject}")[0]))
    return tuple(np.array(column, np.int64) for column in zip(*rows, strict=True))


def preference(right: Any, wrong: Any) -> Callable[[Any], Any]:
    rows = np.arange(len(right))
    return lambda logits: (logits[rows, -1, right] - logits[rows, -1, wrong]).mean()


def with_jaxref(dtype: str) -> Callable[..., np.ndarray]:
    import jax

    import jaxref

    jax.config.update("jax_enable_x64", True)
    model = jaxref.load(MODEL)

    def sweep(clean: Any, changed: Any, *answers: Any) -> np.ndarray:
        found = jaxref.patch(model, changed, clean, preference(*answers), "*.mixer.heads", dtype=dtype)
        return np.array(list(found.values()))

    return sweep


def with_transformer_lens(dtype: str) -> Callable[..., np.ndarray]:
    import torch
    from transformer_lens import TransformerBridge, patching

    model = TransformerBridge.boot_transformers(MODEL, device="cpu", dtype=getattr(torch, dtype))

    @torch.no_grad()
    def sweep(clean: Any, changed: Any, *answers: Any) -> np.ndarray:
        _, cache = model.run_with_cache(torch.tensor(clean), names_filter=lambda name: name.endswith("hook_z"))
        found = patching.get_act_patch_attn_head_out_all_pos(model, torch.tensor(changed), cache, preference(*answers))
        return found.numpy()

    return sweep


def measure(row: str) -> None:
    """From the loaded model to the result, with any compiling."""
    library, dtype, changed = ROWS[row]
    sweep, given = (with_jaxref if library == "jaxref" else with_transformer_lens)(dtype), task(changed)
    start = time.process_time()
    found = sweep(*given)
    print(json.dumps([time.process_time() - start, found.tolist()]))


def main(rows: list[str]) -> None:
    table = [["patching 144 heads", "CPU seconds", "the strongest head", "the metric with it"]]
    for row in rows:
        command = [sys.executable, "-c", f"from benchmarks.circuits import measure; measure({row!r})"]
        fresh = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=figures.ROOT, env=fresh).stdout
        seconds, found = json.loads(printed.splitlines()[-1])
        layer, head = divmod(int(np.argmax(found)), len(found[0]))
        table.append([row, f"{seconds:.1f}", f"{layer}.{head}", f"{found[layer][head]:.4f}"])
    figures.record("patching", table)


if __name__ == "__main__":
    main(sys.argv[1:] or list(ROWS))
