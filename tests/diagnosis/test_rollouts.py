"""Many sequences at once, of which little is known. The engine is the model with random errors, as in bfloat16."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxref
from jaxref.diagnosis.pooling.evidence import Errors, Fit, stands_out
from jaxref.errors import InputError
from tests.diagnosis.engines import float32_dump, with_weight
from tests.tiny import model_of

PROMPT, TIME, BATCH = 4, 16, 24


def logits_of(model, tokens):
    state = jaxref.init_state(model.spec, batch=len(tokens), capacity=TIME, dtype=np.float32)
    return np.asarray(jaxref.forward(model, state, tokens).logits.astype(jnp.bfloat16), np.float32)


@functools.cache
def rolled(temperature=0.7, top_k=None, top_p=1.0, factor=1.0, batch=BATCH):
    """Its logits are rounded to bfloat16, and so they tie. It keeps every token that ties with the last one kept."""
    model, random = model_of("llama"), np.random.default_rng(0)
    if factor != 1:
        model = with_weight(model, "0.query", lambda weight: weight * factor)
    tokens, values = random.integers(0, model.spec.vocab, (batch, TIME)), []
    for at in range(PROMPT, TIME):
        scores = logits_of(model, tokens)[:, at - 1] / (temperature or 1)
        ranked = -np.sort(-scores)[:, :top_k]
        count = (np.exp(log_softmax(ranked, axis=1)).cumsum(axis=1)[:, :-1] < top_p).sum(axis=1)
        last = ranked[np.arange(batch), count if top_p < 1 else -1]
        scores = log_softmax(np.where(scores >= last[:, None], scores, -np.inf), axis=1)
        tokens[:, at] = (scores + bool(temperature) * random.gumbel(size=scores.shape)).argmax(axis=1)
        values.append(scores[np.arange(batch), tokens[:, at]])
    return tokens, np.stack(values, axis=1)


def checked(tokens, log_probs=None, **stated):
    return jaxref.check(model_of("llama"), tokens, log_probs=log_probs, precision="bf16", cause=False, **stated)


@pytest.mark.parametrize("cut", [{}, {"top_k": 5}, {"top_p": 0.6}, {"top_k": 20, "top_p": 0.8}])
def test_sound_rollouts_pass_and_faulty_ones_fail(cut):
    report = checked(*rolled(**cut), temperature=0.7, **cut)
    assert (report.verdict, report.pool.sequences, report.pool.positions) == ("rounding", BATCH, BATCH * 12)
    assert 0 < report.pool.gap < report.pool.expected_gap
    assert "rounding alone would make" in " ".join(str(report).split())
    assert checked(*rolled(**cut, factor=1.5), temperature=0.7, **cut).verdict == "fault"


def test_the_pool_shows_a_fault_that_no_sequence_shows_alone():
    tokens, values = rolled(factor=1.05)
    report = checked(tokens, values, temperature=0.7)
    assert (report.verdict, report.first_position, report.pool.faulty) == ("fault", None, True)
    assert "of 24 sequences together" in str(report)
    assert checked(tokens[0], values[0], temperature=0.7).verdict != "fault"


@pytest.mark.thorough
def test_many_positions_show_a_wrong_attention_scale_by_its_direction():
    report = checked(*rolled(factor=1.035, batch=56), temperature=0.7)
    assert (report.verdict, report.pool.faulty) == ("fault", False)
    assert report.likely_site == "0.mixer.query"
    assert checked(*rolled(batch=56), temperature=0.7).verdict == "rounding"


@pytest.mark.parametrize("wrong", [-4.0, np.nan])
def test_one_wrong_value_among_many_is_found(wrong):
    tokens, values = map(np.copy, rolled())
    values[7, 5] += wrong
    report = checked(tokens, values, temperature=0.7)
    assert (report.verdict, report.sequence, report.first_position) == ("fault", 7, PROMPT + 4)
    assert checked(tokens, values, temperature=0.7, mask=values == rolled()[1]).verdict == "rounding"


@pytest.mark.parametrize(("divisor", "words"), [(1, "before the temperature"), (0.7, "after the softmax")])
def test_a_misplaced_temperature_is_named(divisor, words):
    tokens, values = rolled(temperature=1)
    report = checked(tokens, values / divisor, temperature=0.7)
    assert (report.verdict, report.mismatch) == ("fault", "temperature")
    assert words in report.explanation


def test_log_probabilities_from_before_the_cut_pass_unless_the_tokens_ignore_it(llama):
    tokens, _ = rolled(top_k=5)
    whole = log_softmax(logits_of(llama, tokens)[:, :-1] / 0.7, axis=-1)
    values = np.take_along_axis(whole, tokens[:, 1:, None], -1)[:, PROMPT - 1 :, 0]
    report = checked(tokens, values, temperature=0.7, top_k=5)
    assert report.verdict == "rounding"
    assert "before top-k" in report.notes[-1]
    assert checked(*rolled(), temperature=0.7, top_k=5).mismatch == "truncation"


def test_padding_and_lists_of_different_lengths_agree():
    (tokens, values), lengths = rolled(), 10 + np.arange(BATCH) % 7
    listed = checked(
        [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)],
        [row[: length - PROMPT].tolist() for row, length in zip(values, lengths, strict=True)],
        temperature=0.7,
    )
    mask = np.arange(TIME) < lengths[:, None]
    tokens, values, mask = np.pad(tokens, [(0, 0), (3, 0)]), values * mask[:, PROMPT:], np.pad(mask, [(0, 0), (3, 0)])
    padded = checked(tokens, values, attention_mask=mask, temperature=0.7)
    assert (listed.verdict, padded.verdict, padded.pool.positions) == ("rounding", "rounding", sum(lengths - PROMPT))
    assert padded.pool.gap == pytest.approx(listed.pool.gap)


def test_rollouts_that_show_nothing_are_inconclusive():
    assert checked(*rolled(top_k=1), temperature=0.7, top_k=1).verdict == "inconclusive"
    tokens, values = map(np.copy, rolled())
    values[3, 2:] = -np.inf
    assert "Sequence 3" in checked(tokens, values, temperature=0.7).unjudged[0]


@pytest.mark.thorough
def test_rollouts_of_a_model_with_a_convolution_run_side_by_side():
    model, tokens = model_of("qwen3_5"), rolled()[0][:4]
    values = np.take_along_axis(log_softmax(logits_of(model, tokens), axis=-1)[:, :-1], tokens[:, 1:, None], -1)
    assert jaxref.check(model, tokens, log_probs=values[..., 0], precision="bf16").verdict == "rounding"


def test_greedy_tokens_alone_pass_or_fail():
    report = checked(rolled(0)[0], greedy_from=PROMPT)
    assert (report.verdict, report.pool.from_tokens, report.judged_positions) == ("rounding", True, BATCH * 12)
    assert report.smallest_fault > checked(*rolled(0)).smallest_fault
    assert "times smaller" in report.notes[-1]
    assert checked(rolled(0, factor=2.0)[0], greedy_from=PROMPT).verdict == "fault"
    assert checked(rolled(0)[0][0], greedy_from=TIME - 2).verdict == "inconclusive"


def test_one_wrong_token_is_found(llama):
    tokens = rolled(0)[0].copy()
    tokens[5, -1] = logits_of(llama, tokens)[5, -2].argmin()
    report = checked(tokens, greedy_from=PROMPT)
    assert (report.verdict, report.mismatch, report.sequence, report.first_position) == ("fault", "greedy", 5, TIME - 2)


def test_a_batch_of_whole_dumps_names_the_faulty_one(llama, clean):
    wrong = float32_dump(with_weight(llama, "1.query", lambda weight: weight * 1.1))
    batch = {name: np.stack([clean[name], wrong[name]], axis=int(name == "layers")) for name in clean}
    report = jaxref.check(llama, **batch, precision="f32", cause=False)
    assert (report.verdict, report.sequence, report.first_layer) == ("fault", 1, 1)


def test_whole_rows_may_be_taken_after_a_temperature(llama, clean):
    for values, verdict in ((clean["logits"] / np.float32(0.7), "rounding"), (clean["logits"], "fault")):
        values = log_softmax(values, axis=-1)
        assert (
            jaxref.check(llama, clean["tokens"], values, temperature=0.7, precision="f32", cause=False).verdict
            == verdict
        )


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"temperature": -1}, "temperature must be 0, or from"),
        ({"temperature": "hot"}, "one finite number"),
        ({"temperature": [1, 1]}, "first axis of temperature has 2"),
        ({"top_k": 1.5}, "top_k must be a whole number"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"greedy_from": 0}, "from 1 to 15"),
        ({"greedy_from": TIME}, "from 1 to 15"),
        ({"mask": np.zeros((BATCH, TIME))}, "sequence 0: no log-probability is left"),
    ],
)
def test_bad_settings_are_refused(stated, message):
    with pytest.raises(InputError, match=message):
        checked(*rolled(), **stated)


def errors_of(multiple, count, seed):
    random, ones = np.random.default_rng(seed), np.ones(count)
    place = {"tokens": random.integers(0, 1 << 20, count), "positions": np.arange(count)}
    ratios = multiple * np.abs(random.standard_t(4, count))
    return Errors(**place, floors=ones, gaps=ratios, expected=ones, ratios=ratios, runs=4, worth=ones)


def test_the_fit_finds_the_multiple_and_blames_only_a_part_that_differs():
    assert Fit.of([errors_of(2, 4000, 0)]).over_floor == pytest.approx(2, rel=0.06)
    assert not any(Fit.of([errors_of(1.3, 30, seed)]).faulty for seed in range(200))
    assert not Fit.of([errors_of(1, 8, 1), *[errors_of(4, 2, 0)] * 50]).faulty  # copies count once
    assert stands_out([errors_of(6, 100, 0)], [errors_of(1, 100, 1)])
    assert not stands_out([errors_of(6, 100, 0)], [errors_of(5, 100, 1)])
