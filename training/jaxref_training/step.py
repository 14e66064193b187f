"""One step of training, as a pure function."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from jaxref.model import Model
from jaxref.running.compiling import compiled_with
from jaxref_training.loss import Lesson, loss_and_gradient
from jaxref_training.methods import Arrays, Trained, TrainingMethod, neuron_count


class Training(NamedTuple):
    """The trained values after `step` steps, with Adam's running means of their gradient and of its square."""

    step: Array
    trained: Trained
    mean: Trained
    square: Trained

    @classmethod
    def start(cls, trained: Trained) -> "Training":
        zeros = jax.tree.map(lambda values: np.zeros(values.shape, values.dtype), trained)
        return cls(jnp.int32(0), trained, zeros, zeros)


class Metrics(NamedTuple):
    loss: Array
    gradient_norm: Array  # before clipping


def train_step(
    method: TrainingMethod, mesh: Mesh | None, model: Model, training: Training, lessons: Sequence[Lesson]
) -> tuple[Training, Metrics]:
    """Adam on the clipped gradient.

    Called as it is, it runs one jitted program a layer. Under `jax.jit`, with `method` and `mesh` static, it is one
    program, which takes far longer to compile.
    """
    loss, gradient = loss_and_gradient(method, mesh, model, training.trained, lessons)
    neurons, squares = neuron_count(model.spec), []
    for layer, values in training.trained.items():
        loss, gradient[layer], square = _with_cost(method, neurons, training.step, values, loss, gradient[layer])
        squares.append(square)
    norm = _root_of_sum(squares)

    after = Training(training.step + 1, {}, {}, {})
    for layer, values in training.trained.items():
        state = optax.ScaleByAdamState(training.step, training.mean[layer], training.square[layer])
        after.trained[layer], state = _adam(method, values, gradient.pop(layer), norm, state)
        after.mean[layer], after.square[layer] = state.mu, state.nu
    return after, Metrics(loss, norm)


@compiled_with("method", "neurons")
def _with_cost(
    method: TrainingMethod, neurons: int, step: Array, values: Arrays, loss: Array, gradient: Arrays
) -> tuple[Array, Arrays, Array]:
    """Adds a layer's own term to the loss and the gradient, and gives that gradient's squared norm."""
    loss, own = jax.value_and_grad(lambda values: loss + method.cost(values, step, neurons))(values)
    gradient = optax.tree.add(gradient, own)
    return loss, gradient, sum(jnp.square(part).sum() for part in gradient.values())  # type: ignore[return-value]


@jax.jit
def _root_of_sum(squares: list[Array]) -> Array:
    return jnp.sqrt(sum(squares))


@compiled_with("method")
def _adam(
    method: TrainingMethod, values: Arrays, gradient: Arrays, norm: Array, state: optax.ScaleByAdamState
) -> tuple[Arrays, optax.ScaleByAdamState]:
    settings, rate = method.settings, method.rate(state.count)
    adam = optax.scale_by_adam(settings.adam_beta1, settings.adam_beta2, settings.adam_epsilon)
    direction, state = adam.update(optax.tree.scale(settings.clip / jnp.maximum(norm, settings.clip), gradient), state)
    return optax.apply_updates(values, optax.tree.scale(-rate, direction)), state
