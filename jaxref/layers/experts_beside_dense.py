"""Experts beside a dense layer: y = norm(dense(norm(x))) + norm(experts(norm(x))), each norm with its own gain."""

from dataclasses import dataclass, replace

from jaxref.layers.declaration import Declarations, Initial, Scope, Site, Use, Vectors, Weight, weight
from jaxref.layers.experts import Experts
from jaxref.layers.feed_forward import FeedForward
from jaxref.layers.norm import BLOCKS_NORM, Norm


@dataclass(frozen=True, kw_only=True)
class ExpertsBesideDense(Experts):
    """The router has a norm of its own too, and each expert a learned scale."""

    dense: FeedForward
    norm: Norm = BLOCKS_NORM

    norms_its_input = True

    def apply(self, x: Vectors, state: None, at: Scope) -> tuple[Vectors, None]:
        dense, _ = self.dense.apply(self.norm(x, "ffn_norm", at), None, at)
        dense = self.norm(dense, "dense_output_norm", at)
        routed_input = self.norm(x, "routed_norm", at)
        routes, weights = self.route(self.norm(x, "router_norm", at) * x.shape[-1] ** -0.5, at)
        routed = self.mix(routed_input, routes, weights * at.weights["route_scales"].astype(x.dtype)[routes], at)
        return dense + self.norm(routed, "routed_output_norm", at), None

    def declare(self, width: int) -> Declarations:
        yield from self.norm.declare("ffn_norm", width, trained=True)
        yield from self.dense.declare(width)
        for role in ("dense_output_norm", "routed_norm", "router_norm"):
            yield from self.norm.declare(role, width)
        yield weight("route_scales", Use.OTHER, Initial(1.0), merits=self.count)
        yield from map(_with_own_call, super().declare(width))
        yield from self.norm.declare("routed_output_norm", width)


def _with_own_call(declared: Weight | Site) -> Weight | Site:
    """The dense layer, the experts and the router each read another vector. Engines do not round the router's."""
    if isinstance(declared, Weight) or declared.call != "ffn_in":
        return declared
    return replace(declared, call="experts_in" if declared.name.startswith("expert_") else None)
