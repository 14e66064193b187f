"""A model that has been opened, and whose weights are still in its files."""

import functools
from dataclasses import dataclass, field

from jaxref.checkpoint.source import Source
from jaxref.errors import InputError
from jaxref.loading.constants import with_constants
from jaxref.loading.layout import Layout, lay_out, refuse_surplus
from jaxref.loading.origin import Origin
from jaxref.loading.vision import UnreadTower
from jaxref.spec import Spec


@dataclass(frozen=True)
class Checkpoint:
    spec: Spec
    layout: Layout
    source: Source
    origin: Origin = field(default_factory=Origin)

    @functools.cached_property
    def unread_tower(self) -> UnreadTower | None:
        return UnreadTower(self.spec, self.source) if self.spec.vision else None

    @classmethod
    def of(cls, spec: Spec, source: Source, origin: Origin | None = None) -> "Checkpoint":
        """Checks that `source` holds exactly the tensors that `spec` needs, and finds each weight among them."""
        if not isinstance(spec, Spec) or not isinstance(source, Source):
            found = f"{type(spec).__name__} and {type(source).__name__}"
            raise InputError(f"expected a Spec and a Source, as from jaxref.open or jaxref.MemorySource; got {found}")
        spec, constants = with_constants(spec, source)
        layout = lay_out(spec, source)
        refuse_surplus(spec, source, layout, set(constants))
        return cls(spec, layout, source, origin or Origin())
