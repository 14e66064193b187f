"""`position_ids` and `logits="last"` on the pure functions. tests/matrix holds every family to the same."""

import jax
import numpy as np
import pytest

import jaxref
from tests.cases import DATA, assert_close, checkpoint, random_tokens
from tests.packed_rows import ids_of, logits_alone, logits_in_pieces, scores_of, sequences_of
from tests.tiny import model_of

pytestmark = pytest.mark.usefixtures("x64")

LENGTHS = [19, 1, 2, 26]
TOKENS, IDS = random_tokens(48) % 47, ids_of(LENGTHS)


@pytest.fixture(scope="module")
def llama():
    return model_of("llama")


def forward(model, tokens, state=None, **given):
    tokens = np.atleast_2d(tokens)
    return jaxref.forward(model, state or jaxref.init_state(model, len(tokens), 64), tokens, **given)


@pytest.mark.parametrize("family", ["llama4", "deepseek_v32", "kimi_linear", "falcon_h1", "qwen4", "deepseek_v4"])
def test_a_packed_row_equals_its_sequences_alone(family):
    model = jaxref.load(DATA / "families" / family)
    expected = logits_alone(model, TOKENS, LENGTHS, capacity=64)
    assert_close(logits_in_pieces(model, TOKENS, IDS, [10, 21, 33]), expected)


def test_no_token_is_scored_across_a_boundary(llama):
    expected = scores_of(logits_alone(llama, TOKENS, LENGTHS, capacity=64), TOKENS, IDS)
    assert_close(jaxref.log_probs(llama, TOKENS, position_ids=IDS), expected)
    assert_close(jaxref.loss(llama, TOKENS, position_ids=IDS), -expected.sum() / (48 - len(LENGTHS)))
    mask = np.arange(48.0)
    assert_close(jaxref.loss(llama, TOKENS, mask, position_ids=IDS), -expected @ mask[1:] / mask[IDS > 0].sum())
    with pytest.raises(jaxref.InputError, match="count some token"):
        jaxref.loss(llama, TOKENS, IDS == 0, position_ids=IDS)


def test_grads_are_those_of_the_sequences_alone(llama):
    found = jaxref.grads(llama, TOKENS[:45], "*.1.*", position_ids=ids_of([19, 26]))
    first, second = (jaxref.grads(llama, each, "*.1.*") for each in sequences_of(TOKENS[:45], [19, 26]))
    for name, gradient in found.items():
        assert_close(gradient, (18 * first[name] + 25 * second[name]) / 43)


def test_padding_may_lie_anywhere_with_any_position(llama):
    real = np.ones((2, 60), bool)
    real[0, :12] = real[1, 17:23] = real[1, 54:] = False
    tokens, ids = np.zeros((2, 60), int), np.stack([np.full(60, -7), np.zeros(60, int)])
    tokens[real], ids[real] = np.tile(TOKENS, 2), np.tile(IDS, 2)
    expected = logits_alone(llama, TOKENS, LENGTHS, capacity=64)
    out = forward(llama, tokens, attention_mask=real, position_ids=ids)
    assert_close(np.asarray(out.logits)[real], np.tile(expected, (2, 1)))
    assert out.state.sequence_start.tolist() == [22, 22]
    scores = jaxref.log_probs(llama, tokens, attention_mask=real, position_ids=ids)
    assert_close(scores.sum(axis=1), np.full(2, scores_of(expected, TOKENS, IDS).sum()))


def test_a_state_goes_on_from_a_far_position_and_can_be_moved_back():
    model = jaxref.load(DATA / "families" / "gpt2")
    whole, first = (forward(model, TOKENS[:end], position_ids=3 + np.arange(end)) for end in (12, 8))
    assert np.abs(whole.logits - forward(model, TOKENS[:12]).logits).max() > 0.01
    assert_close(forward(model, TOKENS[8:12], first.state).logits, whole.logits[:, 8:])
    packed = forward(model, TOKENS[:12], position_ids=ids_of([5, 7]))

    def from_slot(slot):
        return forward(model, TOKENS[slot:12], packed.state.replace(position=np.array([slot], np.int32))).logits

    assert_close(from_slot(8), packed.logits[:, 8:])
    assert_close(from_slot(0), forward(model, TOKENS[:12]).logits)
    with pytest.raises(jaxref.InputError, match="moved back"):
        from_slot(3)


