"""`check` on drafts. The engine is jaxref, which hooks make follow a convention, or go wrong."""

import numpy as np
import pytest

import jaxref
from jaxref.errors import InputError, UnsupportedError
from tests.evaluation.tiny import refusal, result
from tests.test_drafting import STORED, TOKENS, model_of

pytestmark = pytest.mark.usefixtures("x64")


def drafted(name, hooks=None):
    """Exact, and then stored as an engine would."""
    return np.asarray(jaxref.draft(model_of(name), [TOKENS], hooks=hooks)[0], np.float32)


def of_target(name, site="logits"):
    model = model_of(name)
    return jaxref.forward(model, jaxref.init_state(model, capacity=16), [TOKENS], capture=site).captured[site]


def checked(name, draft, **options):
    options = {"logits": of_target(name), "cause": False} | options
    return jaxref.check(model_of(name), TOKENS, draft_logits=draft, precision="f32", **options)


@pytest.mark.parametrize(
    ("name", "hooks", "convention"),
    [
        ("qwen3_5", None, "plain"),
        ("qwen3_5", {"drafter.embedding": lambda e: e.at[:, 0].set(0)}, "zeroed_row"),
    ],
)
def test_a_sound_draft_passes_and_its_convention_is_named(name, hooks, convention):
    report = checked(name, drafted(name, hooks))
    assert (report.verdict, report.draft_convention) == ("rounding", convention), str(report)


@pytest.mark.parametrize(("name", "convention"), [("glm4_moe", "extra_row"), ("gemma4", "short_window")])
def test_llama_cpps_drafts_pass_under_its_own_conventions(name, convention):
    """tests/peers/dump_drafts.c made them."""

    def report(draft):
        return jaxref.check(model_of(name), TOKENS, draft_logits=draft, precision="llama.cpp", cause=False)

    draft = np.load(STORED / name / "llama_cpp.npy")
    assert ((found := report(draft)).verdict, found.draft_convention) == ("rounding", convention), str(found)
    draft[5:] *= 1.2
    assert ((found := report(draft)).verdict, found.first_position) == ("fault", 5), str(found)


def test_a_mistake_in_what_the_drafter_is_fed_is_named():
    unnormed = of_target("qwen3_5", "1.out")[:, :-1]
    report = checked("qwen3_5", drafted("qwen3_5", {"drafter.0.input.hidden": lambda _: unnormed}), cause=True)
    assert (report.verdict, report.first_site, report.cause) == ("fault", "drafter.logits", "draft_state"), str(report)


def test_a_fault_in_the_target_is_not_laid_to_the_drafter():
    report = checked("qwen3_5", 1.1 * drafted("qwen3_5"), logits=1.1 * of_target("qwen3_5"))
    assert (report.verdict, report.first_site, report.draft_convention) == ("fault", None, None)
    assert "drafter was not judged" in str(report)


def test_eagle_3s_logits_may_be_of_its_own_tokens_but_must_not_be_misplaced():
    unmapped = np.full((15, 47), -np.inf, np.float32)
    unmapped[:, :20] = (own := drafted("eagle3"))[:, np.isfinite(own[0])]
    assert checked("eagle3", unmapped[:, :20]).verdict == "rounding"
    assert checked("eagle3", unmapped).cause == "draft_vocabulary"


def test_the_command_reads_a_padded_batch_and_finds_the_drafter_itself(tmp_path):
    tokens, mask = np.array([TOKENS, [0, 0, *TOKENS[:-2]]]), np.array([[1] * 16, [0, 0] + [1] * 14])
    draft = np.array([own := drafted("qwen3_5"), np.roll(own, 2, axis=0)])
    np.savez(dump := tmp_path / "dump.npz", tokens=tokens, attention_mask=mask, draft_logits=draft)
    found = result("check", STORED / "qwen3_5", dump, "--precision", "f32")
    assert (found["verdict"], found["draft_convention"]) == ("rounding", "plain")
    assert "give its path" in refusal("check", STORED / "eagle3", dump, "--precision", "f32")


def test_a_draft_that_does_not_fit_is_refused():
    draft = drafted("qwen3_5")
    with pytest.raises(InputError, match="16 tokens make 15"):
        checked("qwen3_5", np.concatenate([draft, draft[:1]]))
    with pytest.raises(InputError, match="without a drafter"):
        jaxref.check(jaxref.load(STORED / "qwen3_5"), TOKENS, draft_logits=draft, precision="f32")
    with pytest.raises(InputError, match="not among those"):
        checked("qwen3_5", None, sites={"drafter.next": draft})
    with pytest.raises(UnsupportedError, match="packed row"):
        checked("qwen3_5", draft, position_ids=np.arange(16) % 8)
