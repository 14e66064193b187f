"""Each vision tower, and what the text model makes of its images, against transformers in true float64."""
# ruff: noqa: C408  (the settings are keyword arguments of transformers' configs)

import numpy as np
import pytest
import torch
import transformers

import jaxref
from tests.peers import true_float64
from tests.peers.test_families import BASE, DENSE, FULL, GEMMA4, HYBRID, ROUTED, SLIDING, rope, save_random_model

TOLERANCE = 1e-10
IMAGE, BREAK = 45, 7
QWEN = dict(depth=2, hidden_size=16, intermediate_size=12, num_heads=2, out_hidden_size=24, patch_size=2)
QWEN3 = QWEN | dict(num_position_embeddings=25)
VISION = dict(hidden_size=16, intermediate_size=12, num_hidden_layers=2, num_attention_heads=2, patch_size=2)
GEMMA4_VISION = VISION | dict(num_key_value_heads=1, head_dim=12, position_embedding_size=11, rms_norm_eps=1e-2)
GEMMA4_TEXT = GEMMA4 | dict(layer_types=[SLIDING, FULL], pad_token_id=3, hidden_size_per_layer_input=0)
QWEN2_TEXT = DENSE | rope(mrope_section=[1, 1, 2]) | dict(num_attention_heads=3, num_key_value_heads=1)
QWEN3_TEXT = DENSE | rope(mrope_section=[3, 2, 1], mrope_interleaved=True) | dict(head_dim=12)

# The text model's type and settings, the wrapper's type and settings, and each image's rows and columns of patches.
# The first case of each family is stored, under its name.
CASES = {
    "qwen2_vl": ("qwen2_vl_text", QWEN2_TEXT, "qwen2_vl", dict(
        vision_config=dict(depth=2, embed_dim=16, hidden_size=24, mlp_ratio=2, num_heads=2, patch_size=2)),
        [(4, 6), (8, 2)]),
    "qwen2_5_vl": ("qwen2_5_vl_text", QWEN2_TEXT, "qwen2_5_vl", dict(
        vision_config=QWEN | dict(window_size=8, fullatt_block_indexes=[1])), [(6, 10), (8, 2)]),
    "qwen3_vl": ("qwen3_vl_text", QWEN3_TEXT, "qwen3_vl", dict(
        vision_config=QWEN3 | dict(deepstack_visual_indexes=[0, 1])), [(4, 6), (8, 2)]),
    "qwen3_5": ("qwen3_5_text", DENSE | HYBRID | rope(partial_rotary_factor=0.75, mrope_section=[1, 1, 1]), "qwen3_5",
        dict(vision_config=QWEN3), [(4, 6), (8, 2)]),
    "gemma3": ("gemma3_text", DENSE | dict(head_dim=6, sliding_window=3, layer_types=[SLIDING, FULL]), "gemma3", dict(
        vision_config=VISION | dict(image_size=12, vision_use_head=False, layer_norm_eps=1e-2), mm_tokens_per_image=9),
        [(6, 6), (6, 6)]),
    "gemma4": ("gemma4_text", GEMMA4_TEXT | dict(
        use_bidirectional_attention="vision", hidden_size_per_layer_input=5, vocab_size_per_layer_input=47,
    ), "gemma4", dict(vision_config=GEMMA4_VISION | dict(use_clipped_linears=True, standardize=True)),
        [(6, 9), (9, 3)]),
    "mistral3": ("mistral", DENSE | dict(sliding_window=None), "mistral3", dict(
        vision_config=VISION | dict(model_type="pixtral", hidden_act="silu"), tie_word_embeddings=False),
        [(4, 6), (8, 2)]),
    "qwen2_5_vl-long": ("qwen2_5_vl_text", QWEN2_TEXT, "qwen2_5_vl", dict(vision_config=QWEN | dict(
        window_size=20, fullatt_block_indexes=[0], spatial_merge_size=3, temporal_patch_size=1)), [(27, 21), (3, 3)]),
    "qwen3_vl-experts": ("qwen3_vl_moe_text", QWEN3_TEXT | ROUTED | dict(num_hidden_layers=4), "qwen3_vl_moe", dict(
        vision_config=QWEN3 | dict(depth=3, deepstack_visual_indexes=[0, 2, 9], spatial_merge_size=1)),
        [(1, 7), (3, 2)]),
    "gemma3-beyond-the-vocabulary": ("gemma3_text", DENSE | dict(head_dim=6, vocab_size=IMAGE), "gemma3", dict(
        vision_config=VISION | dict(image_size=15, patch_size=3), mm_tokens_per_image=4), [(5, 5), (5, 5)]),
    "gemma4-causal": ("gemma4_text", GEMMA4_TEXT, "gemma4", dict(
        vision_config=GEMMA4_VISION | dict(pooling_kernel_size=2)), [(4, 2), (2, 10)]),
    "mistral3-odd": ("ministral3", DENSE | dict(head_dim=8), "mistral3", dict(
        vision_config=VISION | dict(model_type="pixtral"), multimodal_projector_bias=True, spatial_merge_size=3),
        [(7, 3), (3, 8)]),
}  # fmt: skip


