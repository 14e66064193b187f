"""What a short sequence leaves idle, and sequences that start far from position 0."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxref
from jaxref.diagnosis.features import features_of, require_origin
from jaxref.kernels.span import Span
from jaxref.layers.declaration import fields_of, with_each
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from jaxref.spec import Limit
from tests.cases import DATA, assert_close, checkpoint, flowing, random_tokens
from tests.diagnosis.engines import TOKENS, float32_dump
from tests.tiny import model_of

FAR = 100_000
# For each feature, the field that holds it and a value that takes it away.
WITHOUT = {
    "window": ("window", 999),
    "chunk": ("chunk", 999),
    "temperature": ("interval", 999),
    "indexer": ("budget", 996),
}


def family_model(name):
    return jaxref.load(DATA / "families" / name)


def logits_from(model, origin, tokens=TOKENS, dtype=np.float32, **given):
    span = Span.of([tokens % model.spec.vocab], len(tokens), context=origin + len(tokens))
    with jax.enable_x64(True):
        executor, span = Executor(model), span.replace(**given or {"origin": np.full(1, origin, np.int32)})
        finished = executor.run(span, None, Options(origin + len(tokens), np.dtype(dtype)))
        return np.asarray(executor.all_logits(finished))[0]


def check(model, logits, tokens=TOKENS, **options):
    return jaxref.check(model, tokens, logits, **{"precision": "f32", "cause": False} | options)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mistral", "window"),
        ("llama4", "chunk"),
        ("llama4", "temperature"),
        ("qwen4", "indexer"),
        ("deepseek_v32", "indexer"),
    ],
)
def test_a_feature_first_acts_where_it_is_declared_to(family, name):
    model, (field, value) = family_model(family), WITHOUT[name]
    lacking = with_each(
        model.spec, lambda part: replace(part, **{field: value}) if fields_of(part).get(field) else part
    )
    first, second = (logits_from(each, 0, dtype=np.float64) for each in (model, model.replace(spec=lacking)))
    declared = min(each.after for each in features_of(model.spec) if each.name == name)
    assert (np.abs(first - second).max(axis=1) > 1e-9).argmax() == declared


def test_a_report_names_what_no_judged_row_reached():
    model = model_of("mistral")
    window, dump = model.spec.blocks[0].mixer.window, float32_dump(model)
    short = check(model, dump["logits"][:window], positions=np.arange(window))
    assert (short.verdict, short.as_dict()["not_exercised"]) == ("rounding", ("window",))
    assert "Not exercised: window." in flowing(short)
    assert check(model, dump["logits"][: window + 1], positions=np.arange(window + 1)).not_exercised == ()
    before = jaxref.forward(
        model, jaxref.init_state(model.spec, capacity=64, dtype=np.float32), TOKENS[None], capture="0.mixer.query"
    )
    assert check(model, None, sites=before.captured).not_exercised == ("window",)


def test_experts_are_exercised_once_each_has_been_chosen():
    model = model_of("qwen3_moe")
    logits = float32_dump(model)["logits"]
    assert check(model, logits[-1:]).not_exercised == ("experts",)
    assert check(model, logits).not_exercised == ()


def test_a_far_start_widens_the_floor_of_the_angles_and_reaches_the_causes(llama):
    # As an engine does, which takes the product in float32.
    def engine(positions):
        angles = positions.astype(np.float32)[None, :, None] * llama.spec.blocks[0].mixer.rope.frequencies().astype(
            np.float32
        )
        state = jaxref.init_state(llama.spec, capacity=64, dtype=np.float32)
        return jaxref.forward(
            llama, state, TOKENS[None], hooks={"*.mixer.angle": lambda _: angles}, capture="0.mixer.key"
        )

    ids = FAR + np.arange(48)
    sound = engine(ids)
    report = check(llama, sound.logits, position_ids=ids)
    assert report.verdict == "rounding" and str(FAR) in report.notes[0]
    assert check(llama, sound.logits).verdict == "fault"
    assert check(llama, sound.logits[0, 3::4], positions=np.arange(3, 48, 4), position_ids=ids).verdict == "rounding"
    from_zero = check(llama, None, sites=engine(ids - FAR).captured, position_ids=ids, cause=True)
    assert from_zero.cause == "position_offset" and f"{FAR} too low" in from_zero.explanation


def test_long_rope_and_learned_positions_follow_the_start():
    phi3, gpt2 = model_of("phi3"), family_model("gpt2")
    start, tokens = phi3.spec.short_context, TOKENS[:8]
    near, far = (logits_from(phi3, origin, tokens) for origin in (0, start))
    assert "long_rope" in check(phi3, near, tokens).not_exercised
    report = check(phi3, far, tokens, position_ids=start + np.arange(8))
    assert report.verdict == "rounding" and "long_rope" not in report.not_exercised
    assert check(phi3, near, tokens, position_ids=start + np.arange(8)).verdict == "fault"

    ids, tokens = gpt2.spec.learned_positions - 8 + np.arange(8), tokens % gpt2.spec.vocab
    logits = logits_from(gpt2, 0, tokens, position_ids=ids[None].astype(np.int32))
    assert check(gpt2, logits, tokens, position_ids=ids).verdict == "rounding"
    with pytest.raises(jaxref.CapacityError, match="has learned"):
        check(gpt2, logits, tokens, position_ids=ids + 1)


def test_chunks_are_counted_by_position():
    model, ids = model_of("llama4"), np.arange(3, 51, dtype=np.int32)[None]
    assert_close(logits_from(model, 3, dtype=np.float64), logits_from(model, 3, dtype=np.float64, position_ids=ids))


@pytest.mark.parametrize("family", ["qwen4", "deepseek_v4"])
def test_grouped_keys_turn_to_the_given_positions(family):
    """Rope sees only distances, so a start that cuts no group changes nothing."""
    model, tokens = family_model(family), random_tokens(48)
    require_origin(model.spec, 3840, 48)
    assert_close(*(logits_from(model, origin, tokens, np.float64) for origin in (0, 3840)), 1e-9)
    with pytest.raises(jaxref.UnsupportedError, match="a multiple of"):
        require_origin(model.spec, 1, 48)


def test_positions_that_cannot_be_followed_are_refused(llama, clean):
    for ids in (FAR + 2 * np.arange(48), np.arange(48) - 5, np.arange(48) + (1 << 40)):
        with pytest.raises(jaxref.UnsupportedError, match="position_ids must rise"):
            check(llama, clean["logits"], position_ids=ids)
    limited = llama.replace(spec=replace(llama.spec, limit=Limit(FAR, "dynamic")))
    with pytest.raises(jaxref.UnsupportedError, match="dynamic takes effect"):
        check(limited, clean["logits"], position_ids=FAR - 47 + np.arange(48))
    with pytest.raises(jaxref.CapacityError, match="declared context"):
        check(
            jaxref.Reference.load(checkpoint("llama")).with_context(64),
            clean["logits"],
            position_ids=FAR + np.arange(48),
        )
