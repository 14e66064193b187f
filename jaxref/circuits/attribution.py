"""Direct logit attribution.

With every norm's scale and every mix of streams held at its value, a logit is linear in what the layers write. So each
part's share is its value times the logit's slope there, along the paths that go through no other layer.
"""

from collections import OrderedDict
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jaxtyping import Float, Int

from jaxref.boundary.meshes import on_callers_mesh
from jaxref.boundary.tokens import check_range
from jaxref.circuits.runs import Probe, Run, full_name
from jaxref.errors import InputError, UnsupportedError
from jaxref.hooks.patches import Captured
from jaxref.hooks.scope import Record
from jaxref.hooks.sites import Holds, Site
from jaxref.kernels.span import Span
from jaxref.layers.declaration import Declarations, Use, Weight
from jaxref.layers.head import Ends
from jaxref.reference import AnyModel
from jaxref.running import programs
from jaxref.running.programs import Flow, PartOperands
from jaxref.running.rows import as_whole
from jaxref.running.watching import named_sites
from jaxref.spec import MainPlace

PROJECTION = Holds.OPERAND, Holds.PRODUCT
LINEAR = *PROJECTION, Holds.VARIANCE  # the sites of a projection and of a norm
LOGITS = "chosen logits"


@on_callers_mesh("tokens")
def attribute(
    model: AnyModel,
    tokens: Int[Array, "*batch time"] | Any,
    targets: Int[Array, " *batch"] | Any,
    against: Int[Array, " *batch"] | Any = None,
    *,
    lengths: Int[Array, " batch"] | Any = None,
    attention_mask: Any = None,
    dtype: Any = np.float64,
) -> dict[str, Array]:
    """Splits the logit at each row's last token among the parts of the model that write to the stream.

    A part's share is its direct effect: what it wrote, read by the head. Whatever scales it on the way is held at its
    value in this run: each norm's divisor, the weights that mix several streams, and the factor by which a softcap
    shrinks the logit. So the shares sum to the logit.

    Args:
        model: From `jaxref.load`. Or a name, or a `Reference`, which brings its context and budget.
        tokens: Ids, [time] or [batch, time].
        targets: The token whose logit is split: one for all rows, or [batch].
        against: Likewise a token whose logit is subtracted.
        lengths: [batch]: how many of each row's tokens come before its padding.
        attention_mask: In place of `lengths`: 1 at a row's tokens, and 0 at its padding.
        dtype: float64, which needs x64 mode, or float32.

    Returns:
        The shares by their sites' names, in the order of computation. A layer with heads has [batch, heads], as under
        "9.mixer.heads". The "embedding" and any other layer, such as "9.ffn.out", have [batch]. So has "biases", which
        is of those that are added after the heads and in the output head. One sequence has no batch axis.

    Examples:
        >>> shares = jaxref.attribute(model, [[5, 6, 7]], targets=[8], against=[9])
        >>> difference = sum(share.sum() for share in shares.values())
    """
    run = Run.of("attribute", model, tokens, lengths, attention_mask, dtype, exact=False)
    spec, span, sites = run.spec, run.rows.span, named_sites(run.spec)
    chosen = {"targets": targets} if against is None else {"targets": targets, "against": against}
    ids = jnp.stack([_ids(name, each, len(span.tokens), spec.vocab) for name, each in chosen.items()], axis=1)
    signs = np.resize(np.array([1, -1], run.options.dtype)[: len(chosen)], (len(ids), 1, len(chosen)))
    probes: dict[MainPlace, Probe] = {None: _of_ends(spec.ends.declare())}
    of_kind = {block: _of_block(block.declare(spec.width)) for block in set(spec.blocks)}
    probes |= {layer: of_kind[block] for layer, block in enumerate(spec.blocks)}

    last, shares, biases, logits = span.lengths[:, None] - 1, dict[str, Array](), list[Array](), None
    for place, found in run.descend(run.ascend(span), probes, _chosen_logits, last, ids, jnp.asarray(signs)):
        logits = found.values.get(LOGITS, logits)
        biases.append(found.biases)
        for name, slope in found.slopes.items():
            axes = sites[full_name(place, name)][1].axes
            summed = [number for number, (axis, _) in enumerate(axes) if axis not in ("batch", "heads")]
            shares[full_name(place, name)] = (found.values[name] * slope).sum(axis=summed)
    shares = {name: shares[name] for name in sites if name in shares} | {"biases": jnp.stack(biases).sum(axis=0)}
    shares = _if_complete(shares, (logits * signs)[:, 0], spec.family)
    # Under jit, a plain dict would come back with layer 10 before layer 2.
    return OrderedDict((name, share[0] if np.ndim(tokens) == 1 else share) for name, share in shares.items())


