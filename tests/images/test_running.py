"""Images through each way of running a model."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxref
from jaxref.architectures.vision import TOWERS
from jaxref.kernels.tiles import tiles
from jaxref.running import executor as executing
from tests.cases import assert_close
from tests.images.stored import FOLDER, IMAGE, case_of, model_of

pytestmark = pytest.mark.usefixtures("x64")
TOLERANCE = 1e-10


def only(images, number):
    """One of the two images of a Qwen."""
    ends = np.cumsum(images["image_grid_thw"].prod(axis=1))
    pixels = np.split(images["pixel_values"], ends)[number]
    return {"pixel_values": pixels, "image_grid_thw": images["image_grid_thw"][number][None]}


@pytest.mark.parametrize("name", TOWERS)
def test_logits_are_transformers_and_decoding_goes_on(name):
    tokens, images, expected = case_of(name)
    reference = jaxref.Reference.load(FOLDER / name)
    logits = [*reference.step_every(tokens[:-2], images=images), *map(reference.step, tokens[-2:])]
    assert_close(np.stack(logits), expected, TOLERANCE)


@pytest.mark.parametrize("placing", ["stacked", "streamed"])
def test_weights_may_lie_anywhere(placing, monkeypatch):
    tokens, images, expected = case_of("qwen3_vl")
    monkeypatch.setattr(executing, "tiles", lambda: replace(tiles(), stacks=placing == "stacked"))
    reference = jaxref.Reference.load(FOLDER / "qwen3_vl")
    reference = reference.with_cache_budget(0) if placing == "streamed" else reference
    assert_close(reference.step(tokens[:9], images=only(images, 0)), expected[8], TOLERANCE)  # an image's last token
    assert_close(reference.step(tokens[9]), expected[9], TOLERANCE)


def test_a_state_keeps_its_positions_through_calls_copies_and_going_back():
    (tokens, images, expected), model = case_of("qwen3_vl"), model_of("qwen3_vl")
    reference = jaxref.Reference.load(model)
    reference.step(tokens[:11], images=only(images, 0))
    assert_close(reference.fork().step(tokens[11:], images=only(images, 1)), expected[-1], TOLERANCE)
    out = jaxref.forward(model, reference.state, tokens[None, 11:], images=only(images, 1))
    assert_close(out.logits[0], expected[11:], TOLERANCE)
    for position in (2, 10):
        earlier = reference.with_state(out.state.replace(position=np.array([position], np.int32)))
        assert_close(earlier.step(tokens[position]), expected[position], TOLERANCE)


def test_rows_of_a_batch_and_packed_sequences_take_their_own_images():
    (tokens, images, expected), model = case_of("qwen3_vl"), model_of("qwen3_vl")
    second = jaxref.Reference.load(model).step_every(tokens[11:], images=only(images, 1))
    rows, mask = np.stack([tokens[:11], np.pad(tokens[11:], (1, 0))]), np.arange(11) >= np.array([[0], [1]])
    given = images | {"input_ids": rows, "attention_mask": mask, "mm_token_type_ids": rows == IMAGE}
    out = jaxref.forward(model, jaxref.init_state(model, 2, 32), rows, attention_mask=mask, images=given)
    assert_close(out.logits[mask], np.concatenate([expected[:11], second]), TOLERANCE)
    positions, state = np.r_[:11, :10], jaxref.init_state(model, 1, 32)
    out = jaxref.forward(model, state, tokens[None, :-1], position_ids=positions[:-1], images=images)
    last = jaxref.forward(model, out.state, tokens[None, -1:]).logits
    assert_close(np.concatenate([out.logits[0], last[0]]), np.concatenate([expected[:11], second]), TOLERANCE)


def test_the_loss_and_its_gradients_reach_the_tower():
    (tokens, images, logits), model = case_of("qwen3_vl"), model_of("qwen3_vl").with_vision()
    expected = -jax.nn.log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]].mean()
    assert_close(jaxref.loss(model, tokens, images=images), expected, TOLERANCE)
    name = "model.visual.blocks.0.attn.qkv.weight"
    values = model.parameters(name, as_stored=True)[name]
    direction = np.random.default_rng(0).normal(size=values.shape)
    up, down = (
        jaxref.loss(model.with_parameters({name: values + step * direction}), tokens, images=images)
        for step in (1e-6, -1e-6)
    )
    gradient = jaxref.grads(model_of("qwen3_vl"), tokens, name, images=images)[name]
    assert abs(up - down) > 1e-9
    assert_close(np.vdot(gradient, direction), (up - down) / 2e-6, 1e-7)


def test_under_jit_the_model_must_hold_its_tower_and_a_wrong_count_gives_nan():
    (tokens, images, logits), model = case_of("gemma3"), model_of("gemma3")
    scores = jax.jit(lambda model, tokens, images: jaxref.log_probs(model, tokens, images=images))
    with pytest.raises(jaxref.InputError, match="with_vision"):
        scores(model, tokens, images)
    expected = jax.nn.log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]]
    assert_close(scores(model.with_vision(), tokens, images), expected, TOLERANCE)
    assert np.isnan(scores(model.with_vision(), np.r_[IMAGE, tokens[1:]], images)).all()


def test_a_towers_sites_can_be_captured_and_hooked_by_its_name():
    (tokens, images, logits), reference = case_of("qwen3_vl"), jaxref.Reference.load(model_of("qwen3_vl"))
    seen = reference.fork().capture(tokens, ["vision.1.out", "vision.merger.out", "*embedding"], images=images)
    assert {name: each.shape[1] for name, each in seen.items()} == {
        "vision.1.out": 40,
        "vision.merger.out": 10,
        "embedding": 21,
    }
    assert_close(seen["embedding"][0, tokens == IMAGE], seen["vision.merger.out"][0], 0)
    hooked = reference.with_hooks({"vision.1.out": lambda x: x + 1e-3 * seen["vision.1.out"] ** 2})
    moved = np.abs(hooked.step_every(tokens, images=images) - logits).max(axis=1)
    assert moved[:3].max() < TOLERANCE < 1e-6 < moved[3:].min()


def test_a_tower_is_not_needed_for_text(tmp_path):
    tokens, images, logits = case_of("qwen3_vl")
    assert not any("visual" in name for name in model_of("qwen3_vl").parameters())
    shutil.copytree(FOLDER / "qwen3_vl", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    for change, message in (({"novelty": 1}, "vision_config.novelty"), ({"depth": 3}, "blocks.2.* is missing")):
        own = config | {"vision_config": config["vision_config"] | change}
        (tmp_path / "config.json").write_text(json.dumps(own))
        reference = jaxref.Reference.load(tmp_path)
        assert_close(reference.step(tokens[:3]), logits[2], TOLERANCE)
        with pytest.raises(jaxref.JaxrefError, match=message):
            reference.step(tokens[3:], images=images)


def test_a_saved_model_has_its_changed_tower(tmp_path):
    model = model_of("gemma4").with_vision()
    changed = model.with_parameters({name: 2 * each for name, each in model.parameters("vision.*").items()})
    jaxref.save(changed, tmp_path / "saved")
    saved = jaxref.load(tmp_path / "saved").with_vision().parameters()
    assert all(np.array_equal(saved[name], each) for name, each in changed.parameters().items())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("qwen3_vl", lambda images: None, "placeholders, id 45, but there is no image"),
        ("qwen3_vl", lambda images: only(images, 0), "make 6 tokens, but .* runs of 6, 4"),
        ("qwen3_vl", lambda images: images | {"image_grid_thw": images["image_grid_thw"][::-1]}, "make 4, 6 tokens"),
        ("qwen3_vl", lambda images: images | {"image_grid_thw": [[1, 4, 6]]}, r"must be \[24, 24\]"),
        ("qwen3_vl", lambda images: images | {"image_grid_thw": [[2, 4, 6]]}, "video is not computed"),
        ("qwen3_vl", lambda images: {"pixel_values": images["pixel_values"]}, "no 'image_grid_thw'"),
        ("qwen3_vl", lambda images: images | {"image_sizes": [[2, 2]]}, "'image_sizes', which this model does not"),
        ("qwen3_vl", lambda images: images | {"mm_token_type_ids": np.zeros(21)}, "does not agree"),
        ("qwen3_vl", lambda images: images["pixel_values"], "must map names"),
        ("gemma3", lambda images: {"pixel_values": images["pixel_values"][..., :8]}, r"\[images, 3, 12, 12\]"),
        ("gemma3", lambda images: {"pixel_values": images["pixel_values"].astype(np.uint8)}, "must be floats"),
        ("gemma4", lambda images: images | {"image_position_ids": images["image_position_ids"] // 2}, "fill a grid"),
        ("mistral3", lambda images: images | {"image_sizes": 2 * images["image_sizes"]}, "must lie between"),
        ("mistral3", lambda images: images | {"image_sizes": [[12, 8], [16, 4]]}, "come in runs of 3, 3, 1"),
    ],
)
def test_images_that_do_not_fit_are_refused(name, change, message):
    (tokens, images, _), reference = case_of(name), jaxref.Reference.load(FOLDER / name)
    with pytest.raises(jaxref.JaxrefError, match=message):
        reference.step(tokens, images=change(images))
    assert reference.position == 0


def test_generation_goes_on_from_an_image():
    tokens, images, logits = case_of("qwen3_vl")
    out = jaxref.generate(model_of("qwen3_vl"), [tokens[:11]], 3, stop=(), images=only(images, 0))
    whole = np.r_[tokens[:11], out.tokens[0]]
    assert out.tokens[0, 0] == logits[10].argmax()
    assert_close(
        out.log_probs[0], jaxref.log_probs(model_of("qwen3_vl"), whole, images=only(images, 0))[10:], TOLERANCE
    )
