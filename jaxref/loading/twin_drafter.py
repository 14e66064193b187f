"""From a separate drafter's config to that of a small one, which fits its target's twin."""

import math
import re
from collections.abc import Mapping
from typing import Any

from jaxref.architectures.drafters import eagle3
from jaxref.loading.overrides import Overrides
from jaxref.loading.resizing import Described, flattened
from jaxref.loading.shrinking import TOKEN_KEYS, size_rules

MOST_CLUSTERS = 16


def shrunk_drafter(config: Mapping[str, Any], release: Described, twin: Described) -> dict[str, Any]:
    """Its sizes follow the target's rules, so that what must be equal in the two stays so."""
    entries, width, vocab = dict(flattened(config)), twin.spec.width, twin.spec.vocab
    clusters = math.gcd(vocab, MOST_CLUSTERS)
    rules = {
        r"(target|backbone)_hidden_size": lambda _: width,
        r"hidden_size": lambda own: width if own >= release.spec.width else min(own, width // 2),
        r"draft_vocab_size": lambda own: vocab if own >= release.spec.vocab else vocab // 2,
    }
    rules |= {keys: rule for keys, rule in size_rules(release, vocab).items() if keys not in rules}
    changes: dict[str, Any] = {name: None for name in entries if TOKEN_KEYS.fullmatch(name.rpartition(".")[2])}
    for name, value in entries.items():
        rule = next((rule for keys, rule in rules.items() if re.search(rf"(^|\.)({keys})$", name)), None)
        if rule and type(value) is int and value > 0 and name not in changes:
            changes[name] = rule(value)
    if eagle3.recognises(dict(config)):
        changes |= _for_eagle(entries, changes, twin.spec.layers)
    else:
        changes |= {"backbone_hidden_size": width, "num_centroids": clusters}
        changes |= {"centroid_intermediate_top_k": max(clusters // 4, 1)}
    kept = {key: value for key, value in config.items() if key not in ("auto_map", "quantization_config")}
    return Overrides(changes).applied(kept, "the drafter's config", nested=True)


def _for_eagle(entries: Mapping[str, Any], changes: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """Its heads keep their size, and it reads the last layers that the twin has."""
    within = f"{eagle3.NESTED}." * (eagle3.NESTED in entries)
    heads, key_heads = (f"{within}num_{each}_heads" for each in ("attention", "key_value"))
    size = entries.get(f"{within}head_dim") or entries[f"{within}hidden_size"] // entries[heads]
    named = [name for name, value in entries.items() if name.endswith(eagle3.LAYERS) and value]
    read = list(range(layers - (len(entries[named[0]]) if named else 3), layers))
    own = {f"{within}head_dim": size, key_heads: math.gcd(changes.get(key_heads, 0), changes[heads])}
    return own | dict.fromkeys([eagle3.LAYERS, *named], read)
