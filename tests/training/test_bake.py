import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxref
from jaxref.loading.opening import open_checkpoint
from jaxref.loading.skill import Skill, with_skill
from jaxref.running.executor import Executor
from jaxref_training import bake
from jaxref_training.chunk_file import Chunks
from jaxref_training.loss import mean_of, scored_tokens
from jaxref_training.report import Evaluation
from tests.evaluation import tiny
from tests.training.cases import LLAMA, LORA, MASK, MODELS, files_of, tensors_of

pytestmark = pytest.mark.usefixtures("no_plot")


def test_a_dense_model_gains_in_each_phase_and_its_float32_export_keeps_the_gain(unbroken):
    report = unbroken.report
    assert report["polish"] < report["mask"] < report["base"]
    assert report["written"] == pytest.approx(report["polish"], rel=1e-6)
    assert 0 < report["pruned"] <= report["masked"] and report["masked"] >= MASK["target_sparsity"]
    assert report["improved"] and report["eval"][0]["after"] < report["eval"][0]["before"]


@pytest.mark.thorough
def test_a_hybrid_gains_from_adapters_and_its_export_has_them_merged(corpus, tmp_path):
    # This random model is chaotic, so after only a few steps the seed decides whether it has gained.
    report = bake(MODELS / "qwen3_5", corpus, tmp_path, **LORA | {"polish_steps": 48, "eval_every": 48})
    assert report["polish"] < report["base"] / 2 and report["phases"]["polish"]["chosen_step"] == 48
    assert report["written"] == pytest.approx(report["polish"], rel=1e-6)
    assert (report["mask"], report["masked"], report["pruned"]) == (None, 0, 0)
    base, written = tensors_of(MODELS / "qwen3_5"), tensors_of(tmp_path / "model")
    changed = {name for name in base if not np.array_equal(base[name], written[name])}
    assert changed == {name for name in base if "proj" in name}


@pytest.mark.thorough
def test_a_mixture_of_experts_in_gguf_gains_from_a_mask_for_each_expert(corpus, tmp_path):
    report = bake(MODELS / "qwen3_moe" / "model.gguf", corpus, tmp_path, **MASK | {"polish_steps": 0})
    assert report["mask"] < report["base"]
    assert report["written"] == pytest.approx(report["mask"], rel=1e-12)
    assert (tmp_path / "model" / "model.gguf").is_file()
    assert len(np.unique(Skill.read(tmp_path / "skill").tensors["0.expert_mask"], axis=0)) > 1


def test_the_base_figure_is_that_of_the_first_chunks(unbroken, corpus):
    with jax.enable_x64(True):
        loss = jaxref.loss(jaxref.load(LLAMA), np.load(corpus)[:48].reshape(3, 16))
        assert unbroken.report["base"] == pytest.approx(np.exp(float(loss)), rel=1e-12)


def test_standard_errors_allow_for_the_ties_within_a_chunk(unbroken, corpus):
    with jax.enable_x64(True):
        losses = -np.asarray(jaxref.log_probs(jaxref.load(LLAMA), np.load(corpus)[:48].reshape(3, 16)))
    error = max(each.std(ddof=1) / np.sqrt(each.size) for each in (losses, losses.mean(axis=1)))
    report, (other,) = unbroken.report, unbroken.report["eval"]
    assert report["base_stderr"] == pytest.approx(report["base"] * error, rel=1e-9)
    assert other["ratio"] == pytest.approx(other["after"] / other["before"], rel=1e-12)
    assert report["prune_stderr"] is None and report["answers"] is None


def test_the_verdict_says_how_the_model_did_on_other_text(unbroken):
    (other,) = unbroken.report["eval"]
    errors = np.log(other["ratio"]) / (other["ratio_stderr"] / other["ratio"])
    outcome = "within error of" if abs(errors) < 2 else "better than" if errors < 0 else "worse than"
    moved = f"its perplexity changed by {unbroken.report['other_text']['ratio'] - 1:+.1%}"
    assert unbroken.report["verdict"].endswith(f"{moved}. It is {outcome} the base on {unbroken.other}.")


@pytest.mark.parametrize(
    ("shift", "outcome"),
    [(-0.2, "better than"), (-0.01, "within error of"), (0.01, "within error of"), (0.2, "worse than"), (np.nan, None)],
)
def test_a_change_on_other_text_counts_only_beyond_its_error(shift, outcome):
    before = np.full((4, 16), 3.0)
    after = before + shift + np.resize([0.3, -0.3], before.shape)
    evaluation = Evaluation("other.txt", None, *(SimpleNamespace(losses=list(each)) for each in (before, after)))
    assert evaluation.outcome == outcome


