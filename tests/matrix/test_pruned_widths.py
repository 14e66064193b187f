"""What pruning needs of every family, checked with no compilation."""

import numpy as np
import pytest

from jaxref.architectures.registry import FAMILIES
from jaxref.hooks.sites import Holds
from jaxref.loading.layout import lay_out
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.skill import Fingerprint, Skill
from jaxref_training.export import Export
from jaxref_training.methods import neuron_shapes
from jaxref_training.settings import BakeSettings
from jaxref_training.widths import neurons_to_remove, widths_of


@pytest.mark.thorough
@pytest.mark.parametrize("family", FAMILIES)
def test_every_set_of_neurons_has_a_site_and_loses_in_the_export_what_pruning_removes(family, folder_of):
    assert_narrows(open_checkpoint(folder_of(family)))


def assert_narrows(base):
    removed, widths, masks = neurons_to_remove(base, 0.1, 2), widths_of(base.spec), {}
    for (layer, part), width in widths.items():
        read = {site.role for site in base.spec.sites_of(layer).values() if site.holds is Holds.OPERAND}
        assert {role for role, weight in base.spec.weights_of(layer).items() if weight.by_column} <= read
        assert removed[layer, part] >= 0.1 * width
        alive = np.arange(width) >= removed[layer, part]
        masks[f"{layer}.{part}mask"] = np.broadcast_to(alive, neuron_shapes(base.spec, layer)[part])
    export = Export(base, Skill(Fingerprint.of(base), masks), BakeSettings.of({"recipe": "prune"}))
    assert widths_of(export.spec) == {part: width - removed[part] for part, width in widths.items()}
    assert len(lay_out(export.spec, export).blocks) == base.spec.layers  # which holds each tensor to its shape
