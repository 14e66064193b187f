"""One contestant in a process of its own, so that its memory and its allocator are its own too.

    python -m benchmarks.contestants NAME FOLDER

It reads "work batch time" lines, does each piece of work once, and answers with a line of JSON.
"""

import functools
import json
import resource
import sys
import time

import numpy as np


def resident_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Jaxref:
    def __init__(self, folder: str, *, quantised: bool = False) -> None:
        import jax

        import jaxref
        from benchmarks.models import Q4KM

        jax.config.update("jax_enable_x64", True)
        self.jax, self.jaxref = jax, jaxref
        self.spec, source = jaxref.open(folder)
        self.source = Q4KM(source) if quantised else source
        self.model = jaxref.Model.from_source(self.spec, self.source)
        self.reference = jaxref.Reference(self.spec, self.source)
        self.pure = None

    def score(self, tokens: np.ndarray) -> float:
        return float(self.jaxref.loss(self.model, tokens))

    def evaluate(self, tokens: np.ndarray, *modes: str) -> float:
        """As `jaxref eval` does."""
        from jaxref.evaluation.scoring import window_losses
        from jaxref.running.executor import Executor
        from jaxref.running.options import Options
        from jaxref.running.residence import Residence
        from jaxref.text.windows import Window

        options = Options(tokens.shape[1], arithmetic=self.jaxref.Arithmetic(*modes))
        scored = window_losses(Executor(Residence.of(self.model)), [Window(row, 1) for row in tokens], options)
        return float(np.mean([losses for _, losses in scored]))

    def evaluate_rounded(self, tokens: np.ndarray) -> float:
        return self.evaluate(tokens, "int8", "f16")

    def prompt(self, tokens: np.ndarray) -> float:
        self.reference.reset()
        return float(self.reference.step(tokens[0])[0])

    def steps(self, tokens: np.ndarray) -> float:
        return [float(self.reference.step(token)[0]) for token in tokens[0]][-1]

    def gradient(self, tokens: np.ndarray) -> float:
        return float(np.abs(self.jaxref.grads(self.model, tokens[0])["model.norm.weight"]).sum())

    def pure_gradient(self, tokens: np.ndarray) -> float:
        """Like the peer's, these stay on the device, where `grads` brings them to the host."""
        if self.pure is None:
            gradient = self.jax.grad(lambda wide, model, tokens: self.jaxref.loss(model.with_parameters(wide), tokens))
            self.pure = functools.partial(self.jax.jit(gradient), self.model.parameters(), self.model)
        return float(abs(self.jax.block_until_ready(self.pure(tokens))["norm"]).sum())

    def attention_gradient(self, tokens: np.ndarray) -> float:
        return float(np.abs(self.jaxref.attn_grads(self.model, tokens[0])[0].iln).sum())

    def peak(self) -> int:
        return (self.jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or resident_peak()


class Transformers:
    def __init__(self, folder: str) -> None:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.torch, self.device = torch, "cuda" if torch.cuda.is_available() else "cpu"
        # The grouped kernels for experts do not take float64.
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
        self.model = model.to(self.device).double().eval()

    def use_sdpa(self, tokens: np.ndarray) -> None:
        self.model.set_attn_implementation("sdpa")

    def use_eager(self, tokens: np.ndarray) -> None:
        self.model.set_attn_implementation("eager")

    def _loss(self, tokens: np.ndarray) -> object:
        ids = self.torch.tensor(tokens, device=self.device, dtype=self.torch.long)
        logits = self.model(ids, use_cache=False).logits[:, :-1]
        return (logits.logsumexp(-1) - logits.gather(-1, ids[:, 1:, None])[..., 0]).mean()

    def score(self, tokens: np.ndarray) -> float:
        with self.torch.inference_mode():
            return self._loss(tokens).item()

    def _step(self, tokens: np.ndarray) -> float:
        import transformers

        self.cache = self.cache or transformers.DynamicCache(config=self.model.config)
        with self.torch.inference_mode():
            ids = self.torch.tensor(tokens, device=self.device, dtype=self.torch.long)
            logits = self.model(ids, logits_to_keep=1, use_cache=True, **{self._cache_argument(): self.cache}).logits
            return float(logits[0, -1].cpu().numpy()[0])

    def _cache_argument(self) -> str:
        return "cache" if "cache" in type(self.model).forward.__annotations__ else "past_key_values"

    def prompt(self, tokens: np.ndarray) -> float:
        self.cache = None
        return self._step(tokens)

    def steps(self, tokens: np.ndarray) -> float:
        return [self._step(tokens[:, index : index + 1]) for index in range(tokens.shape[1])][-1]

    def gradient(self, tokens: np.ndarray) -> float:
        self.model.zero_grad()
        self._loss(tokens).backward()
        return self.model.model.norm.weight.grad.abs().sum().item()

    pure_gradient = gradient

    def peak(self) -> int:
        return self.torch.cuda.max_memory_allocated() if self.device == "cuda" else resident_peak()


def main() -> None:
    name, folder = sys.argv[1:]
    contestant = Transformers(folder) if name == "transformers" else Jaxref(folder, quantised=name == "jaxref-q4")
    for line in sys.stdin:
        work, batch, length = line.split()
        tokens = np.random.default_rng(0).integers(0, 49152, (int(batch), int(length)), np.int32)
        start = time.perf_counter()
        value = getattr(contestant, work)(tokens)
        print(
            json.dumps({"seconds": time.perf_counter() - start, "value": value, "peak": contestant.peak()}), flush=True
        )


if __name__ == "__main__":
    main()
