"""A model's first layers, with its embedding and head: their spec, and their tensors."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.checkpoint.safetensors_file import Wanted
from jaxref.checkpoint.source import Source
from jaxref.loading.adapter import NamesOnly
from jaxref.loading.layout import layer_prefix
from jaxref.spec import VISION, Spec, TowerLayer

DRAFT_TENSOR = re.compile(r"((model|language_model)\.)*mtp\.")


class Selection(Source):
    """Some of another source's tensors."""

    def __init__(self, source: Source, names: Collection[str]) -> None:
        self._source, self.tensors = source, {name: source.info(name) for name in names}

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        return self._source.read(name, start, stop)


def before(spec: Spec, layers: int) -> Wanted:
    """Picks, from the names of all the tensors, those that belong to no later layer and to no draft."""

    def picked(names: Collection[str]) -> list[str]:
        numbered = re.compile(re.escape(layer_prefix(spec, NamesOnly(names), 0).removesuffix("0.")) + r"(\d+)\.")
        places = {name: numbered.match(name) for name in names if not DRAFT_TENSOR.match(name)}
        return [name for name, place in places.items() if not place or int(place[1]) < layers]

    return picked


def shortened(spec: Spec, layers: int) -> Spec:
    note = f"only the first {layers} of its {spec.layers} layers were run"
    return replace(spec, blocks=spec.blocks[:layers], towers=(), draft_layers=0, notes=(*spec.notes, note))


def first_layers(weights: Any, layers: int) -> Any:
    """Of a `Checkpoint` or a `Model`."""

    def of_vision(towers: dict[TowerLayer, Any]) -> dict[TowerLayer, Any]:
        return {place: each for place, each in towers.items() if place.tower == VISION}

    layout = replace(weights.layout, blocks=weights.layout.blocks[:layers], towers=of_vision(weights.layout.towers))
    held = (
        {"blocks": weights.blocks[:layers], "towers": of_vision(weights.towers)} if hasattr(weights, "blocks") else {}
    )
    return replace(weights, spec=shortened(weights.spec, layers), layout=layout, **held)
