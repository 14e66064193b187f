"""The released names that need the lm-eval extra. tests/release holds all others."""

import pytest

from tests.release import names
from tests.release.stored import RECORDS, each


@pytest.mark.parametrize(("release", "dotted"), [pair for pair in each("names") if names.LM_EVAL in pair[1]])
def test_the_harness_model_takes_the_same_calls(release, dotted):
    current = names.uses(dotted)
    for name, line in RECORDS[release]["names"][dotted].items():
        assert names.serves(line, current[name]), name
