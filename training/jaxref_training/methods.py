"""What a phase trains, and how that enters a block: a mask, the weights themselves, or low-rank adapters."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
import optax
from jax import Array

from jaxref import lora
from jaxref.layers.declaration import Use, Weight
from jaxref.model import Model, widened, with_values
from jaxref.running.compiling import compiled_with
from jaxref.spec import Spec
from jaxref.weights.matrix import LowRank, Weights
from jaxref_training.settings import BakeSettings

Arrays = dict[str, Any]  # one layer's trained values
Trained = dict[int, Arrays]


def neuron_shapes(spec: Spec, layer: int) -> dict[str, tuple[int, ...]]:
    """A block's sets of neurons, by the prefix of their weights' roles."""
    columns = (weight for weight in spec.weights_of(layer).values() if weight.by_column)
    return {str(weight.neurons): (*weight.shape[:-2], weight.shape[-1]) for weight in columns}


def neuron_count(spec: Spec) -> int:
    return sum(math.prod(shape) for layer in range(spec.layers) for shape in neuron_shapes(spec, layer).values())


@dataclass(frozen=True)
class TrainingMethod(ABC):
    """Hashable, so that it is static under jit."""

    settings: BakeSettings
    phase: ClassVar[str]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.settings.dtype)

    @property
    def steps(self) -> int:
        return getattr(self.settings, f"{self.phase}_steps")

    @abstractmethod
    def rate(self, step: Array) -> Any: ...

    @abstractmethod
    def initial(self, model: Model) -> Trained: ...

    @abstractmethod
    def apply(self, weights: Weights, trained: Arrays) -> Weights:
        """A block's weights as training sees them."""

    @abstractmethod
    def for_skill(self, trained: Arrays) -> Arrays:
        """On the host, under a skill's names."""

    def cost(self, trained: Arrays, step: Array, neurons: int) -> Any:
        """What one layer adds to the loss, in a model of so many `neurons`."""
        return 0.0

    def settle(self, weights: Weights, trained: Arrays) -> Weights:
        """A block's weights as they are scored and exported."""
        return self.apply(weights, trained)

    def settled(self, model: Model, trained: Trained) -> Model:
        blocks = (self.settle(each, trained[at]) if at in trained else each for at, each in enumerate(model.blocks))
        return model.replace(blocks=tuple(blocks))

    def as_skill(self, trained: Trained) -> Trained:
        return {layer: self.for_skill(arrays) for layer, arrays in trained.items()}


