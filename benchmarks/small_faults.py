"""`check` on faults below the rounding of a bfloat16 engine: `python -m benchmarks.small_faults MODEL TEXT`.

Each is planted at the output of a random module of transformers', and is as large as `--share` of the rounding error.
"""

import argparse
import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import transformers

import jaxref
from benchmarks.figures import record
from tests.diagnosis.engines import top_entries

TOKENS, FAULTS_IN_A_TEXT = 256, 10
SHARES = {"logits": 1 / 3, "top 20": 1 / 2}
TRIAL_SIZE = 0.02
# Each gives what a fault of size 1 adds to a value.
KINDS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "scale": lambda x: x,
    "scale of an eighth of the channels": lambda x: x * (torch.arange(x.shape[-1]) < x.shape[-1] // 8),
    "leak from the next channel": lambda x: x.roll(1, -1) - x,
}


def layer_of(name: str | None) -> str | None:
    return found[0] if name and (found := re.search(r"\d+", name)) else None


def sites_of(engine: torch.nn.Module, tokens: torch.Tensor) -> list[str]:
    """The modules within the layers that have weights, and give one tensor."""
    found = list[str]()
    with contextlib.ExitStack() as stack:
        for name, module in engine.named_modules():
            if layer_of(name) and list(module.parameters(recurse=False)):
                hook = module.register_forward_hook(
                    lambda _, x, y, name=name: found.extend([name] * torch.is_tensor(y))
                )
                stack.callback(hook.remove)
        engine(tokens[:, :4])
    return found


def logits_of(
    engine: torch.nn.Module, tokens: torch.Tensor, site: str = "", kind: str = "", size: float = 0
) -> np.ndarray:
    with contextlib.ExitStack() as stack:
        if site:
            module = engine.get_submodule(site)
            hook = module.register_forward_hook(lambda _, x, y: (y.float() + size * KINDS[kind](y.float())).to(y.dtype))
            stack.callback(hook.remove)
        return engine(tokens).logits[0].float().numpy()


def size_of(change: np.ndarray) -> float:
    return float(np.median(change.std(axis=1)))


def outcomes(arguments: argparse.Namespace) -> Iterator[tuple[str, str, bool]]:
    model, random = jaxref.load(arguments.model), np.random.default_rng(arguments.seed)
    load = transformers.AutoModelForCausalLM.from_pretrained
    engine, wide = load(arguments.model, dtype=torch.bfloat16), load(arguments.model, dtype=torch.float32)
    text = arguments.text.read_text()
    ids = list(text.encode()) if arguments.bytes else model.tokenizer.encode(text[:100_000])
    for number in range(arguments.faults):
        if number % FAULTS_IN_A_TEXT == 0:
            tokens = torch.tensor(np.array(ids[random.integers(len(ids) - TOKENS) :][:TOKENS]))[None]
            sites, exact = sites_of(engine, tokens), logits_of(wide, tokens)
            rounding = size_of(logits_of(engine, tokens) - exact)
        slope = 0.0
        while slope < rounding / 3:  # no scale has any effect just before a norm
            site, sign = str(random.choice(sites)), random.choice([-1, 1])
            slope = size_of(logits_of(wide, tokens, site, arguments.kind, TRIAL_SIZE) - exact) / TRIAL_SIZE
        for view in arguments.views:
            size = sign * SHARES[view] * rounding / slope
            dump = {"tokens": tokens[0].numpy(), "logits": logits_of(engine, tokens, site, arguments.kind, size)}
            report = jaxref.check(
                model, **(dump if view == "logits" else top_entries(dump, 20)), precision="bf16", cause=False
            )
            print(f"{site} by {size:+.3g}, from the {view}: {report.verdict}. {report.likely_fault}", flush=True)
            yield view, "found", report.verdict == "fault"
            yield view, "right layer", layer_of(report.likely_site) == layer_of(site)
            yield view, "wrong layer", report.likely_site is not None and layer_of(report.likely_site) != layer_of(site)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--bytes", action="store_true", help="the model's tokens are bytes")
    parser.add_argument("--kind", choices=KINDS, default="scale")
    parser.add_argument("--views", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--faults", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments, hits = parser.parse_args(), Counter[tuple[str, str]]()
    with torch.no_grad():
        hits.update((view, name) for view, name, hit in outcomes(arguments) if hit)
    names = "found", "right layer", "wrong layer"
    rows = [
        [
            f"{Path(arguments.model).name}, {arguments.kind}, {view}",
            str(arguments.faults),
            *(str(hits[view, name]) for name in names),
        ]
        for view in arguments.views
    ]
    print(*rows, sep="\n")
    record("small faults", [["model, fault and dump", "planted", *names], *rows])


if __name__ == "__main__":
    main()
