"""`check` on faults planted at random sites of new models in transformers: `python -m benchmarks.fresh_faults SEED`."""

import argparse
import contextlib
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import torch
import transformers

import jaxref
from benchmarks.figures import record
from tests.diagnosis.engines import top_entries, without_layers
from tests.peers.watched import at_sites

TOKENS = 64
SIZES = {"vocab_size": 2048, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}
MODELS = {"llama": {}, "qwen3_5_text": DELTA, "qwen3_moe": EXPERTS}
TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
VIEWS = ("sites", "layers", "logits", "top 20")
SIZES_OF_FAULTS = ("3 times the noise or more", "1 to 3 times the noise", "under the noise")
Fault = Callable[[torch.Tensor], torch.Tensor]


def drawn_fault(random: np.random.Generator, dtype: torch.dtype) -> Fault:
    """A scale, a mix with neighbouring channels, or a scale on a few channels; of 3 to 300 roundings."""
    size = min(max(torch.finfo(dtype).eps / 2, 1e-6) * math.exp(random.uniform(math.log(3), math.log(300))), 1.0)
    kind = random.integers(3)

    def fault(x: torch.Tensor) -> torch.Tensor:
        few = torch.arange(x.shape[-1]) < max(x.shape[-1] // 8, 1)
        return (x + size * [x, x.roll(1, -1) - x, -x * few][kind].float()).to(x.dtype)

    return fault


def dump_of(engine: torch.nn.Module, tokens: np.ndarray, faults: dict[str, Fault]) -> dict:
    sites = {}
    with contextlib.ExitStack() as stack, torch.no_grad():
        at_sites(engine, stack, lambda name, x: sites.setdefault(name, faults.get(name, lambda x: x)(x)))
        engine(torch.tensor(tokens)[None], use_cache=False)
    layers = [sites["embedding"], *(sites[f"{layer}.out"] for layer in range(engine.config.num_hidden_layers))]
    return {"tokens": tokens, "logits": sites.pop("logits")[0].float().numpy(), "layers": layers, "sites": sites}


def reports_on(model: jaxref.Model, dump: dict, precision: str) -> dict[str, jaxref.Report]:
    views = {"sites": dump | {"layers": None}, "layers": dump | {"sites": None}}
    views |= {"logits": without_layers(dump), "top 20": top_entries(dump, 20)}
    return {name: jaxref.check(model, **view, precision=precision, cause=False) for name, view in views.items()}


def outcomes(view: str, report: jaxref.Report, site: str, effect: float) -> Iterator[tuple[str, bool]]:
    size = SIZES_OF_FAULTS[0 if effect >= 3 else 1 if effect >= 1 else 2]
    yield f"faults found, {size}", report.verdict == "fault"
    layer, _, within = site.partition(".")
    if view == "sites":
        yield "first_site right, of all faults", report.first_site == site
    if report.verdict == "fault" and view == "sites":
        yield "first_site right, of those found", report.first_site == site
    if report.verdict == "fault" and view == "layers":
        yield "first_layer right, of those found", report.first_layer == (int(layer) if layer.isdigit() else None)
    if report.verdict == "fault" and view == "layers" and within.startswith(("mixer", "ffn")):
        yield "a suspect named, of those found in a sublayer", report.suspect is not None
        if report.suspect:
            yield "the suspect right, of those named", within.startswith(report.suspect)


def trials(folder: str, random: np.random.Generator, count: int) -> Iterator[tuple[str, str, bool]]:
    model = jaxref.load(folder)
    for precision, dtype in TYPES.items():
        engine = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        for number in range(count):
            tokens = random.integers(0, model.spec.vocab, TOKENS)
            sound = dump_of(engine, tokens, {})
            if number % 2 == 0:
                for view, report in reports_on(model, sound, precision).items():
                    yield view, "sound dumps called a fault", report.verdict == "fault"
            site = str(random.choice(list(sound["sites"])))
            faulty = dump_of(engine, tokens, {site: drawn_fault(random, dtype)})
            exact = jaxref.Reference.load(folder).step_every(tokens)
            moved, noise = (np.median(np.std(each - sound["logits"], axis=1)) for each in (faulty["logits"], exact))
            reports = reports_on(model, faulty, precision)
            named = reports["sites"].first_site, reports["layers"].suspect
            print(f"{model.spec.family}, {precision}, {site}, {moved / noise:.2g} times the noise: {named}", flush=True)
            for view, report in reports.items():
                yield from ((view, *outcome) for outcome in outcomes(view, report, site, moved / noise))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--faults", type=int, default=8, help="for each model and precision")
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    random, hits, totals = np.random.default_rng(arguments.seed), Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for family, settings in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
            engine = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            engine.save_pretrained(folder)
            print(f"{family}: {engine.num_parameters()} parameters")
            for view, name, hit in trials(folder, random, arguments.faults):
                hits[view, name] += hit
                totals[view, name] += 1
                if hit and name.startswith("sound"):
                    print(f"{family}: a false alarm, from {view}", flush=True)
    for view, name in sorted(totals):
        print(f"{view}, {name}: {hits[view, name]} of {totals[view, name]}")
    names = ["sound dumps called a fault", *(f"faults found, {size}" for size in SIZES_OF_FAULTS)]
    rows = [[name, *(f"{hits[view, name]} of {totals[view, name]}" for view in VIEWS)] for name in names]
    record("engine faults", [["the dump held", *VIEWS], *rows])


if __name__ == "__main__":
    main()
