"""The shares of a logit. tests/peers holds them to TransformerLens's."""

import re
from dataclasses import dataclass, fields, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxref
from jaxref.layers.attention import Attention
from tests.cases import DATA, assert_close, random_tokens
from tests.circuits.families import FOLDER, every_family, stored_model

pytestmark = pytest.mark.usefixtures("x64")

TARGETS, AGAINST, ROWS = np.array([3, 5]), np.array([7, 2]), np.arange(2)


def tokens_for(model):
    return random_tokens(2, 9) % model.spec.vocab


def run(model, tokens, **options):
    return jaxref.forward(model, jaxref.init_state(model.spec, *tokens.shape), tokens, **options)


def total(shares):
    return sum(np.reshape(share, (2, -1)).sum(axis=1) for share in shares.values())


@pytest.mark.parametrize("family", every_family("gemma3n", "deepseek_v4"))
def test_the_shares_sum_to_the_logit_and_every_layer_with_heads_is_split_by_them(family):
    model = stored_model(family)
    shares = jaxref.attribute(model, tokens := tokens_for(model), TARGETS, AGAINST)
    logits, sites = np.asarray(run(model, tokens).logits)[:, -1], jaxref.sites(model)
    assert_close(total(shares), logits[ROWS, TARGETS] - logits[ROWS, AGAINST])
    updates = [name for name in sites if re.fullmatch(r"\d+\.\w+\.out", name)]
    writers = [heads if (heads := name.removesuffix("out") + "heads") in sites else name for name in updates]
    assert list(shares) == ["embedding", *writers, "biases"]
    assert all(np.abs(shares[name]).min() > 0 for name in writers)
    if not any("bias" in role for role in model.parameters("*")):
        assert not shares["biases"].any()


def test_each_share_is_what_the_part_wrote_read_through_the_final_norm():
    model = stored_model("gpt2")
    tokens, weights = tokens_for(model), {name: np.asarray(each) for name, each in model.parameters("*").items()}
    seen = run(model, tokens, capture=["embedding", "*.heads", "*.ffn.out", "head.norm.variance"]).captured
    rows, epsilon = weights["embedding"][TARGETS], model.spec.head.norm.epsilon
    direction = rows * weights["norm"] / np.sqrt(seen["head.norm.variance"][:, -1:] + epsilon)
    direction -= direction.mean(axis=-1, keepdims=True)

    shares, heads = jaxref.attribute(model, tokens, TARGETS), seen["1.mixer.heads"][:, -1]
    for name in ("embedding", "0.ffn.out"):
        assert_close(shares[name], (seen[name][:, -1] * direction).sum(axis=-1))
    by_head = weights["1.output"].reshape(-1, *heads.shape[1:])
    assert_close(shares["1.mixer.heads"], np.einsum("bhd,whd,bw->bh", heads, by_head, direction))
    added = sum(weights[f"{layer}.output_bias"] for layer in range(model.spec.layers))
    assert_close(shares["biases"], direction @ added + rows @ weights["norm_bias"])


def test_a_padded_row_is_that_row_alone_also_under_jit():
    model, mask = stored_model("gpt2"), np.array([[0, 0, 1, 1, 1, 1, 1, 1, 0], [1] * 9])
    tokens = tokens_for(model)
    alone = jaxref.attribute(model, tokens[0, 2:-1], TARGETS[0])
    shares = jax.jit(lambda *given: jaxref.attribute(model, *given[:2], attention_mask=given[2]))
    for name, share in shares(tokens, TARGETS, mask).items():
        assert_close(share[0], alone[name])
    assert np.isnan(total(shares(tokens, np.array([3, -1]), mask))).tolist() == [False, True]


@pytest.mark.thorough
def test_streamed_weights_give_the_same_shares():
    model, streamed = stored_model("qwen3_moe"), jaxref.Reference.load(FOLDER / "qwen3_moe").with_cache_budget(0)
    shares = (jaxref.attribute(each, tokens_for(model), TARGETS) for each in (streamed, model))
    jax.tree.map(assert_close, *shares)


@pytest.mark.matrix
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-4)])
def test_the_shares_of_a_quantised_file_sum_to_its_logit(dtype, tolerance):
    model = jaxref.load(DATA / "arithmetic" / "hybrid_moe_q8_0.gguf")
    logits = run(model, tokens := tokens_for(model)).logits[ROWS, -1, TARGETS]
    with jax.enable_x64(dtype == np.float64):
        shares = jax.device_get(jaxref.attribute(model, tokens, TARGETS, dtype=dtype))
    assert {share.dtype for share in shares.values()} == {np.dtype(dtype)}
    assert_close(total(shares), logits, tolerance)


@dataclass(frozen=True)
class Bent(Attention):
    def apply(self, x, cache, at):
        y, cache = super().apply(x, cache, at)
        return jnp.tanh(y), cache


def test_a_layer_that_is_not_linear_after_its_heads_is_refused():
    spec, source = jaxref.open(FOLDER / "gpt2")
    bent = Bent(*(getattr(spec.blocks[0].mixer, each.name) for each in fields(Attention)))
    spec = replace(spec, blocks=(spec.blocks[0].changed("mixer", layer=bent), *spec.blocks[1:]))
    with pytest.raises(jaxref.UnsupportedError, match="attribute is not defined for gpt2"):
        jaxref.attribute(model := jaxref.Model.from_source(spec, source), tokens_for(model), TARGETS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": [1, 2, 3]}, "one for each of the 2 rows"),
        ({"targets": 1, "against": [0, 10**6]}, "out of range"),
        ({"targets": " Mary"}, "tokenise text first"),
        ({"targets": 1, "lengths": [9, 0]}, "row 1 has none"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(jaxref.InputError, match=message):
        jaxref.attribute(model := stored_model("gpt2"), tokens_for(model), **options)


def test_roundings_are_refused():
    with pytest.raises(jaxref.UnsupportedError, match="attribute takes no Reference that has roundings"):
        jaxref.attribute(jaxref.Reference.load(FOLDER / "gpt2").with_kv_storage("f16"), [1, 2], 3)
