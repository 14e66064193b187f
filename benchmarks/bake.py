"""A float64 bake step on SmolLM2 against the same step in PyTorch, and the memory of each.

    python -m benchmarks.bake                 # the steps
    python -m benchmarks.bake --whole-bake    # the peak memory of a short bake, from reading to export

With `--generated`, the weights are random, in SmolLM2's shape, and nothing is downloaded.
Each contestant has a process of its own, and they take turns. Their losses after the same steps must agree.
"""

import argparse
import functools
import math
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.contestants import resident_peak
from benchmarks.figures import record
from benchmarks.measuring import in_turns
from benchmarks.models import CONFIGS, write_checkpoint
from jaxref.running.allocator import allow_tuning
from jaxref_training.settings import RECIPES, BakeSettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = np.random.default_rng(0).integers(0, 49152, (1, 256), np.int32)
MASK = BakeSettings.of({"recipe": "mask"})
LORA = BakeSettings.of({"polish_steps": 360, "polish_rate": 2e-4, "warm_up": 0})
PHASES = {"mask": MASK, "polish": MASK, "lora": LORA}


def first_factor(layer: int, shape: tuple[int, ...]) -> np.ndarray:
    """The same for both contestants."""
    return np.random.default_rng(layer).uniform(-1, 1, shape) / math.sqrt(shape[-1])


class Jaxref:
    def __init__(self, name: str, phase: str) -> None:
        import jax

        import jaxref
        from jaxref_training.chunk_file import Chunks
        from jaxref_training.loss import Teacher
        from jaxref_training.methods import methods_of
        from jaxref_training.step import Training, train_step

        jax.config.update("jax_enable_x64", True)
        method, model = methods_of(PHASES[phase])[phase == "polish"], jaxref.load(name)
        self.lessons = [Teacher(model, method.dtype, None).lesson(Chunks(TOKENS, np.arange(TOKENS.size)[None] > 0))]
        trained = method.initial(model)
        for layer, arrays in trained.items() if phase == "lora" else ():
            arrays |= {key: first_factor(layer, arrays[key].shape) for key in arrays if key.endswith(".down")}
        self.training = jax.device_put(Training.start(trained))
        self.advance = lambda *state: jax.block_until_ready(train_step(method, None, model, *state))

    def step(self) -> float:
        self.training, metrics = self.advance(self.training, self.lessons)
        return float(metrics.loss)


class PyTorch:
    def __init__(self, name: str, phase: str) -> None:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        self.torch, self.phase, self.settings, self.trained = torch, phase, PHASES[phase], []
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64).to(self.device)
        getattr(self, f"_prepare_{phase}")(self.model.requires_grad_(False).model.layers)
        rate = self.settings.mask_rate if phase == "mask" else self.settings.polish_rate
        self.optimiser = torch.optim.Adam(self.trained, rate)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimiser, self.settings.polish_steps)

    def _parameter(self, values: np.ndarray) -> object:
        self.trained.append(self.torch.tensor(values, device=self.device, requires_grad=True))
        return self.trained[-1]

    def _prepare_mask(self, layers: list) -> None:
        for down in (layer.mlp.down_proj for layer in layers):
            logits = self._parameter(np.full(down.in_features, self.settings.mask_start))
            down.register_forward_pre_hook(lambda _, inputs, logits=logits: inputs[0] * logits.sigmoid())

    def _prepare_polish(self, layers: list) -> None:
        for layer in layers[-self.settings.polish_layers :]:
            self.trained += layer.mlp.requires_grad_(True).parameters()

    def _prepare_lora(self, layers: list) -> None:
        rank = self.settings.lora_rank
        scale = self.settings.lora_alpha / rank
        modules = ((number, module) for number, layer in enumerate(layers) for module in layer.modules())
        for number, linear in (each for each in modules if isinstance(each[1], self.torch.nn.Linear)):
            down = self._parameter(first_factor(number, (rank, linear.in_features)))
            up = self._parameter(np.zeros((linear.out_features, rank)))
            linear.register_forward_hook(lambda _, x, y, down=down, up=up: y + (scale * (x[0] @ down.T)) @ up.T)

    def step(self) -> float:
        torch = self.torch
        ids = torch.tensor(TOKENS, device=self.device, dtype=torch.long)
        loss = torch.nn.functional.cross_entropy(self.model(ids, use_cache=False).logits[0, :-1], ids[0, 1:])
        if self.phase == "mask":
            loss = loss + self.settings.penalty * torch.cat(self.trained).sigmoid().mean()
        self.optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.trained, self.settings.clip)
        self.optimiser.step()
        if self.phase != "mask":
            self.schedule.step()
        return loss.item()


@functools.lru_cache(maxsize=1)
def _contestant(kind: type, name: str, phase: str) -> Jaxref | PyTorch:
    return kind(name, phase)


def timed_step(kind: type, name: str, phase: str) -> tuple[float, float]:
    contestant, start = _contestant(kind, name, phase), time.perf_counter()
    loss = contestant.step()
    return time.perf_counter() - start, loss


def own_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), allow_tuning)


def compare(processes: dict[type, ProcessPoolExecutor], name: str, phase: str, rounds: int) -> list[str]:
    losses = {}

    def step(kind: type) -> float:
        seconds, losses[kind] = processes[kind].submit(timed_step, kind, name, phase).result()
        return seconds

    for warm_up in [process.submit(timed_step, kind, name, phase) for kind, process in processes.items()]:
        warm_up.result()
    ours, theirs = in_turns(rounds, *(functools.partial(step, kind) for kind in processes))
    # transformers keeps its norms and rope tables in float32, even in a float64 model.
    if not math.isclose(losses[Jaxref], losses[PyTorch], rel_tol=1e-4):
        raise SystemExit(f"the {phase} steps are not the same: they lead to the losses {list(losses.values())}")
    peaks = [f"{process.submit(resident_peak).result() / 1e9:.2f}" for process in processes.values()]
    for process in processes.values():
        process.submit(forget).result()
    print(f"{phase}: the peaks so far are {peaks[0]} GB, and {peaks[1]} GB for PyTorch")
    return [phase, f"{ours:.3g} s", f"{theirs / ours:.2f}"]


def forget() -> None:
    _contestant.cache_clear()


def whole_bake(name: str, recipe: str) -> int:
    from jaxref_training import bake

    with tempfile.TemporaryDirectory() as folder:
        np.save(corpus := Path(folder) / "tokens.npy", np.tile(TOKENS[0], 2))
        steps = {"polish_steps": 3} | ({"mask_steps": 2} if recipe == "mask" else {})
        bake(name, corpus, Path(folder) / "out", recipe=recipe, held_out=1, eval_every=2, **steps)
    return resident_peak()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--phases", nargs="+", choices=list(PHASES), default=list(PHASES))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--whole-bake", nargs="?", const="lora", choices=RECIPES)
    parser.add_argument("--generated", action="store_true")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the two share a GPU
    with tempfile.TemporaryDirectory() as scratch:
        name = str(write_checkpoint(Path(scratch), CONFIGS["135M"])) if options.generated else MODEL
        if recipe := options.whole_bake:
            print(f"peak memory of a float64 {recipe} bake: {whole_bake(name, recipe) / 1e9:.2f} GB")
            return
        with own_process() as ours, own_process() as theirs:
            rows = [compare({Jaxref: ours, PyTorch: theirs}, name, phase, options.rounds) for phase in options.phases]
    record("bake steps", [["step", "time", "against PyTorch"], *rows])


if __name__ == "__main__":
    main()
