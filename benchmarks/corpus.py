"""Time and peak memory of `jaxref eval` on a corpus, on one ten times as long, and on one long line.

The model is tiny and each token is a long word, so that reading, tokenising and bookkeeping are what is measured.

    python benchmarks/corpus.py [--megabytes 4] [--line-megabytes 100]
"""

import argparse
import json
import os
import random
import shutil
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

MODEL = Path(__file__).resolve().parents[1] / "tests" / "data" / "conformance" / "llama"
WORD_LENGTH = 249
DOCUMENT_WORDS = 512  # one window
MEGABYTE = 10**6


def write_model(folder: Path) -> list[str]:
    """Gives the words of its vocabulary."""
    words = ["".join(random.choices(string.ascii_lowercase, k=WORD_LENGTH)) for _ in range(256)]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    for name in ("config.json", "model.safetensors"):
        shutil.copy(MODEL / name, folder)
    return words


def write_corpus(path: Path, words: list[str], documents: int) -> Path:
    with open(path, "w") as file:
        for _ in range(documents):
            text = " ".join(random.choices(words, k=DOCUMENT_WORDS))
            file.write(json.dumps({"text": text}) + "\n" if path.suffix == ".jsonl" else text + " ")
    return path


def measure(model: Path, corpus: Path) -> tuple[int, float, float]:
    """Tokens, seconds and peak resident megabytes of the whole command."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "jaxref", "eval", str(model), str(corpus), "--out", out]
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"jaxref eval failed on {corpus.name}")
        tokens = json.loads((Path(out) / "summary.json").read_text())["tokens"]
    return tokens, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / MEGABYTE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=4, help="of the shorter JSON Lines corpus")
    parser.add_argument("--line-megabytes", type=float, default=100, help="of the longer single line")
    arguments = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch)
        words = write_model(model)
        one_window = write_corpus(model / "one.txt", words, 1)
        measure(model, one_window)  # compiles
        _, start_up, memory = measure(model, one_window)
        print(f"start-up, with one window: {start_up:.1f} s, {memory:.0f} MB")
        print(f"{'corpus':<12}{'MB':>8}{'tokens':>10}{'s after start-up':>18}{'peak MB':>9}")
        forms = ("JSON Lines", ".jsonl", arguments.megabytes), ("one line", ".txt", arguments.line_megabytes / 10)
        for form, suffix, megabytes in forms:
            documents = max(1, round(megabytes * MEGABYTE / (DOCUMENT_WORDS * (WORD_LENGTH + 1))))
            for times in (1, 10):
                corpus = write_corpus(model / f"corpus{suffix}", words, times * documents)
                tokens, seconds, memory = measure(model, corpus)
                size = corpus.stat().st_size / MEGABYTE
                print(f"{form:<12}{size:>8.1f}{tokens:>10}{seconds - start_up:>18.1f}{memory:>9.0f}", flush=True)


if __name__ == "__main__":
    main()
