"""What a refusal of a `model_type` says, and that its advice works."""

import pytest

import jaxref
from jaxref.architectures.registry import spec_from_config
from tests.architectures.variants import family_config
from tests.checkpoint.tiny import ABSENT, altered_folder
from tests.evaluation.tiny import refusal, result


def refused(config):
    with pytest.raises(jaxref.UnsupportedError) as caught:
        spec_from_config(config)
    return str(caught.value)


@pytest.mark.parametrize("family", ["llama", "ernie4_5_moe", "laguna", "stablelm", "nemotron_h", "gemma3n"])
def test_a_renamed_family_is_its_own_nearest(family):
    config = family_config(family)
    words = refused(config | {"model_type": "unheard_of", "warp": 2})
    assert f"nearest family is {config['model_type']}, which does not read 'warp'." in words


def test_among_families_that_read_everything_a_kindred_name_decides():
    words = refused(family_config("qwen3", {"model_type": "qwen3_guard"}))
    assert "nearest family is qwen3, which reads all its keys" in words


def test_where_no_family_can_read_it_the_refusal_says_what_stops_the_nearest():
    words = refused(family_config("llama", {"model_type": "unheard_of", "hidden_size": ABSENT, "n_embed": 64}))
    assert "nearest family is" in words and ("hidden_size is missing" in words or "n_embed" in words)


def test_a_wrapper_is_judged_by_its_text_model():
    words = refused({"model_type": "unheard_of", "text_config": family_config("llama"), "image_grid": 3})
    assert "does not read 'image_grid'" in words and "--set text_config.model_type=llama" in words


def test_the_advice_opens_the_model(tmp_path):
    folder = altered_folder(tmp_path, "llama", {"model_type": "unheard_of"})
    assert "--set model_type=llama" in refusal("inspect", folder)
    assert result("inspect", folder, "--set", "model_type=llama")["family"] == "llama"
