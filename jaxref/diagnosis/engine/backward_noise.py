"""The hooks that put an engine's errors into both passes, and can cut the backward pass at a site."""

import functools
import zlib
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxref.diagnosis.engine.noise import LOST_TERMS, Noise, uniform
from jaxref.diagnosis.precisions import F32_UNIT
from jaxref.hooks.scope import Hook, Scope
from jaxref.hooks.sites import Holds, Site
from jaxref.kernels.delta_rule import CHUNK

CANCELLING = 0.5  # units for each root of a term. It is fitted
TINY = 1e-300
ROW_TERM_UNITS = 6.0  # of float32, in which the term is two sums over a head's channels. It is fitted
MOST_WHOLE_PATTERN = 2048  # tokens. Past this a pattern is too large to hold, and the floor goes without its row terms
UNROUNDED = (Holds.VALUES, Holds.NORMED, Holds.ROUTE_WEIGHTS, Holds.PATTERN, Holds.VARIANCE, Holds.LOGITS)


def in_both_passes(noise: Noise, unit: float, cut: list[bool], shares: Array, vocab: int) -> tuple[Hook, ...]:
    """The hooks for one place. A `unit` of 0 has no noise, `cut` is for each site, and only the head has a `vocab`."""
    both = BothWays(noise, unit, 1.0 - np.array(cut, np.float64))
    if vocab:
        lost = np.random.default_rng(noise.seed).exponential(LOST_TERMS * F32_UNIT * vocab * bool(unit), shares.shape)
        return (both.replace(totals=Totals(lost, shares)),)
    row_terms = RowTerms(unit and max(unit, ROW_TERM_UNITS * F32_UNIT), noise.seed)
    return (both, row_terms) if shares.shape[1] <= MOST_WHOLE_PATTERN else (both,)


class Totals(NamedTuple):
    """The softmax of the loss sums a whole vocabulary in float32, and loses its smallest terms."""

    lost: Float[np.ndarray, "batch time"]  # the share of each token's sum
    shares: Float[Array, "batch time"]  # of the mean loss


class BothWays(Hook):
    """An engine rounds the gradient at a site much as it rounds the value there."""

    noise: Noise
    unit: float  # of the engine's type, or 0 for no noise
    passes: Float[np.ndarray, " sites"]  # 1 where the gradient goes through, and 0 where it is cut
    totals: Totals | None = None  # at the head

    def wants(self, site: Site) -> bool:
        return self.noise.wants(site) or site.holds in UNROUNDED

    def __call__(self, site: Site, value: Array, at: Scope, **context: Any) -> Array:
        noise, number, held = self.noise, list(at.sites).index(site.name), lax.stop_gradient(value)
        if noise.wants(site):
            value += lax.stop_gradient(noise(site, held, at, **context) - held)
        # The gradient of what a matrix reads is a sum over its rows.
        terms = context["weight"].rows if site.holds is Holds.OPERAND else 0
        sizes = jnp.array([self.passes[number], noise.at_site[number], noise.summing, noise.smallest_normal])
        seed = noise.seed + np.uint32(zlib.crc32(site.name.encode()))
        if site.holds is Holds.LOG_DECAY:
            value = _as_running_sum(value, jnp.asarray(self.unit), seed)
        value = _on_the_way_back(terms, value, sizes, seed)
        return _with_short_total(value, self.totals) if site.holds is Holds.LOGITS else value


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _on_the_way_back(terms: int, value: Array, sizes: Array, seed: Array) -> Array:
    return value


def _disturbed(terms: int, saved: tuple[Array, Array], gradient: Array) -> tuple[Array, None, None]:
    (passes, unit, summing, smallest_normal), seed = saved
    return passes * with_errors(gradient, terms, unit, summing, smallest_normal, seed), None, None


_on_the_way_back.defvjp(lambda terms, value, sizes, seed: (value, (sizes, seed)), _disturbed)


@jax.custom_vjp
def _as_running_sum(log_decay: Array, unit: Array, seed: Array) -> Array:
    """A chunked kernel takes a decay's gradient as a running sum of terms that cancel, and that have not decayed."""
    return log_decay


def _cancelled(saved: tuple[Array, Array, Array], gradient: Array) -> tuple[Array, None, None]:
    log_decay, unit, seed = saved
    decays = jnp.exp(2 * log_decay).mean(axis=1, keepdims=True) + TINY
    terms = jnp.sqrt(CHUNK / 2 * (gradient**2).mean(axis=1, keepdims=True) / decays)
    return gradient + jnp.where(gradient == 0, 0, CANCELLING * unit * terms * uniform(log_decay, seed)), None, None


_as_running_sum.defvjp(lambda log_decay, unit, seed: (log_decay, (log_decay, unit, seed)), _cancelled)


@jax.custom_vjp
def _with_short_total(logits: Array, totals: Totals | None) -> Array:
    return logits


def _overstated(totals: Totals, gradient: Array) -> tuple[Array, None]:
    """The gradient is share * (probability - 1) at the target, and share * probability elsewhere."""
    probabilities = gradient + jnp.where(gradient < 0, totals.shares[..., None], 0)
    return gradient + totals.lost[..., None] * probabilities, None


_with_short_total.defvjp(lambda logits, totals: (logits, totals), _overstated)


class RowTerms(Hook):
    """A fused attention takes the softmax's row term, Σ p dp, from its rounded output.

    Where one key has nearly all the weight, the term then fails to cancel. This needs the whole pattern.
    """

    by_tile: ClassVar[bool] = False
    unit: float
    seed: np.uint32

    def wants(self, site: Site) -> bool:
        return site.holds is Holds.PATTERN

    def __call__(self, site: Site, value: Array, at: Scope, **context: Any) -> Array:
        *_, scores = (values for name, values in at.passed.items() if at.sites[name].holds is Holds.SCORES)
        return _with_row_errors(value, scores, jnp.asarray(self.unit), jnp.asarray(self.seed))


@jax.custom_vjp
def _with_row_errors(pattern: Array, scores: Array, unit: Array, seed: Array) -> Array:
    return pattern


def _uncancelled(saved: tuple[Array, Array, Array], gradient: Array) -> tuple[Array, Array, None, None]:
    pattern, unit, seed = saved
    size = jnp.sqrt((pattern * gradient**2).sum(axis=-1, keepdims=True))
    return gradient, pattern * unit * size * uniform(size, seed), None, None


_with_row_errors.defvjp(lambda pattern, scores, unit, seed: (pattern, (pattern, unit, seed)), _uncancelled)


def with_errors(gradient: Array, terms: Any, unit: Any, summing: Any, smallest_normal: Any, seed: Any) -> Array:
    """As an engine would give a sum of so many `terms`. What underflows errs by no more than itself."""
    size = jnp.abs(gradient)
    variance = jnp.minimum(unit * jnp.maximum(size, smallest_normal), 2 * size) ** 2
    if not isinstance(terms, int) or terms:
        variance += summing**2 * terms * (size**2 + jnp.mean(size**2, axis=-1, keepdims=True))
    return gradient + jnp.sqrt(variance) * uniform(gradient, seed)