def _ids(name: str, given: Any, batch: int, vocab: int) -> Int[Array, " batch"]:
    ids = as_whole(name, given)
    if ids.shape not in ((), (1,), (batch,)):
        raise InputError(f"{name} must be one token, or one for each of the {batch} rows, not of shape {ids.shape}")
    if not isinstance(ids, Tracer):
        check_range(ids.reshape(-1), vocab)
    return jnp.broadcast_to(jnp.asarray(ids).astype(int).clip(-1, vocab).astype(np.int32), (batch,))


def _of_block(declarations: Declarations) -> Probe:
    """A sublayer is split by head if only projections and norms lie between a site of heads and its update."""
    remaining, measured, fixed, biases = list(declarations), list[str](), list[str](), list[str]()
    while remaining:
        end = _index(remaining, Holds.STREAM)
        own, remaining = remaining[:end], remaining[end + 1 :]
        read, update = _index(own, Holds.NORMED), _index(own, Holds.UPDATE)
        sites = [(number, each) for number, each in enumerate(own[:update]) if isinstance(each, Site)]
        source, last = [(number, each) for number, each in sites if each.holds not in LINEAR][-1]
        source = source if "heads" in dict(last.axes) else update
        measured.append(own[source].name)
        fixed += [each.name for at, each in sites if at <= read or (at > source and each.holds is Holds.VARIANCE)]
        biases += _biases(own[source:update])
    return Probe(tuple(measured), (*fixed, *measured), tuple(biases))


def _of_ends(declarations: Declarations) -> Probe:
    """The first site is the embedding, and the others before the normed stream decide how that is scaled and mixed.

    A projection may also carry the stream. It is held only if no later site has the weights that it leads to.
    """
    own = list(declarations)
    sites = [each for each in own[: _index(own, Holds.NORMED)] if isinstance(each, Site)]
    weights = max(number for number, each in enumerate(sites) if each.holds not in LINEAR)
    fixed = tuple(each.name for at, each in enumerate(sites) if at > weights or each.holds not in PROJECTION)
    return Probe(fixed[:1], fixed, tuple(_biases(own)))


def _index(declarations: list[Weight | Site], holds: Holds) -> int:
    return next(number for number, each in enumerate(declarations) if isinstance(each, Site) and each.holds is holds)


def _biases(declarations: Declarations) -> list[str]:
    return [each.name for each in declarations if isinstance(each, Weight) and each.use is Use.BIAS]


def _chosen_logits(ends: Ends, operands: PartOperands, rows: tuple[Flow, Span, Array]) -> tuple[Flow, Record]:
    """[batch, 1, chosen], as multiples of the head's products, whatever curve makes logits of those."""
    (ends, at), ids = programs.scope_of(ends, ends.width, operands, rows[1]), rows[2][:, None]
    normed = ends.normed(rows[0].stream, at)
    vectors = at.weights[ends.head.role].look_up(ids, normed.dtype)
    products = ends.biased((normed[:, :, None] * vectors).sum(axis=-1), ids, at)
    nonzero = lax.stop_gradient(jnp.where(products == 0, np.finfo(products.dtype).eps, products))
    at.record[LOGITS] = Captured(ends.as_logits(products))
    return Flow(products * (ends.as_logits(nonzero) / nonzero), {}), at.record


def _if_complete(shares: dict[str, Any], terms: Float[Array, "batch chosen"], family: str) -> dict[str, Array]:
    """A layer that is not linear where its declaration suggests so would leave some of the logit unexplained."""
    each = jnp.concatenate([share.reshape(len(terms), -1) for share in (*shares.values(), -terms)], axis=1)
    wrong = abs(each.sum(axis=1)) > np.finfo(each.dtype).eps ** 0.5 * abs(each).sum(axis=1)
    if isinstance(wrong, Tracer):
        return {name: jnp.where(wrong, jnp.nan, share.T).T for name, share in shares.items()}
    if wrong.any():
        raise UnsupportedError(f"attribute is not defined for {family}: its logits are no sum of what its layers write")
    return shares
