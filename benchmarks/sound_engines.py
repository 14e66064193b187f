"""How often `check` calls a sound engine faulty, on released models: `python -m benchmarks.sound_engines TEXT...`."""

import argparse
import functools
import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx_lm
import numpy as np
import torch
import transformers

import jaxref
from benchmarks.figures import record
from tests.diagnosis.engines import top_entries, without_layers
from tests.peers import smollm2
from tests.peers.llama_cpp import LlamaCpp

GPT2 = "openai-community/gpt2"
TYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
Dump = dict[str, Any]


class Engine(NamedTuple):
    library: str
    name: str
    model: str
    precision: str
    run: Callable[[np.ndarray], Dump]
    lengths: tuple[int, ...] = (64, 128, 256)


def in_transformers(model: str, precision: str, attention: str, autocast: bool = False) -> Engine:
    def run(tokens: np.ndarray) -> Dump:
        dtype = "float32" if autocast else TYPES[precision]
        engine = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation=attention)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            out = engine(torch.tensor(tokens)[None], output_hidden_states=True)
        return {"logits": out.logits[0].float().numpy(), "layers": out.hidden_states}

    return Engine("transformers", f"{precision}, {attention}{', autocast' * autocast}", model, precision, run)


def in_mlx(model: str, precision: str) -> Engine:
    def run(tokens: np.ndarray) -> Dump:
        folder = Path(transformers.utils.cached_file(model, "config.json")).parent
        engine = mlx_lm.utils.load_model(folder)[0]
        engine.set_dtype(getattr(mx, TYPES[precision]))
        return {"logits": np.array(engine(mx.array(tokens)[None])[0].astype(mx.float32))}

    return Engine("MLX", precision, model, precision, run, (32, 64))  # its products are slow on a CPU


def in_llama_cpp(scratch: Path) -> Iterator[Engine]:
    llama_cpp = LlamaCpp(os.environ.get("JAXREF_LLAMA_CPP", ".llama.cpp"), scratch)

    def run(path: Path, mode: str, tokens: np.ndarray) -> Dump:
        return {"logits": llama_cpp.logits(path, tokens, mode)}

    smollm2.write_gguf(scratch / "F16.gguf", "F16")
    for kind in ("F16", "Q8_0", "Q4_K_M"):
        if not (path := scratch / f"{kind}.gguf").exists():
            llama_cpp.quantize(scratch / "F16.gguf", path, kind)
        for mode in ("default", "stepwise"):
            yield Engine("llama.cpp", f"{kind}, {mode}", str(path), "llama.cpp", functools.partial(run, path, mode))


def engines(scratch: Path) -> list[Engine]:
    settings = [("bf16", "sdpa"), ("bf16", "eager"), ("f16", "sdpa"), ("f32", "sdpa"), ("bf16", "sdpa", True)]
    found = [in_transformers(model, *each) for model in (smollm2.REPOSITORY, GPT2) for each in settings]
    found += [in_mlx(smollm2.REPOSITORY, "bf16"), in_mlx(smollm2.REPOSITORY, "f16"), in_mlx(GPT2, "bf16")]
    return [*found, *in_llama_cpp(scratch)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments, runs, alarms = parser.parse_args(), Counter[str](), Counter[str]()
    random, load = np.random.default_rng(arguments.seed), functools.cache(jaxref.load)
    with tempfile.TemporaryDirectory() as scratch:
        for engine in itertools.islice(itertools.cycle(engines(Path(scratch))), arguments.runs):
            model, text = load(engine.model), (path := random.choice(arguments.texts)).read_text()
            ids = model.tokenizer.encode(text[random.integers(max(len(text) - 3000, 1)) :][:3000])
            tokens = np.array(ids[: random.choice(engine.lengths)])
            dump = {"tokens": tokens, **engine.run(tokens)}
            views = {"logits": without_layers(dump), "top 20": top_entries(dump, 20)}
            view = random.choice([*views, *dump.keys() & {"layers"}])
            report = jaxref.check(model, **views.get(view, dump), precision=engine.precision, cause=False)
            case = f"{engine.library}, {Path(engine.model).name}, {engine.name}, {len(tokens)} of {path.name}, {view}"
            print(f"{case}: {report.verdict}. {report.likely_fault or ''}", flush=True)
            runs[engine.library] += 1
            alarms[engine.library] += report.verdict == "fault"
    rows = [[name, str(count), str(alarms[name])] for name, count in runs.items()]
    record("sound engines", [["engine", "runs", "called a fault"], *rows])


if __name__ == "__main__":
    main()
