"""What recurrent layers have in common: a short convolution, and a memory that decays."""

from jax import Array
from jaxtyping import Float

from jaxref.kernels.convolution import causal_convolution
from jaxref.layers.declaration import Declarations, Holds, Initial, Parts, Scope, Use, Vectors, Weight, site, weight

Ring = Float[Array, "batch taps-1 channels"]  # a convolution's last inputs, oldest first
STEP_SIZE_BIAS = Initial(-4.6, 1.0)  # for steps of 0.001 to 0.1, as in Mamba


def convolve(x: Vectors, ring: Ring, at: Scope) -> tuple[Vectors, Ring]:
    taps = at.weights["convolution"]
    convolved, ring = causal_convolution(x, taps, ring, at.span.lengths, depths=at.span.depths)
    if (bias := at.weights.get("convolution_bias")) is not None:
        convolved += bias.astype(x.dtype)
    return at("convolved", convolved, inputs=x, taps=taps), ring


def convolution(channels: int, taps: int, *, bias: bool = False, parts: Parts = ()) -> Declarations:
    yield convolution_taps(channels, taps).given(parts=parts)
    if bias:
        yield weight("convolution_bias", Use.BIAS, channels=channels).given(parts=parts)
    yield site("convolved", "before any activation", Holds.CONVOLVED, channels=channels)


def convolution_taps(channels: int, taps: int) -> Weight:
    return weight("convolution", Use.OTHER, Initial(0.0, taps**-0.5), channels=channels, taps=taps)


def decay_rate(heads: int, *, as_log: bool) -> Weight:
    """A, of about -1 to -16, or the logarithm of -A."""
    return weight("decay_rate", Use.OTHER, Initial(1.5, 0.5) if as_log else Initial(-4.5, 0.5), heads=heads)


def recalling(heads: int, key_dim: int, value_dim: int) -> Declarations:
    yield site("memory", "as the next token finds it", Holds.MEMORY, heads=heads, key_dim=key_dim, value_dim=value_dim)
    yield site("recalled", "what the query reads from the memory", Holds.RECALLED, heads=heads, dim=value_dim)
