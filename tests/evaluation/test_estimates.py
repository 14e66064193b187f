import math

import numpy as np
import pytest

from jaxref.evaluation.estimates import Mean, Quantiles


def mean_of(windows):
    mean = Mean()
    for window in windows:
        mean.add(window)
    return mean


def test_one_window_has_the_standard_error_of_its_tokens():
    values = np.random.default_rng(0).normal(3, 2, 50)
    assert mean_of([values]).stderr == pytest.approx(values.std(ddof=1) / math.sqrt(50))
    assert math.isnan(mean_of([values[:1]]).stderr)


def test_windows_whose_tokens_move_together_have_the_standard_error_of_their_means():
    random = np.random.default_rng(0)
    windows = random.normal(size=(8, 1)) + 0.1 * random.normal(size=(8, 30))
    assert mean_of(windows).value == pytest.approx(windows.mean())
    assert mean_of(windows).stderr == pytest.approx(windows.mean(axis=1).std(ddof=1) / math.sqrt(8))


@pytest.fixture
def quantiles(tmp_path):
    with open(tmp_path / "values", "w+b") as file:
        yield Quantiles(file)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99, 1])
def test_quantiles_are_exact(quantiles, share):
    random = np.random.default_rng(0)
    values = np.r_[random.normal(size=999) * 10.0 ** random.integers(-20, 3, 999), 0, 0, 1, 1, 1 + 2e-16]
    for part in np.array_split(values, 7):
        quantiles.add(part)
    assert quantiles.quantile(share)[0] == pytest.approx(np.quantile(values, share), rel=1e-12, abs=0)


def test_the_median_of_a_normal_sample_has_its_known_error(quantiles):
    quantiles.add(np.random.default_rng(0).normal(size=200_000))
    assert quantiles.quantile(0.5)[1] == pytest.approx(math.sqrt(math.pi / 2 / 200_000), rel=0.15)
