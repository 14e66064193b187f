"""A span's given positions and given embeddings."""

import numpy as np
import pytest

import jaxref
from jaxref.kernels.span import GivenEmbeddings, Span
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from tests.cases import DATA, assert_close, random_tokens

pytestmark = pytest.mark.usefixtures("x64")


def model_of(family):
    return jaxref.load(DATA / "families" / family)


def logits_of(model, tokens, **given):
    executor = Executor(model)
    span = Span.of([tokens % model.spec.vocab], 32).replace(**given)
    return np.asarray(executor.all_logits(executor.run(span, None, Options(32))))[0, : len(tokens)]


def test_rope_sees_given_positions_and_only_their_differences_count():
    model, tokens, slots = model_of("qwen3"), random_tokens(32), np.arange(32, dtype=np.int32)[None]
    assert_close(logits_of(model, tokens, position_ids=slots + 1000), logits_of(model, tokens))
    assert np.abs(logits_of(model, tokens, position_ids=2 * slots) - logits_of(model, tokens))[1:].max() > 1e-3


def test_given_embeddings_stand_for_their_tokens():
    model, tokens, others = model_of("qwen3"), random_tokens(32), random_tokens(32, seed=1)
    vectors, where = model.parameters("embedding")["embedding"][others % model.spec.vocab], np.arange(32) % 3 == 0
    found = logits_of(model, tokens, embeddings=GivenEmbeddings(vectors[None], where[None]))
    assert_close(found, logits_of(model, np.where(where, others, tokens)))


@pytest.mark.parametrize("family", ["qwen4", "deepseek_v4"])
def test_layers_that_group_their_keys_refuse_positions_that_need_not_be_consecutive(family):
    with pytest.raises(jaxref.UnsupportedError, match="groups its keys by slot"):
        logits_of(model_of(family), random_tokens(32), position_ids=np.arange(1, 33, dtype=np.int32)[None])
