"""`check_grads`, and `jaxref check` on gradients, with float64 gradients rounded to float32 as the engine's."""

import functools
import json

import numpy as np
import pytest

import jaxref
from tests.cases import checkpoint, flowing, random_tokens
from tests.evaluation.tiny import run
from tests.tiny import model_of

TOKENS, MASK = random_tokens(16), np.arange(16) >= 4
EMBEDDING, ATTENTION = "model.embed_tokens.weight", ["*.self_attn.?_proj.weight", "*layernorm.weight"]


@functools.cache
def sound():
    grads = jaxref.grads(model_of("llama"), TOKENS, [*ATTENTION, EMBEDDING], mask=MASK)
    return {name: gradient.astype(np.float32) for name, gradient in grads.items()}


def checked(grads, **options):
    return jaxref.check_grads(model_of("llama"), TOKENS, grads, precision="f32", mask=MASK, **options)


def test_sound_gradients_pass_and_the_highest_wrong_layer_is_named():
    assert checked(sound()).verdict == "rounding"
    wrong = [f"model.layers.{layer}.self_attn.o_proj.weight" for layer in (1, 0)]
    report = checked(sound() | {name: np.roll(sound()[name], 1, 0) for name in wrong}, cause=False)
    assert (report.verdict, report.first_layer, report.faulty_tensors) == ("fault", 1, wrong)


def test_a_mean_over_the_wrong_count_is_named_with_its_factor():
    report = checked({name: gradient * np.float32(12 / 15) for name, gradient in sound().items()})
    assert report.cause == "scale" and abs(report.factor - 0.8) < 1e-6 and "all 15 next tokens" in report.explanation


def test_a_backward_pass_that_ignores_the_tokens_weights():
    grads = jaxref.grads(model_of("llama"), TOKENS, [*ATTENTION, EMBEDDING])
    report = checked({name: gradient.astype(np.float32) for name, gradient in grads.items()})
    assert (report.cause, report.first_layer) == ("loss_weights", None) and "all alike" in report.explanation


def test_a_command_judges_a_dumps_gradients_with_or_without_logits(tmp_path):
    arrays = {f"grad/{name}": x * np.float32(1 + ("layers.0" in name)) for name, x in sound().items()}
    logits = jaxref.Reference.load(checkpoint("llama")).step_every(TOKENS).astype(np.float32)
    for more in ({}, {"logits": logits}):
        np.savez(tmp_path / "dump.npz", tokens=TOKENS, mask=MASK, **arrays, **more)
        done = run("check", checkpoint("llama"), tmp_path / "dump.npz", "--precision", "f32", "--json", "--no-cause")
        found = json.loads(done.out)
        assert (done.status, found["verdict"], found["first_layer"]) == (1, "fault", 0)
        renamed, flags = (tmp_path / "dump.npz").rename(tmp_path / "dump.bin"), ["--ignore-key", "use_cache"]
        done = run("check", checkpoint("llama"), renamed, "--precision", "f32", "--json", "--no-cause", *flags)
        found = json.loads(done.out)
        assert (done.status, found["first_layer"], found["ignored_keys"]) == (1, 0, ["use_cache"])


def test_a_gradient_that_is_absent_denies_a_pass_but_hides_no_fault():
    absent = {"model.norm.weight": None}
    for grads in (sound() | absent, absent):
        report = checked(grads)
        assert report.verdict == "inconclusive" and "None for model.norm.weight" in flowing(report)
    assert checked(absent | {name: 2 * each for name, each in sound().items()}, cause=False).verdict == "fault"


def test_gradients_that_zeros_would_pass_for_are_inconclusive(monkeypatch):
    monkeypatch.setattr("jaxref.diagnosis.backward.verdicts.MARGIN", 1e7)  # as if rounding were that much coarser
    for grads in (sound(), {name: 0 * each for name, each in sound().items()}):
        report = checked(grads)
        assert report.verdict == "inconclusive" and "zeros would pass" in flowing(report)


def test_a_dumps_gradients_are_read_without_padding_and_never_passed_over(tmp_path):
    padded = {name: np.pad(each, 2) for name, each in {"tokens": TOKENS, "mask": MASK}.items()}
    padded |= {"attention_mask": np.pad(np.ones(16, int), 2)} | {f"grads/{name}": x for name, x in sound().items()}
    logits = np.pad(jaxref.Reference.load(checkpoint("llama")).step_every(TOKENS), [(2, 2), (0, 0)])

    def status(*flags, **changes):
        np.savez(tmp_path / "dump.npz", **padded | changes)
        return run(
            "check", checkpoint("llama"), tmp_path / "dump.npz", "--precision", "f32", "--no-cause", *flags
        ).status

    assert status() == 0
    assert status(logits=logits, **{f"grads/{EMBEDDING}": 2 * sound()[EMBEDDING]}) == 1
    assert status(mask=np.ones(20)) == 2
    assert status("--kv", "f16", logits=logits) == 3


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({}, "must be a dict"),
        ({"model.norm.weigth": np.ones(64)}, "such as 'model.norm.weight'"),
        ({"model.norm.weight": np.ones(3)}, r"\(3,\).*\(64,\)"),
        ({9: jaxref.AttnGrads(*[np.ones(1)] * 5)}, "layer's number"),
    ],
)
def test_gradients_that_do_not_fit_are_refused(grads, message):
    with pytest.raises(jaxref.InputError, match=message):
        checked(grads)


@pytest.mark.parametrize("held", [str, jaxref.load, jaxref.Reference.load])
def test_every_check_takes_a_name_a_model_or_a_reference(held, clean):
    model = held(checkpoint("llama"))
    assert jaxref.check_grads(model, TOKENS, sound(), precision="f32", mask=MASK) == checked(sound())
    assert jaxref.testing.assert_matches(model, **clean, precision="f32").verdict == "rounding"
