"""What every result must say of the model behind it: what was assumed, and which roundings were left out."""

from jaxref.checkpoint.quantised.methods import ROUNDED, note_on
from jaxref.hooks.modes import Arithmetic
from jaxref.model import Model
from jaxref.running.store import WeightStore
from jaxref.spec import Spec
from jaxref.weights.schemes import Asks


def asks_of(weights: Model | WeightStore) -> list[Asks | None]:
    """For each matrix, the roundings that the checkpoint asks an engine to make."""
    return [
        weights.weights_of(layer)[role].asks if isinstance(weights, Model) else at.asks(weights.source)
        for layer, role, at in weights.layout
        if at.is_matrix
    ]


def unmade_roundings(weights: Model | WeightStore, arithmetic: Arithmetic) -> list[str]:
    """The modes that the checkpoint asks for, and that `arithmetic` does not set to it or to its like."""
    asks = list(filter(None, asks_of(weights)))
    asked = {"activations": any(each.operand for each in asks), "kv": any(each.cache for each in asks)}
    made = [mode for mode in asked if any(word in getattr(arithmetic, mode) for word in ("checkpoint", "fp8", "fp4"))]
    return [mode for mode in asked if asked[mode] and mode not in made]


def assumptions(spec: Spec) -> list[str]:
    """The spec's notes, but for those that depend on a run's arithmetic."""
    return [note for note in spec.notes if note not in map(note_on, ROUNDED)]


def model_notes(weights: Model | WeightStore, arithmetic: Arithmetic) -> list[str]:
    return assumptions(weights.spec) + [note_on(mode) for mode in unmade_roundings(weights, arithmetic)]