def test_rehearsal_keeps_the_model_near_the_base_and_the_verdict_warns_without_it(corpus, tmp_path):
    hard = LORA | {"polish_steps": 12, "polish_rate": 1e-2, "eval_every": 12}
    free, held = (bake(LLAMA, corpus, tmp_path / str(weight), **hard | {"anchor": weight}) for weight in (0, 4))
    assert free["other_text"]["before"] == held["other_text"]["before"] and held["written"] < held["base"]
    assert free["other_text"]["ratio"] > max(held["other_text"]["ratio"], 1.05)
    assert "at a cost to other text" in free["verdict"]


def test_on_running_text_only_a_share_of_the_adapters_is_scored_and_written(corpus, tmp_path):
    usual, whole = (bake(LLAMA, corpus, tmp_path / str(each), weaken=each, **LORA) for each in (None, False))
    assert whole["written"] < usual["written"] == pytest.approx(usual["polish"], rel=1e-6)
    share, all_of_it = (Skill.read(tmp_path / each / "skill").tensors["0.key.up"] for each in ("None", "False"))
    np.testing.assert_allclose(share, 0.85 * all_of_it, rtol=1e-6)


def test_a_model_in_memory_is_baked_as_its_files_are(corpus, tmp_path):
    with jax.enable_x64(True):
        model = jaxref.load(LLAMA)
        model = model.with_parameters({"1.up": 2 * model.parameters("1.up")["1.up"]})
    jaxref.save(model, tmp_path / "changed")
    held, named = (
        bake(base, corpus, tmp_path / out, **LORA) for base, out in [(model, "a"), (tmp_path / "changed", "b")]
    )
    assert held["phases"] == named["phases"] and held["written"] == named["written"] < held["base"]
    assert files_of(tmp_path / "a" / "model") == files_of(tmp_path / "b" / "model")
    jaxref.open(tmp_path / "changed", skill=tmp_path / "a" / "skill")
    assert str(LLAMA) not in (tmp_path / "a" / "adapter" / "adapter_config.json").read_text()


def test_records_are_learnt_to_their_end_and_the_report_counts_what_generation_gives(tmp_path):
    model, letters = tiny.with_tokenizer(tmp_path / "m"), "abcdefghijklmnopqrstuvwx"
    records = [{"prompt": f"{letter}:", "answer": "no" if letter in "ab" else "yes"} for letter in letters]
    tests = [{"prompt": "y:", "answer": "yes"}, {"prompt": "z:", "answer": "ye"}]
    settings = LORA | {"polish_steps": 30, "polish_rate": 1e-2, "eval_every": 30, "anchor": 0}
    report = bake(model, records, tmp_path / "out", eval=tests, **settings)
    assert report["answers"]["records"] == 3 and report["answers"]["exact_match"] == {"before": 0, "after": 1}
    assert "gets 3 of 3 held-out answers exactly right, and the base 0" in report["verdict"]
    assert report["sample"]["after"] == report["sample"]["expected"] == "yes" != report["sample"]["before"]
    answers = report["eval"][0]["answers"]
    assert (answers["exact_match"]["after"], answers["token_accuracy"]["after"]) == (1 / 2, 6 / 7)
    made = jaxref.generate(tmp_path / "out" / "model", ["y:", "z:"], 4, dtype=np.float32)
    assert made.tokens.tolist() == [[*b"yes", 2]] * 2


def test_the_skill_over_its_base_is_the_written_model(unbroken, corpus):
    checkpoint = with_skill(open_checkpoint(LLAMA), unbroken.out / "skill")
    held_out = Chunks(np.load(corpus)[:48].reshape(3, 16).astype(np.int32), np.tile(np.arange(16) > 0, (3, 1)))
    with jax.enable_x64(True):
        model = jaxref.Model.from_source(checkpoint.spec, checkpoint.source)
        loss = mean_of(scored_tokens(Executor(model), held_out, np.float64).losses).value
    assert np.exp(loss) == pytest.approx(unbroken.report["written"], rel=1e-12)


def test_the_folder_holds_the_report_the_plot_and_one_checkpoint(unbroken):
    out, report = unbroken.out, unbroken.report
    names = {"bake.json", "checkpoints", "curves.png", "model", "report.json", "skill"}
    assert {path.name for path in out.iterdir()} == names
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-8"]
    assert json.loads((out / "report.json").read_text()) == report
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert report["bytes"]["model"] == sum(path.stat().st_size for path in (out / "model").iterdir())


def test_a_bake_that_gains_nothing_says_so_and_writes_the_base(corpus, tmp_path):
    report = bake(LLAMA, corpus, tmp_path, eval=corpus, **MASK | {"mask_steps": 0, "polish_steps": 0})
    assert not report["improved"] and report["verdict"].startswith("Nothing beat the base")
    assert " than the base on " not in report["verdict"]
    assert "No mask reached the target" in report["notes"][0] and "not unseen" in report["notes"][1]
    base, written = tensors_of(LLAMA), tensors_of(tmp_path / "model")
    assert base.keys() == written.keys() and all(np.array_equal(base[name], written[name]) for name in base)