class Mask(TrainingMethod):
    """sigmoid(m) multiplies each neuron, and the loss has λ mean(sigmoid(m)). Settled, a neuron is on or off."""

    phase = "mask"

    def rate(self, step: Array) -> Any:
        return self.settings.mask_rate

    def initial(self, model: Model) -> Trained:
        return self.filled(model.spec, self.settings.mask_start)

    def filled(self, spec: Spec, logit: float) -> Trained:
        shapes = (neuron_shapes(spec, layer) for layer in range(spec.layers))
        masks = ({f"{part}mask": np.full(shape, logit, self.dtype) for part, shape in each.items()} for each in shapes)
        return dict(enumerate(masks))

    def apply(self, weights: Weights, trained: Arrays) -> Weights:
        return weights | {scale_role(name): jax.nn.sigmoid(logits) for name, logits in trained.items()}

    def cost(self, trained: Arrays, step: Array, neurons: int) -> Any:
        rises = (step // self.settings.eval_every).astype(self.dtype)
        penalty = self.settings.penalty + self.settings.penalty_increase * rises
        return penalty * sum(jax.nn.sigmoid(logits).sum() for logits in trained.values()) / float(neurons)

    def for_skill(self, trained: Arrays) -> Arrays:
        threshold = self.settings.mask_threshold
        least = math.log(threshold / (1 - threshold)) if threshold else -math.inf
        return {name: np.asarray(logits) > least for name, logits in trained.items()}

    def settle(self, weights: Weights, trained: Arrays) -> Weights:
        return with_skill(weights, self.for_skill(trained), self.dtype)


def fraction_off(found: Trained, spec: Spec) -> float:
    """`found` is under a skill's names."""
    masks = (on for arrays in found.values() for name, on in arrays.items() if name.endswith("mask"))
    return sum(int((~on).sum()) for on in masks) / neuron_count(spec)


def scale_role(mask_name: str) -> str:
    return mask_name.removesuffix("mask") + "neuron_scale"


def with_skill(weights: Weights, arrays: Arrays, dtype: np.dtype) -> Weights:
    """`arrays` are masks and factors under a skill's names."""
    changed = {scale_role(name): on.astype(dtype) for name, on in arrays.items() if name.endswith("mask")}
    for role in (role for role in weights if f"{role}.up" in arrays):
        changed[role] = weights[role].plus(LowRank(arrays[f"{role}.down"], arrays[f"{role}.up"]))
    return weights | changed


class Polish(TrainingMethod):
    """The feed-forward weights of the last layers. Routers stay as they are."""

    phase = "polish"

    def rate(self, step: Array) -> Any:
        highest, step = getattr(self.settings, f"{self.phase}_rate"), step.astype(self.dtype)
        rising = jax.numpy.minimum((step + 1) / (self.settings.warm_up * self.steps + 1), 1)
        return rising * optax.cosine_decay_schedule(highest, self.steps)(step)

    def initial(self, model: Model) -> Trained:
        def wanted(weight: Weight) -> bool:
            if weight.sublayer == "ffn" and weight.use is not Use.GAIN:
                return True
            return self.settings.train_attention and weight.use is not Use.BIAS

        def of(layer: int) -> Arrays:
            roles = (role for role, weight in model.spec.weights_of(layer).items() if weight.trained and wanted(weight))
            return _widen({role: model.blocks[layer][role] for role in roles}, self.dtype)

        return {layer: of(layer) for layer in range(model.spec.layers)[-self.settings.polish_layers :]}

    def apply(self, weights: Weights, trained: Arrays) -> Weights:
        return weights | {role: with_values(weights[role], values) for role, values in trained.items()}

    def for_skill(self, trained: Arrays) -> Arrays:
        return {name: np.asarray(values, np.float32) for name, values in trained.items()}


@compiled_with("dtype")
def _widen(weights: Weights, dtype: np.dtype) -> Arrays:
    return {role: widened(weight, dtype) for role, weight in weights.items()}


class Lora(Polish):
    """W + (alpha / rank) up @ down on every projection. `up` starts at zero, so the first model is the base."""

    def initial(self, model: Model) -> Trained:
        key, layers = jax.random.key(self.settings.seed + (self.phase == "heal")), range(model.spec.layers)
        factors = by_layer(lora.init(model, key, rank=self.settings.lora_rank, dtype=self.dtype))
        return {layer: factors[layer] for layer in layers[-self.settings.polish_layers :] if layer in factors}

    def _scaled(self, trained: Arrays, share: float = 1.0) -> Arrays:
        scale = self.settings.lora_alpha * share / self.settings.lora_rank
        return {name: factor * scale if name.endswith(".up") else factor for name, factor in trained.items()}

    def _kept(self, trained: Arrays) -> Arrays:
        """The last part of the way from the base fits the corpus, at a cost to all other text."""
        weakens = self.settings.weaken and self.settings.recipe == "lora"  # prune does so only as it prunes
        return self._scaled(trained, self.settings.adapter_share if weakens else 1.0)

    def apply(self, weights: Weights, trained: Arrays) -> Weights:
        return with_skill(weights, self._scaled(trained), self.dtype)

    def settle(self, weights: Weights, trained: Arrays) -> Weights:
        return with_skill(weights, self._kept(trained), self.dtype)

    def for_skill(self, trained: Arrays) -> Arrays:
        return super().for_skill(self._kept(trained))


class Heal(Lora):
    """Further adapters, with which a pruned model learns to predict as it did before."""

    phase = "heal"


def by_layer(named: Arrays) -> Trained:
    trained: Trained = {}
    for key, values in named.items():
        layer, name = key.split(".", 1)
        trained.setdefault(int(layer), {})[name] = values
    return trained


def methods_of(settings: BakeSettings) -> list[TrainingMethod]:
    settings = BakeSettings(**settings.binding())  # so that the others compile nothing anew
    kinds = {"mask": (Mask, Polish), "lora": (Lora,), "prune": (Lora, Heal)}[settings.recipe]
    return [kind(settings) for kind in kinds]
