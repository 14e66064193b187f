"""JSON that any parser reads: a number that is not finite is null."""

import json
import math
from collections.abc import Mapping
from typing import Any


def as_json(content: Mapping[str, Any], indent: int | None = 2) -> str:
    return json.dumps(_finite(content), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
