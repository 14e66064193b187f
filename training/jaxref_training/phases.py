"""The training loop: steps, scorings, the choice of the best, and checkpoints."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh

from jaxref.errors import CheckpointError, InputError
from jaxref.model import Model
from jaxref.running.allocator import release_free_pages
from jaxref.running.mesh import on_every_device
from jaxref_training.checkpoints import Checkpoints, History, Phase, Score
from jaxref_training.chunk_file import Chunks
from jaxref_training.corpus import SplitCorpus
from jaxref_training.loss import Losses, batch_of, mean_of, token_losses
from jaxref_training.methods import Mask, TrainingMethod, methods_of, neuron_count
from jaxref_training.progress import Display
from jaxref_training.pruning import pruned, texts_to_fit, weakened, with_changes
from jaxref_training.settings import BakeSettings
from jaxref_training.step import Training, train_step
from jaxref_training.widths import Part


@dataclass(frozen=True)
class Trainer:
    settings: BakeSettings
    corpus: SplitCorpus
    mesh: Mesh | None
    checkpoints: Checkpoints
    show: Display

    def losses(self, model: Model, chunks: Chunks) -> Losses:
        model = on_every_device(model, self.mesh)
        return token_losses(model, chunks, np.dtype(self.settings.dtype), self.mesh, self.settings.batch)

    def score(self, model: Model, step: int = 0, masked: float = 0.0) -> Score:
        mean = mean_of(self.losses(model, self.corpus.held_out))
        return Score(step, mean.value, masked, mean.stderr)

    def prepared(self, base: Model) -> Model:
        """For the mask recipe, the base with every neuron on: it then shares the masked model's programs."""
        mask = Mask(self.settings)
        masked = mask.settled(base, mask.filled(base.spec, math.inf)) if self.settings.recipe == "mask" else base
        return on_every_device(masked, self.mesh)

    def train(self, base: Model, removed: Mapping[Part, int]) -> History:
        """Takes each phase from wherever the last checkpoint left it to its end. `removed` is for pruning."""
        record, model, latest = self.checkpoints.load(), base, None
        for method in methods_of(self.settings):
            if method.phase not in record.phases:
                first = latest._replace(step=0) if latest else self._base_score(base)
                record.phases[method.phase] = Phase([first], first)
            self._finish(method, model, base, record)
            phase = record.phases[method.phase]
            model, latest = on_every_device(method.settled(model, phase.best), self.mesh), phase.chosen
        if self.settings.recipe == "prune" and "prune" not in record.phases:
            self._prune(base, record, removed)
        return record

    def _prune(self, base: Model, record: History, removed: Mapping[Part, int]) -> None:
        """It has no steps, and is saved only once it is whole."""
        self.show("pruning")
        found, dtype = weakened(record.phases["polish"].best, self.settings), np.dtype(self.settings.dtype)
        if removed:
            model = on_every_device(with_changes(base, found, dtype), self.mesh)
            release_free_pages()
            texts = texts_to_fit(base, self.corpus.training, self.settings)
            release_free_pages()
            for layer, arrays in pruned(model, texts, removed, dtype, self.show).items():
                found[layer] = found.get(layer, {}) | arrays
        off = sum(int((~on).sum()) for arrays in found.values() for on in arrays.values() if on.dtype == bool)
        score = self.score(with_changes(base, found, dtype), masked=off / neuron_count(base.spec))
        record.phases["prune"] = Phase([score], score, found)
        self.checkpoints.save(record)

    def _base_score(self, base: Model) -> Score:
        self.show("scoring the base")
        if not math.isfinite((score := self.score(base)).loss):
            raise CheckpointError("the base model's held-out loss is not finite, so there is nothing to train from")
        return score

    def _finish(self, method: TrainingMethod, model: Model, base: Model, record: History) -> None:
        phase = record.phases[method.phase]
        if len(phase.losses) >= method.steps:
            return
        training = on_every_device(record.training or Training.start(method.initial(model)), self.mesh)
        for step in range(len(phase.losses) + 1, method.steps + 1):
            batch = batch_of(self.corpus.batch(record.steps, self.settings), method.dtype, self.mesh)
            training, metrics = train_step(method, self.mesh, model, base, training, batch)
            self._require_finite(metrics, "the loss or its gradient", method, step)
            phase.losses.append(float(metrics.loss))
            record.training = training if step < method.steps else None

            scores = step % self.settings.eval_every == 0 or step == method.steps
            if scores:
                self._score_and_choose(method, model, phase, training)
            if scores or step % self.settings.save_every == 0:
                self._require_finite(training, "a trained value", method, step)
                self.checkpoints.save(record)
            self.show(method.phase, step, method.steps, phase.losses[-1], phase.scores[-1] if scores else None)

    def _score_and_choose(self, method: TrainingMethod, model: Model, phase: Phase, training: Training) -> None:
        trained = jax.device_get(training.trained)
        masked = method.fraction_off(trained) if isinstance(method, Mask) else phase.chosen.masked
        score = self.score(method.settled(model, trained), len(phase.losses), masked)
        self._require_finite(score.loss, "the held-out loss", method, score.step)
        phase.scores.append(score)
        if self._rank(score) < self._rank(phase.chosen):
            phase.chosen, phase.best = score, trained

    def _rank(self, score: Score) -> tuple[float, float]:
        """The lowest loss among the masks that reach the target; while none does, the nearest to it."""
        return max(self.settings.target_sparsity - score.masked, 0.0), score.loss

    def _require_finite(self, values: object, what: str, method: TrainingMethod, step: int) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.device_get(values))):
            raise InputError(
                f"{what} is not finite at step {step} of the {method.phase} phase. {self.checkpoints.whereabouts()} "
                f"Try a lower --{method.phase}-rate, in another folder"
            )
