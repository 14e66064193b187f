"""Gives a text model's twin a small vision tower, whose heads and patches are of the release's sizes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import tokenizers

from jaxref.architectures.registry import OTHER_MODALITIES, spec_from_config
from jaxref.architectures.tower_family import TowerFamily
from jaxref.architectures.vision import TOWERS
from jaxref.checkpoint.writing import as_json
from jaxref.layers.declaration import Initial
from jaxref.layers.vision import VisionEnds
from jaxref.loading.fresh import NO_TENSORS, Distribution
from jaxref.loading.resizing import Described
from jaxref.loading.shrinking import HEADS, NEURONS
from jaxref.loading.tokenizer_files import Vocabulary
from jaxref.loading.vision import lay_out_tower, tower_of, vision_of
from jaxref.spec import Spec
from jaxref.text.tokenizer import TOKENIZER_FILE

DEPTH = 3  # llama.cpp's converter knows a merger's third module only in a tower of so many layers
LEVELS = 2  # of deepstack
TOKENS_A_SIDE = 4  # of an image whose size is fixed
MOST_POSITIONS = 256  # on one axis
POSITIONS = Initial(0.0, 0.5)
MORE_TOKENS = 64  # for a tokenizer that has no placeholders. Kernels want a multiple of 64


class TowerTwin:
    """`vocabulary` and `fewest_layers` are what the text model's twin then needs."""

    def __init__(self, release: Mapping[str, Any], spec: Spec, vocabulary: Vocabulary) -> None:
        self._release, self._tower, self._family = release, tower_of(spec), TOWERS[vision_of(spec).family]
        self._levels, self._pads = min(vision_of(spec).deepstack, LEVELS), vision_of(spec).stand_in is not None
        self.fewest_layers = self._levels + 1
        backend = tokenizers.Tokenizer.from_str(vocabulary.files[TOKENIZER_FILE].decode())
        ids = {key: backend.token_to_id(text) for key, text in marks_of(self._family).items()}
        new = {key: vocabulary.size + at for at, key in enumerate(ids) if ids[key] is None}
        self._ids, self.vocabulary = ids | new, replace(vocabulary, size=vocabulary.size + MORE_TOKENS * bool(new))

    @classmethod
    def of(cls, release: Mapping[str, Any], vocabulary: Vocabulary) -> "TowerTwin | None":
        vision = (spec := spec_from_config(release)).vision
        return cls(release, spec, vocabulary) if vision and vision.tower and not vision.refusal else None

    def around(
        self, text: Described, tensors: Mapping[str, np.ndarray], seed: int, distribution: Distribution
    ) -> tuple[dict[str, Any], dict[str, np.ndarray], dict[str, bytes]]:
        """The whole model's config and tensors, and the settings of its image processor."""
        spec, root = spec_from_config(config := self._config(text)), self._family.text_root
        head = root.removesuffix("model.") * root.endswith(".model.") + "lm_head."
        found = {re.sub(r"^lm_head\.", head, re.sub(r"^model\.", root, name)): each for name, each in tensors.items()}
        random = np.random.default_rng([seed, 1])
        for place, placements in lay_out_tower(spec, NO_TENSORS, check=False).items():
            for role, at in placements.items():
                initial = POSITIONS if role == "position" else distribution(spec, place, at.declared)
                at.write(random.normal(*initial, at.shape).astype(ml_dtypes.bfloat16), found)
        return config, found, {"preprocessor_config.json": as_json(_processor(self._family, tower_of(spec).ends))}

    def _config(self, twin: Described) -> dict[str, Any]:
        release, kind = self._release, self._release["model_type"]
        text = {key: value for key, value in twin.settings.items() if key != "architectures"}
        if self._pads:  # llama.cpp takes the token that stands in for a placeholder to be 0
            text["pad_token_id"] = 0
        outer = {key: value for key, value in release.items() if OTHER_MODALITIES.fullmatch(key)}
        outer.pop("audio_config", None)
        for key, token in self._ids.items():
            outer[older if (older := key.removesuffix("id") + "index") in release else key] = token
        outer |= {"vision_config": self._vision_config(twin.spec.width), "tie_word_embeddings": twin.spec.head.tied}
        if self._tower.ends.format is None:
            outer["mm_tokens_per_image"] = (_side(self._tower.ends) // self._tower.ends.merger.side) ** 2
        if "vision_feature_layer" in outer:
            outer["vision_feature_layer"] = -1
        outer |= {"architectures": [f"{self._family.model_types[kind]}ForConditionalGeneration"], "model_type": kind}
        return ({"text_config": text, "dtype": text["dtype"]} if release.get("text_config") else text) | outer

    def _vision_config(self, text_width: int) -> dict[str, Any]:
        family, tower = self._family, self._tower
        own = {family.spellings.get(key, key): value for key, value in family.defaults.items()}
        own |= self._release.get("vision_config") or {}
        mixer: Any = tower.blocks[0].mixer
        heads = min(mixer.heads, HEADS)
        width = tower.width * heads // mixer.heads
        sizes = {
            **dict.fromkeys(("depth", "num_hidden_layers"), DEPTH),
            **dict.fromkeys(("num_heads", "num_attention_heads"), heads),
            "num_key_value_heads": heads if mixer.key_heads == mixer.heads else 1,
            "embed_dim": width,
            "hidden_size": text_width if "embed_dim" in own else width,
            "out_hidden_size": text_width,
            "intermediate_size": min(own.get("intermediate_size", NEURONS), NEURONS),
            "position_embedding_size": min(tower.ends.patches.side, MOST_POSITIONS),
            "fullatt_block_indexes": [DEPTH - 1],
            "deepstack_visual_indexes": list(range(self._levels)),
        }
        if tower.ends.format is None:
            sizes["image_size"] = _side(tower.ends) * tower.ends.patches.size
        return {key: sizes.get(key, value) for key, value in own.items() if key not in ("dtype", "torch_dtype")}


def _side(ends: VisionEnds) -> int:
    """Of the twin's images, in patches, where all are of one size."""
    return min(ends.patches.side, TOKENS_A_SIDE * ends.merger.side)


def marks_of(family: TowerFamily) -> dict[str, str]:
    """The texts of its placeholders, and of the tokens around them, by their keys in a config."""
    return {f"{medium}_token_id": text for medium, (_, text) in family.tokens.items()} | {**family.marks}


def _processor(family: TowerFamily, ends: VisionEnds) -> dict[str, Any]:
    """llama.cpp's converter reads some of these too."""
    own, side, pixels = ends.patches, ends.merger.side, ends.patches.side * ends.patches.size
    settings: dict[str, Any] = {"image_processor_type": family.processor, "patch_size": own.size}
    settings |= {"image_mean": [0.5 * (not own.centres)] * 3, "image_std": [0.5 + 0.5 * own.centres] * 3}
    by_format: dict[str | None, dict[str, Any]] = {
        "image_grid_thw": {"merge_size": side, "temporal_patch_size": own.frames},
        "image_position_ids": {"pooling_kernel_size": side},
        "image_sizes": {"patch_size": side * own.size},
        None: {"size": {"height": pixels, "width": pixels}, "image_seq_length": (own.side // side) ** 2},
    }
    return settings | by_format[ends.format]
