"""A dump from an engine that made a checkpoint's roundings looks faulty to a reference that does not."""

from jaxref.checkpoint.quantised.methods import ROUNDED
from jaxref.hooks.modes import Arithmetic
from jaxref.model import Model
from jaxref.notes import unmade_roundings
from jaxref.running.store import WeightStore


def notes_on_roundings(weights: Model | WeightStore, arithmetic: Arithmetic) -> list[str]:
    return [
        f"The checkpoint asks an engine to round its {ROUNDED[mode]}, and this dump was judged without that. "
        f"If the engine does so, pass --{mode} checkpoint ({mode}='checkpoint')."
        for mode in unmade_roundings(weights, arithmetic)
    ]
