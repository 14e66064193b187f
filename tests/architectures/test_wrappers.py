"""What wrappers without a computed tower do to plain text, and ropes that are computed only up to a length."""

import jax
import numpy as np
import pytest

import jaxref
from tests.architectures.variants import family_config, random_tensors
from tests.checkpoint.tiny import write_folder


@pytest.fixture
def gemma3n(tmp_path):
    text = family_config("gemma3n")
    config = {"model_type": "gemma3n", "text_config": text, "vision_config": {"vocab_offset": 200}}
    return jaxref.load(write_folder(tmp_path, config, random_tensors(text)))


def test_a_token_that_gemma_3ns_towers_embed_is_refused(gemma3n):
    with pytest.raises(jaxref.UnsupportedError, match="token 200 is embedded by"):
        jaxref.Reference.load(gemma3n).step_every([5, 200, 7])


@pytest.mark.thorough
def test_under_jit_such_a_token_gives_nan(gemma3n, x64):
    scores = jax.jit(jaxref.log_probs)(gemma3n, np.array([[5, 199, 7], [5, 200, 7]]))
    assert np.isfinite(scores[0]).all() and np.isnan(scores[1, 1])


def test_a_dynamic_rope_is_refused_past_the_context_in_which_it_is_the_plain_one(tmp_path):
    config = family_config("internlm3", {"max_position_embeddings": 4})
    folder = write_folder(tmp_path, config, random_tensors(config))
    with pytest.raises(jaxref.UnsupportedError, match=r"past 4 tokens.*--ignore-key rope_scaling\.factor"):
        jaxref.Reference.load(folder).step_every([1, 2, 3, 4, 5])
    assert jaxref.open(folder, ignore_keys=["rope_scaling.factor"])[0].limit is None
