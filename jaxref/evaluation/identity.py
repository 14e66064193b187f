"""Digests by which a folder of records knows its model, wherever that model's files lie."""

import functools
import hashlib
from collections.abc import Mapping
from typing import Any

from jaxref import migrations
from jaxref.corpus.encoder import Encoder
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.opening import spec_at
from jaxref.loading.skill import Fingerprint
from jaxref.running.options import Options
from jaxref.running.provenance import asks_of
from jaxref.spec import identity


class ModelIdentity:
    """Reads every weight."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._tensors = checkpoint, Fingerprint.of(checkpoint).sha256

    def settings(self, encoder: Encoder, options: Options) -> dict[str, Any]:
        """LongRope chooses its factors by a declared window. A config's roundings are in neither spec nor weights."""
        spec, tokenizer = self._checkpoint.spec, encoder.optional_tokenizer
        as_asked = any("checkpoint" in mode for mode in vars(options.arithmetic).values())
        return {
            "model": self._digest(identity(spec)),
            "tokenizer": hashlib.sha256(tokenizer.backend.to_str().encode()).hexdigest() if tokenizer else None,
            "declared_window": options.declared if spec.short_context else None,
            "asked_roundings": hashlib.sha256(repr(asks_of(self._checkpoint)).encode()).hexdigest()
            if as_asked
            else None,
        }

    def is_that_of(self, run: Mapping[str, Any]) -> bool:
        """For a run in an earlier format."""
        spec, origin = self._checkpoint.spec, self._checkpoint.origin
        texts = migrations.released_texts(spec, run, origin.changes(), functools.partial(spec_at, origin.location))
        return any(self._digest(text) == run.get("model") for text in texts)

    def _digest(self, spec: str) -> str:
        digest = hashlib.sha256(f"{spec} {self._tensors}".encode())
        for key, term in self._checkpoint.source.low_rank.items():
            digest.update(repr((key, term.up.shape)).encode() + term.down.tobytes() + term.up.tobytes())
        return digest.hexdigest()
