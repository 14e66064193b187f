"""The errors that jaxref raises on bad input. The commands print them as one message."""


class JaxrefError(Exception):
    """Base class of every refusal."""


class CheckpointError(JaxrefError):
    """A model's files are missing, damaged or inconsistent."""


class UnsupportedError(JaxrefError):
    """The request is well formed, but asks for something that jaxref does not compute."""


class InputError(JaxrefError, ValueError):
    """Tokens, text, shapes or options that cannot be used."""


class CapacityError(InputError):
    """A run outgrew its cache or its declared context."""
