"""OLMo 3: OLMo 2 with a window in three layers of four."""

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import olmo2
from jaxref.spec import Spec

BASE = 500000.0


def describe(settings: Settings) -> Spec:
    mixers = olmo2.windowed(settings, BASE)
    if settings.number("rope_theta", BASE) != BASE:
        if not settings.within("rope_parameters").section(parts.SLIDING).get("rope_theta"):
            remedy = f"say what those have with --set rope_parameters.{parts.SLIDING}.rope_theta=VALUE"
            reason = f"transformers does not give it to the sliding layers: {remedy}"
            settings.reading.refuse("rope_theta", settings.unsupported("rope_theta", reason))
        settings.note("rope_theta is not applied to the sliding layers: transformers gives it to the full ones only")
    return olmo2.decoder(settings, "olmo3", mixers)


FAMILY = Family("olmo3", describe, ("olmo3",), defaults=olmo2.DEFAULTS | {"sliding_window": 4096})
