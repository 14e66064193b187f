"""The arithmetic cases: logits, states and near calls, however the tokens are split."""

import numpy as np
import pytest

import jaxref
from tests.cases import assert_close, cases_of, expected_of, for_each

pytestmark = pytest.mark.optimised

SPLITS = {"whole": [], "singly": range(1, 40), "cut": [17, 18]}


def reference_of(case):
    reference = jaxref.Reference.load(case["checkpoint"])
    reference = (
        reference.with_activations(case["activations"]).with_kv_storage(case["kv"]).with_state_storage(case["state"])
    )
    if flip := dict(case["flip"] or {}):
        reference.flip({"rounding": jaxref.RoundingCall, "routing": jaxref.RoutingCall}[flip.pop("kind")](**flip))
    return reference


def assert_near_calls(reference, expected, tolerance):
    calls = list(reference.near_calls())
    for field, absent in {"layer": 0, "site": "", "position": 0, "element": -1, "word": -1}.items():
        assert [getattr(call, field, absent) for call in calls] == expected[f"near/{field}"].tolist()
    for field in ("margin", "step", "score"):
        assert_close([getattr(call, field, 0.0) for call in calls], expected[f"near/{field}"], tolerance)
    if (closest := reference.closest_routing()) is None:
        assert "closest_routing" not in expected
    else:
        assert_close(
            [closest.layer, closest.position, closest.margin, closest.score], expected["closest_routing"], tolerance
        )


@for_each(cases_of("arithmetic"), usual=("f16_cache_flip",))
def test_case_is_met_however_the_tokens_are_split(case):
    expected, tolerance, reference = expected_of(case), case["tolerance"], reference_of(case)
    states = {
        "keys": lambda layer: reference.cached(layer)[0],
        "values": lambda layer: reference.cached(layer)[1],
        "memory": reference.memory,
        "conv": reference.conv,
    }
    for name, cuts in SPLITS.items():
        reference.reset()
        logits = []
        for piece in np.split(expected["tokens"], cuts):
            logits.append(reference.step_every(piece))
            if name == "cut" and len(piece) > 1:
                reference.near_calls()  # asking on the way must not change the list
        assert_close(np.concatenate(logits), expected["logits"], tolerance)
        for key, values in expected.items():
            kind, _, layer = key.partition("/")
            if kind in states:
                assert_close(states[kind](int(layer)), values, tolerance)
        assert_near_calls(reference, expected, tolerance)
