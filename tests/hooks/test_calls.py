import dataclasses

import pytest

import jaxref
from jaxref import RoundingCall, RoutingCall
from tests.cases import assert_close, checkpoint, random_tokens


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (RoundingCall(9, "mixer_in", 0, 0, 0), "has 2 layers"),
        (RoundingCall(0, "mixer", 0, 0, 0), "no site 'mixer'"),
        (RoundingCall(0, "head_in", 0, 0, 0), "no such site"),
        (RoundingCall(0, "key", 0, 0, 2), "no such site"),
        (RoundingCall(0, "expert_hidden.99", 0, 0, 0), "no such site"),
        (RoundingCall(0, "mixer_in", 0, 64, 0), "64 elements"),
        (RoundingCall(0, "mixer_in", 0, 0, 1), "only the words"),
        (RoundingCall(1, "key", 0, 0, 2), "no decisions"),
        (RoundingCall(0, "mixer_in", -1, 0, 0), "whole numbers"),
        (RoutingCall(2, 0), "passes over no expert"),
        (RoutingCall(0, 8), "declared context"),
        (None, "only a RoundingCall or a RoutingCall"),
    ],
    ids=str,
)
def test_a_flip_that_names_no_decision_is_refused(call, reason):
    reference = jaxref.Reference.load(checkpoint("../arithmetic/hybrid_moe_q8_0.gguf")).with_activations("int8")
    with pytest.raises(jaxref.InputError, match=reason):
        reference.with_context(8).flip(call)


def test_a_flip_waits_until_the_run_next_passes_it():
    reference, tokens = jaxref.Reference.load(checkpoint("qwen3_moe")), random_tokens(12)
    plain = reference.step_every(tokens)
    closest = reference.closest_routing()
    reference.reset()
    reference.step(tokens[:6])
    reference.flip_routing(RoutingCall(layer=0, position=2))
    assert_close(reference.step_every(tokens[6:]), plain[6:])
    assert reference.closest_routing() == closest
    assert_close(reference.closest_routing().margin, closest.margin)
    reference.reset()
    assert reference.closest_routing() is None and reference.near_calls() == []
    assert abs(reference.step_every(tokens) - plain).max(axis=1).nonzero()[0][0] == 2


def test_calls_are_frozen_and_named_by_their_place():
    call = RoundingCall(1, "value", 4, 10, 2, margin=1e-4, step=0.03)
    assert call == RoundingCall(layer=1, site="value", position=4, element=10, word=2)
    assert str(call) == "layer 1, value[10] at position 4, word 2: margin 0.0001 of a step of 0.03"
    with pytest.raises(dataclasses.FrozenInstanceError):
        call.layer = 2
