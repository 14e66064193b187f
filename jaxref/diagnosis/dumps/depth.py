"""How many of a model's layers a dump needs, so that the shards of the others can stay where they are."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxref.boundary.tokens import whole_numbers
from jaxref.diagnosis.dumps.batches import LAYOUT, as_dumps, sequences_of
from jaxref.diagnosis.dumps.dump import Dump, by_layer
from jaxref.diagnosis.engine.simulator import Simulator, Stage, Trial
from jaxref.kernels.precision import in_x64
from jaxref.running.executor import Executor
from jaxref.running.watching import named_sites
from jaxref.spec import VISION, Spec

INNER = {"tokens", "layers", "sites", "images", *LAYOUT}  # the arrays of a dump that may stop short of the head
ALIKE = 0.9  # a cosine


def depth_of(spec: Spec, arrays: Mapping[str, Any], opened: Callable[[int], Executor]) -> int | None:
    """None if it is all of them. `arrays` are among the `INNER`, and `opened` gives the model's first layers."""
    tokens, sites, declared = arrays["tokens"], arrays.get("sites", {}), named_sites(spec)
    sites = [name for name in sites if not str(name).startswith(VISION)] if isinstance(sites, Mapping) else [None]
    if not set(sites) <= declared.keys():
        return None
    places = [declared[name][0] for name in sites if name != "embedding"]
    depth = 1 + max((spec.layers if place is None else place for place in places), default=0)
    if "layers" in arrays:
        layers = by_layer(arrays["layers"], one_sequence=len(sequences_of(tokens)) == 1)
        if not depth <= len(layers) <= spec.layers:
            return None
        if len(layers) > depth:
            first, layout = opened(1), {name: arrays[name] for name in LAYOUT if name in arrays}
            if spec.vision:  # only the text's rows tell, and positions change nothing in them
                layout = {"images": {}, "attention_mask": layout.get("attention_mask")}
                tokens = [np.minimum(whole_numbers("tokens", row), spec.vocab - 1) for row in sequences_of(tokens)]
            dump = as_dumps(first.spec, tokens, layers=[layers[0]], **layout)[0]
            depth = len(layers) - _is_embedding(first, dump)
    return depth if depth < spec.layers else None


@in_x64
def _is_embedding(executor: Executor, dump: Dump) -> bool:
    """Whether the dump's only layer points the way of the embedding, more than that of the first block's output."""
    simulator, given = Simulator(executor, dump.origin + len(dump.tokens), dump.origin), dump.layers[0]

    spec = executor.spec
    is_text = dump.tokens[-len(given.array) :] != (min(spec.vision.token, spec.vocab - 1) if spec.vision else -1)

    def cosine(blocks: int) -> float:
        own = simulator.run(Stage(dump.tokens, range(blocks), "stream", given), Trial()).values
        with np.errstate(all="ignore"):
            cosines = (own * given.array).sum(1) / np.linalg.norm(own, axis=1) / np.linalg.norm(given.array, axis=1)
            return np.median(cosines[is_text] if is_text.any() else cosines)

    return bool(given.array.shape[1] == spec.width * spec.streams and (near := cosine(0)) > ALIKE and near > cosine(1))
