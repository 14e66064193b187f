"""One array against its floor, with errors that are made to order."""

import numpy as np
import pytest

from jaxref.diagnosis.floors.gauge import Gauge

UNIT, RUNS = 2.0**-8, 8


def gradient_and_gauge(tokens_a_neuron, seed):
    """A weight's gradient, whose error comes from rounding each neuron's activation at the tokens where it fires."""
    random = np.random.default_rng(seed)
    fires = random.permuted(np.tile(np.arange(256) < tokens_a_neuron, (1500, 1)), axis=1).T
    from_above, activations = random.normal(size=(300, 256)), random.normal(size=fires.shape) * fires

    def rounded():
        return from_above @ (activations * (1 + UNIT * random.uniform(-1, 1, fires.shape)))

    gauge = Gauge(from_above @ activations, UNIT)
    for _ in range(RUNS):
        gauge.add(rounded())
    return rounded(), gauge


@pytest.mark.parametrize("tokens_a_neuron", [1, 2, 256])
def test_a_column_that_is_a_few_draws_is_no_fault(tokens_a_neuron):
    for seed in range(5):
        given, gauge = gradient_and_gauge(tokens_a_neuron, seed)
        assert "column" not in gauge.finding(given, 1, ["row", "column"]).failed_tests


@pytest.mark.parametrize(("tokens_a_neuron", "units"), [(4, 8), (256, 2)])
def test_a_wrong_column_is_still_found(tokens_a_neuron, units):
    given, gauge = gradient_and_gauge(tokens_a_neuron, 0)
    given[:, 700] *= 1 + units * UNIT
    finding = gauge.finding(given, 1, ["row", "column"])
    (columns,) = finding.extents
    assert "column" in finding.failed_tests and (700, 700) in columns.stretches