def test_learned_positions_limit_each_sequence_and_not_the_row():
    model = jaxref.load(DATA / "families" / "gpt2")
    most = model.spec.learned_positions
    tokens, ids = random_tokens(most + 9) % 47, ids_of([most, 9])
    expected = logits_alone(model, tokens, [most, 9], capacity=most)
    state = jaxref.init_state(model, 1, most + 9, context=most)
    assert_close(forward(model, tokens, state, position_ids=ids).logits[0], expected)
    with pytest.raises(jaxref.CapacityError, match="has learned"):
        jaxref.loss(model, tokens, position_ids=ids_of([8, most + 1]))


def test_long_rope_follows_each_sequences_own_length():
    model, lengths = model_of("phi3"), [7, 33, 8]  # the short factors hold for 32
    expected, ids = logits_alone(model, TOKENS, lengths), ids_of(lengths)
    assert_close(jaxref.log_probs(model, TOKENS, position_ids=ids), scores_of(expected, TOKENS, ids))
    first = forward(model, TOKENS[:44], jaxref.init_state(model), position_ids=ids[:44])
    assert_close(np.concatenate([first.logits[0], forward(model, TOKENS[44:], first.state).logits[0]]), expected)
    with pytest.raises(jaxref.CapacityError, match=r"init_state\(context=34\)"):
        forward(model, TOKENS[:30], first.state)


def test_a_cache_that_only_decoding_reads_counts_from_each_sequences_start():
    reference = jaxref.Reference.load(checkpoint("llama")).with_kv_storage("f16+from:9")
    assert_close(forward(reference, TOKENS, position_ids=IDS).logits[0, 22:], forward(reference, TOKENS[22:]).logits[0])


def test_a_declared_context_limits_each_sequence():
    reference = jaxref.Reference.load(checkpoint("llama")).with_context(26)
    loss = jax.jit(lambda ids: jaxref.loss(reference, TOKENS, position_ids=ids))
    assert_close(loss(IDS), jaxref.loss(reference, TOKENS, position_ids=IDS))
    assert np.isnan(loss(ids_of([21, 27])))
    with pytest.raises(jaxref.CapacityError, match="27 tokens exceed"):
        jaxref.loss(reference, TOKENS, position_ids=ids_of([21, 27]))


WRONG = [[0, 1, 3, 4], [0, 1, 1, 2], [2, 3, 2, 3], [-1, 0, 1, 2], [0, 1, 2, 3 + (1 << 32)], (1 << 32) + np.arange(4)]


@pytest.mark.parametrize("ids", [*WRONG, [0, 1, 2], [[0, 1, 2, 3]] * 2, [0.0, 1.0, 2.0, 3.0]], ids=str)
def test_positions_that_cannot_be_followed_are_refused(llama, ids):
    with pytest.raises(jaxref.InputError, match="position_ids"):
        forward(llama, TOKENS[:4], position_ids=ids)


def test_under_jit_they_spoil_their_own_row_only(llama):
    ids = np.array([[0, 1, 0, 1], *WRONG])
    logits = jax.jit(lambda ids: forward(llama, np.tile(TOKENS[:4], (len(ids), 1)), position_ids=ids).logits)(ids)
    assert np.isfinite(logits[0]).all() and np.isnan(logits[1:]).all()


def test_a_later_call_must_go_on_or_start_again(llama):
    state = forward(llama, TOKENS[:4]).state
    assert_close(forward(llama, TOKENS[:4], state, position_ids=range(4)).logits, forward(llama, TOKENS[:4]).logits)
    with pytest.raises(jaxref.InputError, match="has 9, where 4 would go on"):
        forward(llama, TOKENS[:4], state, position_ids=range(9, 13))


@pytest.mark.parametrize("hooks", [None, {"head.in": lambda normed: normed - normed.mean(axis=1, keepdims=True)}])
def test_the_last_logits_are_of_each_rows_last_token(llama, hooks):
    tokens, real = TOKENS[:12].reshape(3, 4), np.array([[0, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]])
    every = forward(llama, tokens, attention_mask=real, hooks=hooks).logits

    def last(real):
        return forward(llama, tokens, attention_mask=real, hooks=hooks, logits="last").logits

    for found in (last(real), jax.jit(last)(real)):
        assert_close(found, np.asarray(every)[[0, 1, 2], [3, 1, 0], None])
    with pytest.raises(jaxref.InputError, match='"all" or "last"'):
        forward(llama, tokens, logits="first")


def test_the_last_logits_cost_no_others():
    model = jaxref.load(DATA / "families" / "qwen3")
    program = str(jax.make_jaxpr(lambda: forward(model, TOKENS[:13], logits="last").logits)())
    assert f"f64[1,1,{model.spec.vocab}]" in program and f"f64[1,16,{model.spec.vocab}]" not in program
