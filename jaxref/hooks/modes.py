"""Which roundings a run makes."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from jaxref.errors import InputError


class Activations(StrEnum):
    EXACT = "exact"
    INT8 = "int8"
    INT8_TWO_PASS = "int8_two_pass"
    GGML = "ggml"
    CHECKPOINT = "checkpoint"


class KVStorage(StrEnum):
    EXACT = "exact"
    F16 = "f16"
    BF16 = "bf16"
    Q8_0 = "q8_0"
    CHECKPOINT = "checkpoint"


class StateStorage(StrEnum):
    EXACT = "exact"
    BF16 = "bf16"


Mode = TypeVar("Mode", bound=StrEnum)


def as_mode(modes: type[Mode], value: object, name: str) -> Mode:
    if not isinstance(value, str) or value not in list(modes):
        raise InputError(f"{name} must be one of {', '.join(modes)}; not {value!r}")
    return modes(value)


@dataclass(frozen=True)
class Arithmetic:
    """The roundings of a run. Each mode is an enum member or its string. Hashable, so static under jit."""

    activations: Activations | str = Activations.EXACT
    kv: KVStorage | str = KVStorage.EXACT
    state: StateStorage | str = StateStorage.EXACT

    def __post_init__(self) -> None:
        for name, modes in (("activations", Activations), ("kv", KVStorage), ("state", StateStorage)):
            object.__setattr__(self, name, as_mode(modes, getattr(self, name), name))

    def __repr__(self) -> str:
        return f"Arithmetic(activations='{self.activations}', kv='{self.kv}', state='{self.state}')"


EXACT = Arithmetic()
