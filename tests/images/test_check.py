"""`check` of dumps with images. The engine is jaxref itself, rounded to float32, with any fault planted by a hook."""

import jax
import numpy as np
import pytest

import jaxref
from jaxref.diagnosis.dumps.reading import read_dump
from tests.images.stored import IMAGE, case_of, model_of

pytestmark = pytest.mark.usefixtures("x64")
STREAMS = ["vision.embedding", "vision.?.out", "embedding", "?.out", "logits"]
# Of the stored Qwens: text, an image of 2 by 3 tokens, text, one of 4 by 1, and text.
POSITIONS = np.array([
    [0, 1, 2, 3, 3, 3, 3, 3, 3, 6, 7, 8, 9, 10, 10, 10, 10, 14, 15, 16, 17],
    [0, 1, 2, 3, 3, 3, 4, 4, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17],
    [0, 1, 2, 3, 4, 5, 3, 4, 5, 6, 7, 8, 9, 10, 10, 10, 10, 14, 15, 16, 17],
])  # fmt: skip


def dumped(name, hooks=None, sites=STREAMS, **settings):
    tokens, images, _ = case_of(name)
    engine = jaxref.Reference.load(model_of(name), **settings).with_hooks(hooks or {})
    found = engine.capture(tokens, sites, images=images)
    return tokens, images, {site: values.astype(np.float32) for site, values in found.items()}


@pytest.mark.parametrize(
    ("hooks", "site"),
    [
        (None, None),
        ({"vision.1.mixer.query": lambda x: 1.1 * x}, "vision.1.out"),
        ({"vision.merger.activated": lambda x: 1.01 * x}, "vision.merger.out"),
    ],
)
def test_a_fault_in_the_tower_or_the_merger_is_found_there(hooks, site):
    tokens, images, sites = dumped("qwen2_vl", hooks)
    report = jaxref.check(model_of("qwen2_vl"), tokens, sites=sites, images=images, precision="f32", cause=False)
    assert (report.verdict, report.first_site) == ("fault" if site else "rounding", site), str(report)
    assert report.first_position == (3 if site else None)


def test_the_embedding_and_three_axes_of_positions_stand_for_the_pixels():
    tokens, _, sites = dumped("qwen2_vl", sites=STREAMS[2:])
    model, layers = model_of("qwen2_vl"), [sites[name] for name in ("embedding", "0.out", "1.out")]
    report = jaxref.check(model, tokens, sites["logits"], layers, position_ids=POSITIONS, precision="f32")
    assert report.verdict == "rounding" and "no vision tower was judged" in str(report)
    later = POSITIONS + (np.arange(21) >= 9)
    report = jaxref.check(model, tokens, sites["logits"], layers, position_ids=later, precision="f32")
    assert (report.verdict, report.first_site, report.first_position) == ("fault", "position_ids", 9)


def test_rope_that_interleaves_its_sections_is_named():
    def interleaved(angles):
        return POSITIONS[[0, 1, 2, 0]].T[None] * angles[:, 1:2]  # token 1 turns by the frequencies themselves

    tokens, _, sites = dumped("qwen2_vl", {"*.mixer.angle": interleaved}, STREAMS[2:])
    report = jaxref.check(model_of("qwen2_vl"), tokens, sites=sites, position_ids=POSITIONS, precision="f32")
    assert (report.first_site, report.first_position, report.cause) == ("0.out", 4, "rope_sections"), str(report)


def test_a_file_holds_images_and_a_batch_shares_them_out(tmp_path):
    tokens, images, logits = case_of("qwen2_vl")
    arrays = {"tokens": np.stack([tokens] * 2), "logits": np.stack([logits] * 2)}
    arrays |= {f"image/{name}": np.concatenate([each] * 2) for name, each in images.items()}
    np.savez(tmp_path / "dump.npz", **arrays, position_ids=np.stack([POSITIONS] * 2, axis=1))
    dumps, _ = read_dump(tmp_path / "dump.npz", model_of("qwen2_vl").spec, lambda: None, {})
    assert [(dump.images.rows, dump.images.misplaced) for dump in dumps] == [
        (slice(0, 10), None),
        (slice(10, 20), None),
    ]


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("qwen2_vl", {}, "placeholders, but the dump has no image"),
        ("qwen2_vl", {"position_ids": POSITIONS}, "placeholders, but the dump has no image"),
        ("qwen2_vl", {"layers": np.ones((3, 21, 24))}, r"need position_ids of the shape \[3, time\]"),
        ("qwen2_vl", {"layers": np.ones((3, 21, 24)), "position_ids": POSITIONS[[0, 0, 0]]}, "span 1 rows and 1"),
        ("qwen3_vl", {"layers": np.ones((3, 21, 24)), "position_ids": POSITIONS}, "nor vision.deepstack.0.out"),
        ("qwen2_vl", {"sites": {"vision.0.out": np.ones((40, 16))}}, "only from the pixels"),
        ("qwen2_vl", {"sites": {"vision.merger.out": np.ones((9, 24))}}, "all its 10 rows"),
    ],
)
def test_a_dump_that_does_not_tell_its_images_is_refused(name, given, message):
    tokens, _, logits = case_of(name)
    assert IMAGE in tokens
    with pytest.raises(jaxref.InputError, match=message):
        jaxref.check(model_of(name), tokens, logits, **given, precision="f32")


def test_a_rollout_and_the_first_layers_are_judged_with_their_images():
    (tokens, images, logits), model = case_of("qwen2_vl"), model_of("qwen2_vl")
    chosen = jax.nn.log_softmax(logits)[np.arange(20), tokens[1:]]
    engine = {"log_probs": np.float32(chosen), "temperature": 1.0, "precision": "f32", "cause": False}
    assert jaxref.check(model, tokens, **engine, images=images).verdict == "rounding"
    others = images | {"pixel_values": images["pixel_values"][::-1]}
    assert jaxref.check(model, tokens, **engine, images=others).verdict == "fault"
    sites = dumped("qwen2_vl", sites=STREAMS[2:])[2]
    report = jaxref.check(model, tokens, layers=[sites["embedding"], sites["0.out"]], images=images, precision="f32")
    assert report.verdict == "rounding" and "only the first 1" in str(report), str(report)


def test_a_tower_can_be_judged_alone():
    tokens, images, sites = dumped("qwen2_vl", sites=STREAMS[:2])
    report = jaxref.check(model_of("qwen2_vl"), tokens, sites=sites, images=images, precision="f32")
    assert report.verdict == "rounding", str(report)
    assert [stage.name for stage in report.stages] == list(sites)
