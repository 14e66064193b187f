"""Every feature on every family. Compiling them all takes too long for CI, so it is left to `make test-matrix`."""

import pytest

from jaxref.architectures.registry import FAMILIES, spec_from_config
from tests.architectures.variants import family_config
from tests.matrix.features import FEATURES

# The cells that CI compiles. A new kind of layer needs one.
IN_CI = [
    ("falcon_h1", "steps"),
    ("kimi_linear", "padding"),
    ("lfm2", "steps"),
    ("qwen4_exp", "streaming"),
    ("deepseek_v4", "padding"),
    ("glm_moe_dsa", "stacking"),
    ("gemma4", "streaming"),
    ("gemma3n", "streaming"),
    ("muse_spark", "streaming"),
    ("phimoe", "streaming"),
]


def _cell(family, feature):
    mark = pytest.mark.thorough if (family, feature) in IN_CI else pytest.mark.matrix
    return pytest.param(family, feature, marks=mark)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("family", "feature"), [_cell(family, feature) for family in FAMILIES for feature in FEATURES])
def test_the_feature_works(family, feature, folder_of, tmp_path, monkeypatch):
    FEATURES[feature](folder_of(family), tmp_path, monkeypatch)


def test_every_family_has_a_config_and_ci_compiles_every_kind_of_layer():
    def kinds(families):
        blocks = (block for family in families for block in spec_from_config(family_config(family)).blocks)
        return {type(part) for block in blocks for each in block.sublayers for part in (each.layer, each.join)}

    assert all(feature in FEATURES for _, feature in IN_CI)
    assert kinds(family for family, _ in IN_CI) == kinds(FAMILIES)
