"""What the search for a cause costs on SmolLM2, beside the verdict: `python -m benchmarks.causes`."""

import argparse
import time

import jaxref
from jaxref.diagnosis.dumps.dump import as_dump
from jaxref.diagnosis.forward.check import ForwardCheck
from tests.cases import DATA
from tests.peers import smollm2, transformers_runs


def sharper_attention(engine) -> None:
    for layer in engine.model.layers:
        layer.self_attn.scaling *= 1.1


def larger_outputs(engine) -> None:
    for layer in engine.model.layers:
        layer.mlp.down_proj.weight.data *= 1.05


def rows_zeroed(engine) -> None:
    """It has no name, so everything is tried."""
    engine.model.layers[11].mlp.up_proj.weight.data[:64] = 0


FAULTS = {fault.__name__: fault for fault in (sharper_attention, larger_outputs, rows_zeroed)}
VIEWS = ("layers", "logits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--views", nargs="+", choices=VIEWS, default=VIEWS)
    arguments, folder = parser.parse_args(), smollm2.folder()
    model = jaxref.load(folder)
    tokens = jaxref.load_tokenizer(folder).encode((DATA / "harbour.txt").read_text())[: arguments.tokens]
    for name in arguments.faults:
        FAULTS[name](engine := transformers_runs.load(folder, "f32"))
        logits, states = transformers_runs.dump(engine, tokens)
        for view in arguments.views:
            dump = as_dump(model.spec, tokens, logits, states if view == "layers" else None)
            inquiry, start, runs = ForwardCheck(model, dump, "f32", jaxref.Arithmetic(), None), time.process_time(), []
            report, judged = inquiry.verdict(), time.process_time()
            report, search = inquiry.with_cause(report, runs.append), time.process_time() - judged
            cost = f"{len(runs)} runs, {search:.0f} CPU seconds, {search / (judged - start):.1f} times the verdict"
            print(f"{name}, {view}: {cost}. {report.cause}: {report.explanation}", flush=True)


if __name__ == "__main__":
    main()
