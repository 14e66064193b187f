"""Which decisions a model makes under given modes, so that a flip can be checked before it is run."""

from collections.abc import Callable

import numpy as np

from jaxref.errors import InputError
from jaxref.hooks.calls import EXPERT_HIDDEN, Call, RoundingCall, RoutingCall, site_number
from jaxref.hooks.modes import Arithmetic
from jaxref.hooks.roundings import CACHE_ROUNDINGS, activation_rounding
from jaxref.spec import Attention, Experts, GatedDelta, LatentAttention, Spec

# The stored type of a weight, from its layer (None for the head's) and its role.
KindOf = Callable[[int | None, str], str]
# For each site, its width and the roles that read it. A site of the cache has no readers.
Sites = dict[str, tuple[int, list[str]]]


def _sites(spec: Spec, layer: int) -> Sites:
    if layer == spec.layers:
        return {"head_in": (spec.width, ["embedding" if spec.head.tied else "head"])}
    block = spec.blocks[layer]
    sites: Sites
    match mixer := block.mixer:
        case Attention():
            extra = ["output_gate"] * bool(mixer.gate) + ["index_query_key"] * bool(mixer.indexer)
            sites = {side: (mixer.key_heads * mixer.head_dim, []) for side in ("key", "value")}
            sites["mixer_in"] = spec.width, ["query", "key", "value", *extra]
            sites["mixer_out"] = mixer.heads * mixer.head_dim, ["output"]
        case LatentAttention():
            sites = {"query_latent": (mixer.query_rank, ["query"])} if mixer.query_rank else {}
            sites["mixer_in"] = spec.width, ["query_down" if mixer.query_rank else "query", "latent"]
            sites |= {"key": (mixer.key_width, []), "mixer_out": (mixer.heads * mixer.value_dim, ["output"])}
        case GatedDelta():
            sites = {"mixer_in": (spec.width, ["query_key_value", "step_size", "beta", "memory_gate"])}
            sites["mixer_out"] = mixer.value_heads * mixer.value_dim, ["memory_output"]
    if not isinstance(layer_spec := block.feed_forward, Experts):
        return sites | {"ffn_in": (spec.width, ["gate", "up"]), "ffn_hidden": (layer_spec.hidden, ["down"])}
    readers = ["router", "expert_gate", "expert_up"] + ["shared_weight"] * layer_spec.shared_gate
    if layer_spec.shared:
        readers += ["shared_gate", "shared_up"]
        sites["shared_hidden"] = layer_spec.shared.hidden, ["shared_down"]
    experts = {
        f"{EXPERT_HIDDEN}.{expert}": (layer_spec.expert.hidden, ["expert_down"]) for expert in range(layer_spec.count)
    }
    return sites | {"ffn_in": (spec.width, readers)} | experts


def check_flip(spec: Spec, kind_of: KindOf, arithmetic: Arithmetic, call: Call) -> None:
    if not isinstance(call, RoundingCall | RoutingCall):
        raise InputError(f"only a RoundingCall or a RoutingCall can be flipped, not {call!r}")

    def refuse(reason: str) -> InputError:
        return InputError(f"cannot flip {call}: {reason}")

    numbers = [call.layer, call.position] + ([call.element, call.word] if isinstance(call, RoundingCall) else [])
    if not all(isinstance(n, int | np.integer) and not isinstance(n, bool) and 0 <= n < 1 << 31 for n in numbers):
        raise refuse("its layer, position, element and word must be whole numbers from 0")
    if call.layer > spec.layers:
        raise refuse(f"the model has {spec.layers} layers")
    if isinstance(call, RoutingCall):
        experts = spec.blocks[call.layer].feed_forward if call.layer < spec.layers else None
        if not isinstance(experts, Experts) or not experts.has_runner_up:
            raise refuse("that layer passes over no expert")
        return

    site_number(call.site)
    if call.site not in (sites := _sites(spec, call.layer)):
        raise refuse("that layer has no such site")
    width, readers = sites[call.site]
    if call.element >= width:
        raise refuse(f"that site has {width} elements")
    layer = None if call.layer == spec.layers else call.layer
    roundings = [activation_rounding(arithmetic.activations, kind_of(layer, role)) for role in readers]
    words = {word for rounding in roundings or [CACHE_ROUNDINGS[arithmetic.kv]] if rounding for word in rounding.words}
    if call.word not in words:
        raise refuse(
            f"under {arithmetic} that site has " + (f"only the words {sorted(words)}" if words else "no decisions")
        )
