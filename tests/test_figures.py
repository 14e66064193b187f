import math

import pytest

from jaxref.boundary.figures import plus_or_minus


@pytest.mark.parametrize(
    ("value", "error", "shown"),
    [
        (41.2259659, 2.04, "41.2 +- 2.0"),
        (50257.3, 1234.0, "50300 +- 1200"),
        (-1e-9, 0.031, "0.000 +- 0.031"),
        (1.23456789e-12, 3.3e-14, "1.235e-12 +- 3.3e-14"),
        (4.5678e30, 1.2e29, "4.57e+30 +- 1.2e+29"),
        (41.2259659, math.nan, "41.226"),
        (41.2259659, None, "41.226"),
        (0.0, 0.0, "0"),
        (math.inf, math.inf, "inf +- inf"),
    ],
)
def test_a_figure_ends_where_its_error_does(value, error, shown):
    assert plus_or_minus(value, error) == shown
