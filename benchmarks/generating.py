"""Generation against transformers in the same type: through lm-eval on a CPU, and a sampled batch on an accelerator.

    python -m benchmarks.generating jaxref|hf

runs one side of the first, and prints its texts and its processor's time as JSON.
"""

import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.figures import ROOT
from benchmarks.measuring import Contestant, in_turns

MODEL, ITEMS = "HuggingFaceTB/SmolLM2-135M-Instruct", 40
ASKED = {"until": ["\n", "Question:"], "max_gen_toks": 32, "do_sample": False}
QUESTIONS = [
    "What is the capital of {}?",
    "Which language do most people speak in {}?",
    "A friend of mine will visit {} for a week next spring. Which one place should she be sure to see?",
    "Is {} in Europe?",
]
COUNTRIES = ["France", "Japan", "Brazil", "Egypt", "Canada", "India", "Norway", "Kenya", "Peru", "Italy"]
PROMPTS, LONGEST, NEW_TOKENS = 256, 256, 128
SAMPLING = {"temperature": 0.8, "top_p": 0.9}


def mixed_lengths(tokens: np.ndarray) -> list[np.ndarray]:
    """The rows, cut to lengths that are spread evenly from a sixteenth of theirs to the whole."""
    lengths = np.linspace(-(-tokens.shape[1] // 16), tokens.shape[1], len(tokens)).astype(int)
    return [row[:length] for row, length in zip(tokens, np.random.default_rng(0).permutation(lengths), strict=True)]


def sampled(shape: str, folder: Path, rounds: int) -> Iterator[tuple[str, float, float, str]]:
    """Each row makes every token, so neither side gains from rows that finish early."""

    def timed(side: str, dtype: str) -> float:
        """One side at a time, since a device may not hold both."""
        with Contestant(side, folder) as contestant:
            work = functools.partial(contestant.do, f"sample_{dtype}", PROMPTS, LONGEST)
            if (made := work()["value"]) != PROMPTS * NEW_TOKENS:
                raise SystemExit(f"{side} made {made} tokens")
            return in_turns(rounds, lambda: work()["seconds"])[0]

    for dtype in ("float32", "float64"):
        yield f"{PROMPTS} sampled prompts, {shape}, {dtype}", timed("jaxref", dtype), timed("transformers", dtype), "s"


def through_the_harness(rounds: int) -> Iterator[tuple[str, float, float, str]]:
    """Each run is a new process with no compiled program, and is timed from the loading of the model."""
    texts = set()

    def timed(side: str) -> float:
        fresh = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
        found = json.loads(subprocess.check_output([sys.executable, "-m", __name__, side], cwd=ROOT, env=fresh))
        texts.add(tuple(found["texts"]))
        return found["seconds"]

    times = in_turns(rounds, lambda: timed("jaxref"), lambda: timed("hf"))
    if len(texts) > 1:
        raise SystemExit(f"the contestants' texts differ: {texts}")
    yield f"{ITEMS} generative items of lm-eval, SmolLM2, float32", *times, "CPU s"


def main() -> None:
    if sys.argv[1] == "hf":
        from lm_eval.models.huggingface import HFLM
        from transformers import LlamaForCausalLM  # noqa: F401  # so that its import is not timed

        def opened() -> object:
            return HFLM(MODEL, dtype="float32", device="cpu", batch_size=ITEMS)
    else:
        from jaxref.evaluation.lm_eval import JaxrefLM
        from jaxref.running.allocator import allow_tuning

        def opened() -> object:
            allow_tuning()  # as the adapter's command does
            return JaxrefLM(MODEL, dtype="float32")

    prompts = [
        f"Question: {question.format(country)}\nAnswer: Well," for country in COUNTRIES for question in QUESTIONS
    ]
    start = time.process_time()
    texts = opened().generate_until([SimpleNamespace(args=(prompt, ASKED)) for prompt in prompts], disable_tqdm=True)
    print(json.dumps({"seconds": time.process_time() - start, "texts": texts}))


if __name__ == "__main__":
    main()
