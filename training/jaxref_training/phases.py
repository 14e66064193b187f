"""The training loop: steps, scorings, the choice of the best, and checkpoints."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax.sharding import Mesh

from jaxref.corpus.encoder import Encoder
from jaxref.errors import CheckpointError, InputError, JaxrefError
from jaxref.evaluation.answers import exact_match
from jaxref.evaluation.prompts import Expected
from jaxref.model import Model
from jaxref.running.allocator import release_free_pages
from jaxref.running.executor import Executor
from jaxref.running.mesh import on_every_device
from jaxref.running.options import Options
from jaxref_training.checkpoints import Checkpoints, History, Phase, Score
from jaxref_training.chunk_file import ChunkFile, Chunks
from jaxref_training.corpus import SplitCorpus
from jaxref_training.loss import Lesson, Scored, Teacher, mean_of, scored_tokens
from jaxref_training.methods import Heal, Lora, Mask, TrainingMethod, fraction_off, methods_of
from jaxref_training.progress import Display
from jaxref_training.pruning import Sampling, pruned, texts_to_fit, texts_to_heal_on, with_changes
from jaxref_training.sampling import HELD_OUT_TEXTS, as_chunks, own_texts
from jaxref_training.settings import BakeSettings
from jaxref_training.step import Training, train_step
from jaxref_training.widths import Part


@dataclass(frozen=True)
class Trainer:
    settings: BakeSettings
    corpus: SplitCorpus
    encoder: Encoder
    mesh: Mesh | None
    checkpoints: Checkpoints
    record: History
    show: Display

    @property
    def texts(self) -> np.ndarray:
        assert self.record.texts is not None
        return self.record.texts

    @property
    def other_text(self) -> Chunks:
        return as_chunks(self.texts[:HELD_OUT_TEXTS])

    def _executor(self, model: Model) -> Executor:
        return Executor(on_every_device(model, self.mesh), self.mesh)

    def scored(self, model: Model, chunks: Chunks) -> Scored:
        return scored_tokens(self._executor(model), chunks, self.settings.dtype)

    def measured(self, model: Model, chunks: Chunks | ChunkFile) -> Scored:
        """Also with the exact match of any records, unless the logits are not finite."""
        found, records = self.scored(model, chunks[:]), chunks[np.flatnonzero(chunks.is_record)]
        if expected := list(filter(None, map(Expected.of_scored, records.tokens, records.scored))):
            with contextlib.suppress(JaxrefError):
                options = Options(records.tokens.shape[1], np.dtype(self.settings.dtype))
                return found._replace(exact_match=exact_match(self._executor(model), self.encoder, expected, options))
        return found

    def score(self, model: Model, step: int = 0, masked: float = 0.0) -> Score:
        mean = mean_of(self.scored(model, self.corpus.held_out[:]).losses)
        return Score(step, mean.value, masked, mean.stderr)

    def prepared(self, base: Model) -> Model:
        """For the mask recipe, the base with every neuron on: it then shares the masked model's programs."""
        mask = Mask(self.settings)
        masked = mask.settled(base, mask.filled(base.spec, math.inf)) if self.settings.recipe == "mask" else base
        return on_every_device(masked, self.mesh)

    def train(self, base: Model, removed: Mapping[Part, int], sampling: Sampling | None) -> None:
        """Takes each phase from wherever the last checkpoint left it to its end. The last two are for pruning."""
        settings, record, methods = self.settings, self.record, methods_of(self.settings)
        latest = None if record.phases else self._base_score(base)
        if record.texts is None:
            self.show("writing the base's own text")
            steps = sum(each.steps for each in methods if settings.rehearsal and settings.anchor)
            record.texts = own_texts(base, self.encoder.bos, settings, steps)
        model = teacher = base
        for method in methods:
            if isinstance(method, Heal):
                teacher, model = self._prune(base, removed, sampling)
                if not (removed and method.steps):
                    return
                latest = record.phases["prune"].chosen
            if latest and method.phase not in record.phases:
                record.phases[method.phase] = Phase([first := latest._replace(step=0)], first)
            self._finish(method, model, teacher)
            phase = record.phases[method.phase]
            model, latest = on_every_device(method.settled(model, phase.best), self.mesh), phase.chosen

    def _prune(self, base: Model, removed: Mapping[Part, int], sampling: Sampling | None) -> tuple[Model, Model]:
        """Gives the model before and after. Pruning has no steps, and is saved only once it is whole."""
        phases, dtype = self.record.phases, np.dtype(self.settings.dtype)
        found = Lora(replace(self.settings, recipe="lora")).as_skill(phases["polish"].best)  # weakened
        whole = on_every_device(with_changes(base, found, dtype), self.mesh)
        if "prune" not in phases:
            self.show("pruning")
            if removed:
                release_free_pages()
                texts = texts_to_fit(base, self.corpus.training, self.settings, sampling)
                release_free_pages()
                for layer, arrays in pruned(whole, texts, removed, dtype, self.show).items():
                    found[layer] = found.get(layer, {}) | arrays
            score = self.score(with_changes(base, found, dtype), masked=fraction_off(found, base.spec))
            phases["prune"] = Phase([score], score, found)
            self.checkpoints.save(self.record)
        return whole, on_every_device(with_changes(base, phases["prune"].best, dtype), self.mesh)

    def _base_score(self, base: Model) -> Score:
        self.show("scoring the base")
        if not math.isfinite((score := self.score(base)).loss):
            raise CheckpointError("the base model's held-out loss is not finite, so there is nothing to train from")
        return score

    def _lessons(self, teacher: Teacher, healing: Chunks | None) -> list[Lesson]:
        """Rows of the corpus, and as many of the base's texts. Healing only imitates, and on its own texts too."""
        step, batch, anchor = self.record.steps, self.settings.batch, self.settings.anchor
        texts, rows = as_chunks(self.texts[HELD_OUT_TEXTS:]), np.arange(step * batch, (step + 1) * batch)
        on_corpus = (0.0, 1.0) if healing else (1.0, 0.0 if texts else anchor)
        others = [(each, weight) for each, weight in ((healing, 1.0), (texts, anchor)) if each and weight]
        imitated = (teacher.lesson(each[rows % len(each)], 0.0, weight) for each, weight in others)
        return [teacher.lesson(self.corpus.batch(step), *on_corpus), *imitated]

    def _finish(self, method: TrainingMethod, model: Model, imitated: Model) -> None:
        record, phase = self.record, self.record.phases[method.phase]
        if len(phase.losses) >= method.steps:
            return
        teacher, healing = Teacher(imitated, method.dtype, self.mesh), None
        if isinstance(method, Heal):
            self.show("writing text to heal on")
            healing = texts_to_heal_on(imitated, self.corpus.training, self.settings)
        training = on_every_device(record.training or Training.start(method.initial(model)), self.mesh)
        for step in range(len(phase.losses) + 1, method.steps + 1):
            training, metrics = train_step(method, self.mesh, model, training, self._lessons(teacher, healing))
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
        masked = fraction_off(method.as_skill(trained), model.spec) if isinstance(method, Mask) else phase.chosen.masked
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
