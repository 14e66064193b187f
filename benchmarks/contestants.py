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

from benchmarks.generating import NEW_TOKENS, SAMPLING, mixed_lengths
from jaxref.running.allocator import allow_tuning


def resident_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Jaxref:
    def __init__(self, folder: str, variant: str) -> None:
        import jax

        import jaxref
        from benchmarks.models import Q4KM

        jax.config.update("jax_enable_x64", True)
        self.jax, self.jaxref = jax, jaxref
        self.spec, source = jaxref.open(folder)
        self.source = Q4KM(source) if variant == "q4" else source
        self.model = jaxref.Model.from_source(self.spec, self.source)
        self.reference = jaxref.Reference(self.spec, self.source)
        self.pure = None

    def score(self, tokens: np.ndarray) -> float:
        return float(self.jaxref.loss(self.model, tokens))

    def score_in_float32(self, tokens: np.ndarray) -> float:
        with self.jax.enable_x64(False):
            return float(self.jaxref.loss(self.model, tokens, dtype=np.float32))

    def every_step(self, tokens: np.ndarray) -> float:
        self.reference.reset()
        return float(self.reference.step_every(tokens[0])[-1, 0])

    def generate(self, tokens: np.ndarray) -> float:
        """As `jaxref generate` does: as many greedy tokens as the prompt has."""
        return int(self.jaxref.generate(self.reference, tokens, tokens.size, stop=()).tokens[0, -1])

    def sample_float64(self, tokens: np.ndarray, dtype: str = "float64") -> float:
        """How many tokens it makes."""
        key = self.jax.random.key(0)
        with self.jax.enable_x64(dtype == "float64"):
            out = self.jaxref.generate(
                self.reference, mixed_lengths(tokens), NEW_TOKENS, **SAMPLING, key=key, stop=(), dtype=dtype
            )
            return int(out.lengths.sum())

    sample_float32 = functools.partialmethod(sample_float64, dtype="float32")

    def evaluate(self, tokens: np.ndarray, *modes: str) -> float:
        """As `jaxref eval` does."""
        from jaxref.corpus.windows import Window
        from jaxref.evaluation.scoring import window_scores
        from jaxref.running.executor import Executor
        from jaxref.running.options import Options

        options = Options(tokens.shape[1], arithmetic=self.jaxref.Arithmetic(*modes))
        scored = window_scores(Executor(self.model), [Window(row, 1) for row in tokens], options)
        return float(np.mean([losses for _, losses, _ in scored]))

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
    def __init__(self, folder: str, variant: str = "") -> None:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.torch, self.device = torch, "cuda" if torch.cuda.is_available() else "cpu"
        # The grouped kernels for experts do not take float64.
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
        self.model = model.to(self.device).double().eval()
        self.compiled, self.logits, self.one_token, self.cache = variant == "compiled", self._logits, self.model, None
        if self.compiled:
            self.logits, self._loss = torch.compile(self._logits), torch.compile(self._loss)
            self.one_token = torch.compile(self.model, mode="reduce-overhead" if self.device == "cuda" else None)

    def use_sdpa(self, tokens: np.ndarray) -> None:
        self.model.set_attn_implementation("sdpa")

    def use_eager(self, tokens: np.ndarray) -> None:
        self.model.set_attn_implementation("eager")

    def _ids(self, tokens: np.ndarray) -> object:
        return self.torch.tensor(tokens, device=self.device, dtype=self.torch.long)

    def _logits(self, ids: object) -> object:
        return self.model(ids, use_cache=False).logits

    def _loss(self, ids: object) -> object:
        logits = self._logits(ids)[:, :-1]
        return (logits.logsumexp(-1) - logits.gather(-1, ids[:, 1:, None])[..., 0]).mean()

    def score(self, tokens: np.ndarray) -> float:
        with self.torch.no_grad():
            return self._loss(self._ids(tokens)).item()

    def score_by_row(self, tokens: np.ndarray) -> float:
        return float(np.mean([self.score(row[None]) for row in tokens]))

    def score_in_float32(self, tokens: np.ndarray) -> float:
        """PyTorch's float32 products are true float32 unless it is told otherwise."""
        self.model.float()
        return self.score(tokens)

    def every_step(self, tokens: np.ndarray) -> float:
        with self.torch.no_grad():
            return float(self.logits(self._ids(tokens)).cpu().numpy()[0, -1, 0])

    def _step(self, tokens: np.ndarray) -> float:
        with self.torch.no_grad():
            model = self.one_token if tokens.size == 1 else self.model
            output = model(self._ids(tokens), logits_to_keep=1, use_cache=True, past_key_values=self.cache)
            self.logits_on_host = output.logits[0, -1].cpu().numpy()
            return float(self.logits_on_host[0])

    def prompt(self, tokens: np.ndarray) -> float:
        """The compiled form needs a cache that stays at one address."""
        import transformers

        if self.compiled:
            self.cache = self.cache or transformers.StaticCache(self.model.config, max_cache_len=2 * tokens.size)
            self.cache.reset()
        else:
            self.cache = transformers.DynamicCache(config=self.model.config)
        return self._step(tokens)

    def generate(self, tokens: np.ndarray) -> float:
        self.prompt(tokens)
        for _ in range(tokens.size - 1):
            self._step(self.logits_on_host.argmax().reshape(1, 1))
        return int(self.logits_on_host.argmax())

    def sample_float64(self, tokens: np.ndarray, dtype: str = "float64") -> float:
        """By its own `generate`, with padding on the left."""
        mask = np.arange(tokens.shape[1])[::-1] < np.array([[len(row)] for row in mixed_lengths(tokens)])
        padded = np.zeros_like(tokens)
        padded[mask] = np.concatenate(mixed_lengths(tokens))
        asked = SAMPLING | {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
        model = self.model.to(getattr(self.torch, dtype))
        return (
            model.generate(self._ids(padded), attention_mask=self._ids(mask), **asked)[:, mask.shape[1] :].cpu().numel()
        )

    sample_float32 = functools.partialmethod(sample_float64, dtype="float32")

    def steps(self, tokens: np.ndarray) -> float:
        return [self._step(tokens[:, index : index + 1]) for index in range(tokens.shape[1])][-1]

    def gradient(self, tokens: np.ndarray) -> float:
        self.model.zero_grad()
        self._loss(self._ids(tokens)).backward()
        return self.model.model.norm.weight.grad.abs().sum().item()

    pure_gradient = gradient

    def peak(self) -> int:
        return self.torch.cuda.max_memory_allocated() if self.device == "cuda" else resident_peak()


def main() -> None:
    name, folder = sys.argv[1:]
    library, _, variant = name.partition("-")
    allow_tuning()  # as the commands do. It takes effect only when jaxref compiles
    contestant = {"transformers": Transformers, "jaxref": Jaxref}[library](folder, variant)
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
