"""One prompt on its way through the loop: how far it may go, what it has made, and why it stopped."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from jaxref.errors import CapacityError, JaxrefError
from jaxref.generation.choosing import Choice
from jaxref.spec import Spec
from jaxref.state import require_positions, undeclared_room

LONGEST = 1 << 30  # tokens that a row can count

Stop = Literal["end_token", "max_tokens", "context", "text"]


def room_for(spec: Spec, prompt: int, context: int | None) -> int:
    """How many tokens a row may read in all. Without a `context`, its prompt's length chooses LongRope's factors."""
    limits = (
        context or undeclared_room(spec, prompt),
        spec.learned_positions,
        spec.limit.tokens if spec.limit else LONGEST,
    )
    return min(filter(None, limits))


@dataclass(eq=False)
class Continuation:
    """A prompt, and what has been made after it so far. `number` tells its random draws from those of the others."""

    prompt: np.ndarray
    max_tokens: int
    number: int = 0
    seed: int = 0
    context: int | None = None
    name: str = "the prompt"
    made_before: int = 0  # of the prompt's last tokens, where it goes on from an earlier continuation
    ends_text: Callable[[list[int]], bool] | None = None
    choices: list[Choice] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    stop: Stop | None = None

    @property
    def log_probs(self) -> list[float]:
        return [choice.log_prob for choice in self.choices]

    def most(self, spec: Spec) -> int:
        """The last token chosen is never read, so it needs no room."""
        require_positions(spec, len(self.prompt))
        if len(self.prompt) > (room := room_for(spec, len(self.prompt), self.context)):
            raise CapacityError(f"{self.name} has {len(self.prompt)} tokens, which exceed the context of {room}")
        return min(self.max_tokens, room - len(self.prompt) + 1)

    def take(self, spec: Spec, choices: Iterable[Choice], ends: set[int]) -> None:
        most = self.most(spec)
        for choice in choices:
            require_finite_choice(choice.token, self.name)
            self.choices.append(choice)
            self.tokens.append(choice.token)
            if choice.token in ends:
                self.stop = "end_token"
            elif self.ends_text and self.ends_text(self.tokens):
                self.stop = "text"
            elif len(self.tokens) == most:
                self.stop = "max_tokens" if most == self.max_tokens else "context"
            if self.stop:
                return


def require_finite_choice(token: int, name: str) -> None:
    if token < 0:
        raise JaxrefError(f"the model's logits are not finite after {name}: its weights may hold NaN or infinity")


def require_within_limit(spec: Spec, wanted: int) -> None:
    """A row that stopped where the model changes, in a way that is not computed, did not end by itself."""
    if spec.limit and wanted > spec.limit.tokens:
        require_positions(spec, wanted)
