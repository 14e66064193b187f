"""`attribute` and `patch` on GPT-2's indirect objects, against TransformerLens in float64."""

import numpy as np
import pytest
import torch
from transformer_lens import TransformerBridge, patching

import jaxref
from benchmarks.circuits import MODEL, preference, task
from tests.cases import assert_close

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture(scope="module")
def lens():
    """Folding the final norm's gain into the head is what its attribution expects. No bias is moved between parts."""
    bridge = TransformerBridge.boot_transformers(MODEL, device="cpu", dtype=torch.float64)
    bridge.enable_compatibility_mode(disable_warnings=True, center_unembed=False, fold_value_biases=False)
    with torch.no_grad():
        yield bridge


def test_the_shares_are_transformer_lenss_and_show_the_name_movers(lens):
    tokens, _, right, wrong = task()
    shares = jaxref.attribute(MODEL, tokens, right, wrong)
    heads = np.concatenate([share for name, share in shares.items() if name.endswith("heads")], axis=1)
    ranked = [divmod(int(head), 12) for head in np.argsort(-heads.mean(axis=0))]
    assert ranked[:3] == [(9, 9), (9, 6), (10, 0)] and ranked[:-3:-1] == [(10, 7), (11, 10)]

    cache = lens.run_with_cache(torch.tensor(tokens))[1]

    def theirs(stack):
        return cache.logit_attrs(stack, torch.tensor(right), torch.tensor(wrong), pos_slice=-1).numpy()

    assert_close(heads, theirs(cache.stack_head_results(pos_slice=-1)).T)
    stack, labels = cache.decompose_resid(pos_slice=-1, return_labels=True)
    parts = dict(zip(labels, theirs(stack), strict=True))
    assert_close(shares["embedding"], parts["embed"] + parts["pos_embed"])
    for layer in range(12):
        assert_close(shares[f"{layer}.ffn.out"], parts[f"{layer}_mlp_out"])


def test_every_patched_head_gives_transformer_lenss_value(lens):
    clean, changed, *answers = (each[:1] for each in task())
    cache, metric, expected = lens.run_with_cache(torch.tensor(clean))[1], preference(*answers), []

    def recorded(logits):
        """TransformerLens returns its sweep in float32."""
        expected.append(float(value := metric(logits)))
        return value

    patching.get_act_patch_attn_head_out_all_pos(lens, torch.tensor(changed), cache, recorded)
    found = jaxref.patch(MODEL, changed, clean, metric, "*.mixer.heads")
    assert_close(np.concatenate(list(found.values())), expected)
