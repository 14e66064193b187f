"""How an engine sampled its tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    temperature: float
    top_k: int | None
    top_p: float
