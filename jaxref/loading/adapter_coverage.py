"""Holds an adapter's tensors to its config: what the config asks for must be there, and only that is applied."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from jaxref.architectures.names import UNUSED
from jaxref.errors import CheckpointError, UnsupportedError
from jaxref.loading.layout import Layout
from jaxref.loading.peft_files import Factors
from jaxref.loading.peft_targets import Targets
from jaxref.spec import Spec

EXPERTS = re.compile(r"(.*\.experts)\.")


def stacks_of(spec: Spec) -> tuple[str, str]:
    """The parameters in which transformers holds a layer's experts."""
    is_gated = any("expert_gate" in spec.weights_of(layer) for layer in spec.routers)
    return "gate_up_proj" if is_gated else "up_proj", "down_proj"


def covered(
    spec: Spec, named: Layout, base: Layout, targets: Targets, stored: Mapping[str, Factors], folder: str
) -> set[str]:
    """The tensors whose factors PEFT applies. `named` has transformers' names, and `base` those of the base's file."""
    ends = [named.outer[role].names[0] for role in ("embedding", "head")]
    tied = ends if spec.head.tied and targets.ties_ends else []
    if lacking := sorted({*_required(spec, named, base, targets, stored), *tied} - stored.keys()):
        more = f" and {len(lacking) - 1} more" if lacking[1:] else ""
        raise CheckpointError(f"the adapter {folder} has no factors for {lacking[0]!r}{more}, which its config targets")
    if tied and not _add_the_same(*(stored[name] for name in tied)):
        raise CheckpointError(f"the adapter {folder} sets ensure_weight_tying, but its head and its embedding differ")
    for _, _, at in named:
        if at.transposed and at.names[0].endswith(".weight") and targets.has_parameter(at.names[0]):
            raise UnsupportedError(f"target_parameters names {at.names[0]!r}, which is stored transposed")

    def is_applied(name: str) -> bool:
        is_asked_for = targets.has_module(name.removesuffix(".weight"), is_linear=name not in ends)
        return is_asked_for or name in tied or targets.has_parameter(name) or bool(UNUSED.fullmatch(name))

    applied = set(filter(is_applied, stored))
    idle = sorted(stored.keys() - applied)
    # PEFT rewrites the targets of some mixtures, in ways that differ by version, and may then apply these after all.
    doubtful = [name for name in idle if spec.routers and (targets.is_pattern or EXPERTS.match(name))]
    if unasked := doubtful if applied else idle:
        raise CheckpointError(
            f"the adapter {folder} has factors for {unasked[0]!r}, which its target_modules, exclude_modules or "
            "layers_to_transform leave out"
        )
    return applied


def _required(
    spec: Spec, named: Layout, base: Layout, targets: Targets, stored: Mapping[str, Factors]
) -> Iterator[str]:
    """The tensors that the config targets, of those that transformers surely has under these names."""
    kinds, stacks = set(map(_kind, stored)), stacks_of(spec)
    for layer, role, at in named:
        if not at.is_matrix or at.sharded:
            continue
        if experts := EXPERTS.match(at.names[0]):
            yield from filter(targets.has_parameter, (f"{experts[1]}.{stack}" for stack in stacks))
        own = base.of(layer).get(role, at)
        is_sure = spec.format == "gguf" or at.names[0].split(".")[-2:] == own.names[0].split(".")[-2:]
        # Whether experts and routers are modules depends on the version of transformers, which their like then show.
        is_module = (is_sure and not experts and role != "router") or _kind(at.names[0]) in kinds
        is_linear = layer is not None and (bool(experts) or not at.declared.sliced)
        for name in at.names:
            if not name.endswith(".weight"):
                continue
            as_module = is_module and targets.has_module(name[: -len(".weight")], is_linear)
            if as_module or (not experts and targets.has_parameter(name)):
                yield name


def _kind(name: str) -> str:
    """The same for each layer and each expert."""
    return re.sub(r"\.\d+\.", ".", name)


def _add_the_same(one: Factors, other: Factors) -> bool:
    """Tried on a vector, since each product is as large as the embedding."""
    if (one.up.shape, one.down.shape) != (other.up.shape, other.down.shape):
        return False
    probe = np.random.default_rng(0).normal(size=one.down.shape[-1])
    first, second = (each.up @ (each.down @ probe) for each in (one, other))
    return bool(np.abs(first - second).max() <= 1e-12 * np.abs(first).max())
