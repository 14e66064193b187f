"""Qwen3.5's tower: Qwen3-VL's without deepstack."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxref.architectures import Settings
from jaxref.architectures.tower_family import Sections
from jaxref.architectures.towers import qwen2_vl, qwen3_vl
from jaxref.spec import Spec, Tower


def in_text(text: Settings, spec: Spec) -> Mapping[str, Any]:
    return {"rope_axes": qwen2_vl.rope_axes(text, spec, [11, 11, 10], interleaved=True)}


def describe(sections: Sections, spec: Spec) -> Tower:
    sections.vision.expect(qwen3_vl.DEEPSTACK, [])
    return qwen3_vl.describe(sections, spec)


TOWER = replace(
    qwen3_vl.TOWER,
    name="qwen3_5",
    describe=describe,
    in_text=in_text,
    model_types={"qwen3_5": "Qwen3_5", "qwen3_5_moe": "Qwen3_5Moe"},
    gguf_architectures=("qwen35", "qwen35moe"),
    tokens={"image": (248056, "<|image_pad|>"), "video": (248057, "<|video_pad|>")},
    defaults=qwen3_vl.COMMON_DEFAULTS,
)
