"""A twin keeps the release's vision tower."""

import pytest

import jaxref
from jaxref.architectures.registry import spec_from_config
from jaxref.architectures.vision import TOWERS
from jaxref.loading.byte_tokenizer import byte_vocabulary
from jaxref.loading.twin import write_twin
from jaxref.loading.vision import lay_out_tower
from tests.images.releases import RELEASES


@pytest.mark.parametrize("name", TOWERS)
def test_a_twin_has_each_kind_of_the_towers_layers_and_reads_images_in_the_same_way(name, tmp_path):
    write_twin(tmp_path, RELEASES[name], byte_vocabulary())
    (spec, source), release = jaxref.open(tmp_path), spec_from_config(RELEASES[name]).vision
    lay_out_tower(spec, source)

    def kinds(vision):
        layers = {(type(each), each.mixer.head_dim, each.mixer.window, each.mixer.rope) for each in vision.tower.blocks}
        return layers, vision.rope_axes, vision.sees_ahead, bool(vision.deepstack), vision.tower.ends.patches.pixels

    assert kinds(spec.vision) == kinds(release)
    assert len(spec.vision.tower.blocks) <= 3 and spec.vision.deepstack < spec.layers
    assert jaxref.load_tokenizer(tmp_path).backend.id_to_token(spec.vision.token) == TOWERS[name].tokens["image"][1]
