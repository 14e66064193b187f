"""Chooses each row's next token, on the device, and without sorting the vocabulary.

A sample of softmax(logits / temperature) is the largest of logits + temperature * Gumbel noise. A row's noise depends
only on its own seed and on how many tokens it has made, and so not on its batch.
"""

import numbers
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.core import Tracer
from jaxtyping import Bool, Float, Int, UInt32

from jaxref.boundary.tokens import positive
from jaxref.errors import InputError
from jaxref.kernels.precision import largest

Logits = Float[Array, "batch vocab"]
HOTTEST = 1e300  # beyond it the noise overflows
BLOCK = 128  # tokens, whose largest logit stands for them all in a search for the likeliest


class Choice(NamedTuple):
    """`margin` is how far the runner-up's logit would have to rise for it to be chosen instead. -1 is no token."""

    token: Any
    log_prob: Any  # by the model's own softmax, before any penalty, temperature or cut
    margin: Any = None
    runner_up: Any = None


class Chooser(struct.PyTreeNode):
    """How tokens are chosen, and which of them end a row. What is None is not applied."""

    ends: Int[Array, " ends"] | Any  # with -1. An empty array in a loop on a mesh would crash JAX 0.11's compiler
    temperature: Any = None
    top_p: Any = None
    top_k: int | None = struct.field(pytree_node=False, default=None)
    margins: bool = struct.field(pytree_node=False, default=False)
    hooked: bool = struct.field(pytree_node=False, default=False)  # so that a logit of -inf is meant
    repetition_penalty: Any = None
    suppressed: Bool[Array, "2 vocab"] | Any = None  # as a row's first token, and as a later one

    @classmethod
    def of(
        cls, temperature: Any = 0.0, top_k: int | None = None, top_p: Any = 1.0, ends: Collection[int] = ()
    ) -> "Chooser":
        temperature, top_p = _number("temperature", temperature), _number("top_p", top_p)
        if not isinstance(temperature, Tracer) and not 0 <= temperature <= HOTTEST:
            raise InputError(f"temperature must be from 0 to {HOTTEST}, not {temperature}")
        if not isinstance(top_p, Tracer) and not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p}")
        top_k, greedy = (
            None if top_k is None else positive("top_k", top_k),
            cls(np.array([-1, *sorted(ends)], np.int32)),
        )
        if not isinstance(temperature, Tracer) and not temperature:
            return greedy
        cuts = isinstance(top_p, Tracer) or top_p < 1
        return greedy.replace(temperature=temperature, top_k=top_k, top_p=top_p if cuts else None)

    def for_logits(self, dtype: np.dtype) -> "Chooser":
        """With its numbers within the range of the logits' type."""

        def fitted(number: Any) -> Any:
            if isinstance(number, float):
                return dtype.type(min(number, largest(dtype) / 1e3))
            return number.astype(dtype) if number.dtype.kind == "f" else number

        return jax.tree.map(fitted, self)

    def choose(
        self, logits: Logits, seeds: UInt32[Array, "batch 3"], made: Int[Array, " batch"], seen: Array | None
    ) -> Choice:
        """`seen` marks the tokens that each row has had. A row whose logits are not finite gets -1 and NaN."""
        log_total, scores = jax.nn.logsumexp(logits, axis=1), self._penalised(logits, made, seen)
        nucleus = None
        if self.temperature is not None:
            kept = scores if self.top_k is None else _only_likeliest(scores, self.top_k)
            nucleus = None if self.top_p is None else _Nucleus.of(kept, self.temperature, self.top_p)
            scores = kept + self.temperature * _gumbel(seeds, made, logits.shape[1], logits.dtype)
        token, scores = _best(scores, nucleus)
        sound = jnp.isfinite(log_total) & jnp.isfinite(_at(scores, token))
        sound &= self.hooked or (logits > -jnp.inf).all(axis=1)
        if self.temperature is not None:  # a number that was traced could not be refused
            sound &= (self.temperature >= 0) & (self.top_p is None or (self.top_p > 0) & (self.top_p <= 1))
        choice = Choice(jnp.where(sound, token, -1), jnp.where(sound, _at(logits, token) - log_total, jnp.nan))
        if not self.margins:
            return choice
        second, others = _best(jnp.where(is_token(token, logits.shape[1]), -jnp.inf, scores), nucleus)
        margin = _at(scores, token) - _at(others, second)
        return choice._replace(margin=margin, runner_up=jnp.where(margin < jnp.inf, second, -1))

    def _penalised(self, logits: Logits, made: Array, seen: Array | None) -> Logits:
        if seen is not None:
            penalty = self.repetition_penalty
            logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
        if self.suppressed is not None:
            logits = jnp.where(jnp.where(made[:, None] == 0, self.suppressed[0], self.suppressed[1]), -jnp.inf, logits)
        return logits


