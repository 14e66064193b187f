"""A sweep that patches the stream at every layer and position, against transformers' hooks in float64.

python -m benchmarks.patching
"""

import argparse
import functools
import time

import jax
import numpy as np
import torch
import transformers

import jaxref
from benchmarks.measuring import print_rows

POSITIONS = 16


def our_cell(model: jaxref.Model, clean: np.ndarray, corrupt: np.ndarray) -> object:
    state = jaxref.init_state(model.spec, capacity=POSITIONS)
    donor = jaxref.forward(model, state, clean, capture="*.out").captured

    def cell(layer: int, position: int) -> float:
        here = (np.arange(POSITIONS) == position)[:, None]
        hooks = {f"{layer}.out": lambda x: jax.numpy.where(here, donor[f"{layer}.out"], x)}
        return float(jaxref.forward(model, state, corrupt, hooks=hooks).logits[0, -1, 0])

    return cell


def peer_cell(model: torch.nn.Module, clean: np.ndarray, corrupt: np.ndarray) -> object:
    layers, donor = model.model.layers, []
    handles = [layer.register_forward_hook(lambda *call: donor.append(call[2])) for layer in layers]
    model(torch.tensor(clean), use_cache=False)
    for handle in handles:
        handle.remove()

    def cell(layer: int, position: int) -> float:
        here = (torch.arange(POSITIONS) == position)[:, None]
        with layers[layer].register_forward_hook(lambda *call: torch.where(here, donor[layer], call[2])):
            return float(model(torch.tensor(corrupt), use_cache=False).logits[0, -1, 0])

    return cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name, compilations = parser.parse_args().model, []
    jax.config.update("jax_enable_x64", True)
    torch.set_grad_enabled(False)
    model, peer = jaxref.load(name), transformers.AutoModelForCausalLM.from_pretrained(name).double().eval()
    prompts = np.random.default_rng(0).integers(0, model.spec.vocab, (2, 1, POSITIONS))
    cells = our_cell(model, *prompts), peer_cell(peer, *prompts)

    def count(event: str, _: float, **__: object) -> None:
        compilations.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(count)
    seconds, values = [0.0, 0.0], [[], []]
    for layer in range(model.spec.layers):
        for side, cell in enumerate(cells):
            start = time.perf_counter()
            values[side] += map(functools.partial(cell, layer), range(POSITIONS))
            seconds[side] += time.perf_counter() - start
    difference = np.abs(np.subtract(*values)).max()
    row = [f"{len(values[0])}", *(f"{each:.1f} s" for each in seconds), f"{len(compilations)}", f"{difference:.1e}"]
    print_rows([["cells", "jaxref", "transformers", "programs compiled", "largest difference"], row])


if __name__ == "__main__":
    main()
