"""The lm-eval adapter on questions of four choices with long contexts, against another checkout of jaxref.

python benchmarks/choices.py [--against FOLDER] [--questions 8] [--context 500] [--model NAME]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHOICES = 4


def measure(model: str, questions: int, context: int) -> dict:
    """Through the harness's own entry, after a run of the same requests has compiled everything."""
    from lm_eval.api.instance import Instance

    from jaxref.evaluation.lm_eval import JaxrefLM

    adapter, draw, requests = JaxrefLM(model), random.Random(0), []
    words = ["the", "boat", "light", "went", "out", "and", "two", "more", "were", "blue", "by", "morning"]
    for _ in range(questions):
        prompt = " ".join(draw.choices(words, k=draw.randint(context * 9 // 10, context)))
        answers = [" " + " ".join(draw.choices(words, k=draw.randint(3, 8))) for _ in range(CHOICES)]
        requests += [Instance("loglikelihood", {}, (prompt, answer), index) for index, answer in enumerate(answers)]
    adapter.loglikelihood(requests, disable_tqdm=True)
    start = time.perf_counter()
    scores = [score for score, _ in adapter.loglikelihood(requests, disable_tqdm=True)]
    return {"seconds": time.perf_counter() - start, "scores": scores}


def in_checkout(checkout: Path, settings: list) -> dict:
    command = [sys.executable, str(Path(__file__).resolve()), "--measure", json.dumps(settings)]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    done = subprocess.run(command, env=environment, cwd=tempfile.gettempdir(), stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or an absolute path")
    parser.add_argument("--questions", type=int, default=8)
    parser.add_argument("--context", type=int, default=500, help="words, each of which is about one token")
    parser.add_argument("--against", type=Path, help="another checkout")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        print(json.dumps(measure(*given.measure)))
        return
    settings = [given.model, given.questions, given.context]
    ours = in_checkout(Path(__file__).parents[1], settings)
    print(f"this checkout   {ours['seconds']:.2f} s")
    if given.against:
        other = in_checkout(given.against, settings)
        difference = max(abs(a - b) for a, b in zip(ours["scores"], other["scores"], strict=True))
        print(f"the other       {other['seconds']:.2f} s, {other['seconds'] / ours['seconds']:.2f} times as long")
        print(f"scores differ by at most {difference:.1e}")


if __name__ == "__main__":
    main()