class _Nucleus(NamedTuple):
    """A token is in it if those that rank before it have less than `top_p` of the probability."""

    logits: Logits
    weights: Logits
    limit: Float[Array, " batch"]

    @classmethod
    def of(cls, logits: Logits, temperature: Array, top_p: Array) -> "_Nucleus":
        below = logits - logits.max(axis=1, keepdims=True)
        weights = jnp.where(below == 0, 1, jnp.exp(below / temperature))  # the temperature may have become 0
        return cls(logits, weights, top_p * weights.sum(axis=1))

    def contenders(self, token: Int[Array, " batch"]) -> tuple[Bool[Array, "batch vocab"], Bool[Array, " batch"]]:
        """The tokens that rank before this one, and whether they leave it outside."""
        own = _at(self.logits, token)[:, None]
        before = (self.logits > own) | ((self.logits == own) & (_ids(self.logits.shape[1]) < token[:, None]))
        mass = jnp.where(before, self.weights, 0).sum(axis=1)
        return before, (mass >= self.limit) & (mass > 0)


def _best(scores: Logits, nucleus: _Nucleus | None) -> tuple[Int[Array, " batch"], Logits]:
    """The best token of the nucleus, and the scores without some of the tokens outside it.

    If the best of all is outside, so is every token that ranks after it. Dropping those leaves few turns to take.
    """
    if nucleus is None:
        return lax.argmax(scores, 1, jnp.int32), scores

    def turn(carry: tuple) -> tuple:
        token = lax.argmax(scores := carry[1], 1, jnp.int32)
        before, outside = nucleus.contenders(token)
        outside &= _at(scores, token) > -jnp.inf
        return token, jnp.where(outside[:, None] & ~before, -jnp.inf, scores), outside

    first = jnp.zeros_like(scores[:, 0], jnp.int32), scores, jnp.ones_like(scores[:, 0], bool)
    return lax.while_loop(lambda carry: carry[2].any(), turn, first)[:2]


def _only_likeliest(logits: Logits, count: int) -> Logits:
    """The others are -inf. Equals rank by lower id. The likeliest lie in the `count` blocks whose best are largest."""
    (batch, vocab), ids = logits.shape, _ids(logits.shape[1])
    if count >= vocab:
        return logits
    if count * BLOCK < vocab:
        blocks = jnp.pad(logits, [(0, 0), (0, -vocab % BLOCK)], constant_values=-jnp.inf).reshape(batch, -1, BLOCK)
        chosen = jnp.sort(lax.top_k(blocks.max(axis=2), count)[1])[..., None]
        values, places = lax.top_k(jnp.take_along_axis(blocks, chosen, axis=1).reshape(batch, -1), count)
        last = _at((chosen * BLOCK + _ids(BLOCK)).reshape(batch, -1), places[:, -1])
    else:
        values, places = lax.top_k(logits, count)
        last = places[:, -1]
    least = values[:, -1:]
    return jnp.where((logits > least) | ((logits == least) & (ids <= last[:, None])), logits, -jnp.inf)


def _gumbel(seeds: Array, made: Array, vocab: int, dtype: np.dtype) -> Logits:
    """The same in either type, up to rounding. The largest values come from the least bits, which float32 keeps."""

    def bits(seed: Array, count: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed[:2], impl="threefry2x32"), seed[2])
        return jax.random.bits(jax.random.fold_in(key, count), (vocab,), jnp.uint32)

    uniform = (jax.vmap(bits)(seeds, made).astype(dtype) + 0.5) / 2.0**32
    return -jnp.log(-jnp.log1p(-jnp.minimum(uniform, 1 - 2.0**-24)))


def is_token(token: Int[Array, " batch"], vocab: int) -> Bool[Array, "batch vocab"]:
    return _ids(vocab) == token[:, None]


def _ids(count: int) -> Array:
    return jnp.arange(count, dtype=jnp.int32)


def _at(values: Array, index: Int[Array, " batch"]) -> Array:
    return jnp.take_along_axis(values, index[:, None], axis=1, mode="clip")[:, 0]


def _number(name: str, value: Any) -> Any:
    if np.ndim(value) or not (isinstance(value, numbers.Real | Array | np.ndarray)):
        raise InputError(f"{name} must be one number, not {value!r}")
    return value * 1.0 if isinstance(value, Tracer) else float(value)
