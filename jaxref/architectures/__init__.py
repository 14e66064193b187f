"""From a config or GGUF metadata to a spec, and the names of its tensors."""

from jaxref.architectures.family import (
    DraftLayers as DraftLayers,
    Family as Family,
    Frame as Frame,
    Media as Media,
    Names as Names,
    Stored as Stored,
)
from jaxref.architectures.rope_settings import read_rope as read_rope
from jaxref.architectures.settings import Settings as Settings