def save_case(folder, name, as_in_memory=False):
    text_type, text, wrapper_type, wrapper, _ = CASES[name]
    token = "image_token_index" if wrapper_type in ("gemma3", "mistral3") else "image_token_id"
    save_random_model(folder, text_type, BASE | text, (wrapper_type, wrapper | {token: IMAGE}), as_in_memory)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    bounds = {name: each for name, each in model.state_dict().items() if name.endswith(("_min", "_max"))}
    for name, bound in bounds.items():
        bound.copy_((1 + bound.abs()) * (-1 if name.endswith("_min") else 1))
    if bounds:
        model.save_pretrained(folder, save_original_format=not as_in_memory)


def inputs_of(config, grids, image=IMAGE, vocab=44):
    """Tokens and images, as the family's processor lays them out."""
    random, own, kind = np.random.default_rng(0), config.vision_config, config.model_type
    size, side = own.patch_size, getattr(own, "spatial_merge_size", None) or getattr(own, "pooling_kernel_size", None)

    def pixels(*shape):
        return random.normal(size=shape).astype(np.float16).astype(np.float64)

    if kind.startswith("qwen"):
        values = pixels(sum(map(np.prod, grids)), 3 * own.temporal_patch_size * size**2)
        images = dict(pixel_values=values, image_grid_thw=np.array([(1, *grid) for grid in grids]))
    elif kind == "gemma4":
        positions = np.full((len(grids), max(map(np.prod, grids)) + side**2, 2), -1)
        for row, grid in zip(positions, grids, strict=True):
            row[: np.prod(grid)] = np.argwhere(np.ones(grid))[:, ::-1]
        images = dict(pixel_values=pixels(*positions.shape[:2], 3 * size**2) % 1, image_position_ids=positions)
    elif kind == "gemma3":
        side = grids[0][0] // int(config.mm_tokens_per_image**0.5)
        images = dict(pixel_values=pixels(len(grids), 3, own.image_size, own.image_size))
    else:
        side, sizes = config.spatial_merge_size, size * np.array(grids)
        images = dict(pixel_values=pixels(len(grids), 3, *sizes.max(axis=0)), image_sizes=sizes)
    tokens = [*random.integers(8, vocab, 3)]
    for rows, columns in np.array(grids) // side:
        tokens += ([image] * columns + [BREAK] * (kind == "mistral3")) * rows + [*random.integers(8, vocab, 4)]
    return np.array(tokens), images


def for_transformers(config, tokens, images, dtype=torch.float64):
    ids = torch.tensor(tokens)[None]
    given = {name: torch.tensor(each, dtype=dtype if name == "pixel_values" else None) for name, each in images.items()}
    types = {"gemma3": "token_type_ids", "mistral3": None}.get(config.model_type, "mm_token_type_ids")
    return given | {"input_ids": ids} | ({types: (ids == config.image_token_id).long()} if types else {})


def expected_of(folder, name):
    model = true_float64.load(folder)
    tokens, images = inputs_of(model.config, CASES[name][-1])
    with true_float64.true_float64(), torch.no_grad():
        logits = model(**for_transformers(model.config, tokens, images)).logits[0].numpy()
    assert logits.std() > 0.1
    return tokens, images, logits


@pytest.mark.parametrize("name", CASES)
def test_logits_with_two_images_are_transformers(tmp_path, name):
    save_case(tmp_path, name, as_in_memory="-" in name)
    tokens, images, expected = expected_of(tmp_path, name)
    reference = jaxref.Reference.load(tmp_path)
    logits = [*reference.step_every(tokens[:-2], images=images), *map(reference.step, tokens[-2:])]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_gradients_with_images_are_transformers(tmp_path, name):
    save_case(tmp_path, name, as_in_memory=True)
    model = true_float64.load(tmp_path)
    tokens, images = inputs_of(model.config, CASES[name][-1])
    inputs = for_transformers(model.config, tokens, images)
    with true_float64.true_float64():
        logits = model(**inputs).logits[0]
        torch.nn.functional.cross_entropy(logits[:-1], inputs["input_ids"][0, 1:]).backward()
    found = jaxref.grads(tmp_path, tokens, images=inputs)
    for tensor, parameter in model.named_parameters():
        # transformers gives the row of the padding token no gradient.
        rows = np.arange(len(parameter)) != 3 if "embed_tokens" in tensor else slice(None)
        np.testing.assert_allclose(found[tensor][rows], parameter.grad[rows], rtol=0, atol=TOLERANCE, err_msg=tensor)


def test_gemma4_reads_padding_for_a_placeholder_without_an_image(tmp_path):
    save_case(tmp_path, "gemma4")
    tokens = [9, IMAGE, 11, IMAGE, IMAGE, 12]
    expected = true_float64.logits(true_float64.load(tmp_path), tokens)
    found = jaxref.Reference.load(tmp_path).step_every(tokens, images={})
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE)
