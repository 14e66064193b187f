"""How a model reads images, from its config or its GGUF. Whatever is wrong there is refused only with an image."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from jaxref.architectures import towers
from jaxref.architectures.family import Media
from jaxref.architectures.settings import Settings
from jaxref.architectures.tower_family import Sections, TowerFamily, has_exchanged_names
from jaxref.checkpoint.source import TensorInfo
from jaxref.errors import CheckpointError, JaxrefError, UnsupportedError
from jaxref.spec import Spec, Tower, Vision

TOWERS: dict[str, TowerFamily] = {
    name: import_module(f"{towers.__name__}.{name}").TOWER for _, name, _ in pkgutil.iter_modules(towers.__path__)
}
# These concern the resizing of an image, which is the processor's work, or another medium.
OF_AN_MMPROJ = (
    *("has_vision_encoder", "has_audio_encoder", "has_text_encoder", "has_llava_projector", "image_size", "image_mean"),
    *("image_std", "image_min_pixels", "image_max_pixels", "preproc_image_size", "image_resize_algo"),
)
NO_MMPROJ = "a GGUF keeps its vision tower in a second file: put that alone beside it, or name it as the mmproj"


def with_vision_of_config(spec: Spec, config: Mapping[str, Any], origin: str, media: Media | None = None) -> Spec:
    if not (config.get("text_config") or config.get("vision_config")):
        return spec
    outer, kind = Settings(config, origin), config["model_type"]
    if (family := next((each for each in TOWERS.values() if kind in each.model_types), None)) is None:
        return replace(spec, vision=_without_tower(config, outer, media))
    text = outer.within("text_config") if outer.given("text_config") else outer
    tokens = {medium: _stated(config, medium, usual) for medium, (usual, _) in family.tokens.items()}
    vision = _in_text(family, tokens, text, spec)
    if "vision_config" in config and config["vision_config"] is None:
        return replace(spec, vision=replace(vision, absence=f"{origin} has no vision_config"))
    try:
        own = outer.section("vision_config")
        # Its keys alone must be accounted for here.
        defaults = {family.spellings.get(key, key): value for key, value in family.defaults.items()} | {
            **family.defaults
        }
        settings = Settings(own, origin, prefix="vision_config.", defaults=defaults, spellings=family.spellings)
        return replace(spec, vision=_with_tower(vision, family, Sections(outer, text, settings), spec))
    except JaxrefError as error:
        return replace(spec, vision=replace(vision, absence=str(error)))


def _without_tower(config: Mapping[str, Any], outer: Settings, media: Media | None) -> Vision | None:
    refusal = f"the images of {config['model_type']} are not computed"
    if media is None:
        token = _stated(config, "image") if config.get("vision_config") else None
        return None if token is None else Vision(token, refusal=refusal)
    tokens: dict[str, Any] = {medium: _stated(config, medium, usual) for medium, usual in media.placeholders.items()}
    return Vision(
        tokens.pop("image"),
        refusal=refusal,
        other_tokens=tuple(tokens.items()),
        stand_in=media.stand_in(outer.within("text_config")) if media.stand_in else None,
        text_tokens=media.first_token(outer) if media.first_token else None,
    )


def _stated(config: Mapping[str, Any], medium: str, usual: int | None = None) -> int | None:
    ids = (config.get(f"{medium}_token_{word}") for word in ("id", "index"))
    return next((each for each in ids if type(each) is int and 0 <= each < 1 << 31), usual)


def _in_text(family: TowerFamily, tokens: Mapping[str, Any], text: Settings, spec: Spec) -> Vision:
    others = tuple((medium, token) for medium, token in tokens.items() if medium != "image")
    vision = Vision(tokens["image"], family.name, other_tokens=others)
    try:
        return replace(vision, **family.in_text(text, spec))
    except JaxrefError as error:
        return replace(vision, refusal=str(error))


def _with_tower(vision: Vision, family: TowerFamily, sections: Sections, spec: Spec) -> Vision:
    tower = family.describe(sections, spec)
    sections.vision.reading.refuse_unknown(sections.vision.origin)
    if has_exchanged_names(sections.vision):
        tower = replace(tower, tensors=tuple(_exchanged(tower)))
    return replace(vision, tower=tower, absence=None, deepstack=len(tower.ends.deepstack))


def _exchanged(tower: Tower) -> list[tuple[int, str, str]]:
    pairs = ("up", "down"), ("down", "up")
    return [(at, role, f"v.blk.{at}.ffn_{name}.weight") for at in range(len(tower.blocks)) for role, name in pairs]


def with_vision_of_gguf(spec: Spec, metadata: Mapping[str, Any], origin: str) -> Spec:
    """What the text model's file alone tells. Any model may be stored as "llama", so that tells nothing."""
    architecture = metadata["general.architecture"]
    family = next((each for each in TOWERS.values() if architecture in each.gguf_architectures), None)
    if family is None or architecture == "llama":
        return spec
    vision = _in_text(family, _gguf_tokens(family, metadata), _gguf_text(metadata, origin), spec)
    return replace(spec, vision=replace(vision, absence=NO_MMPROJ))


def _gguf_text(metadata: Mapping[str, Any], origin: str) -> Settings:
    prefix = f"{metadata['general.architecture']}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return Settings(own, origin, prefix=prefix, gguf_tensors={})


def _gguf_tokens(family: TowerFamily, metadata: Mapping[str, Any]) -> dict[str, int | None]:
    """No key holds them, unless the user sets one, so they are looked up in the vocabulary."""
    texts = metadata.get("tokenizer.ggml.tokens")
    texts = texts if isinstance(texts, list) else []
    stated = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    return {
        medium: _stated(stated, medium, texts.index(text) if text in texts else max(usual, len(texts)))
        for medium, (usual, text) in family.tokens.items()
    }


def with_mmproj(
    spec: Spec,
    metadata: Mapping[str, Any],
    of_mmproj: Mapping[str, Any],
    tensors: Mapping[str, TensorInfo],
    origin: str,
) -> Spec:
    """`metadata` is the text model's."""
    keys = {key: value for key, value in of_mmproj.items() if key.startswith("clip.") and ".audio." not in key}
    short = {key: key.removeprefix("clip.").removeprefix("vision.") for key in keys}
    names = {own: key for key, own in short.items()}
    own = Settings({short[key]: value for key, value in keys.items()}, origin, gguf_tensors=tensors, names=names)
    if not own.given("projector_type"):
        raise CheckpointError(f"{origin} is no mmproj of a vision tower: it has no clip.projector_type")
    kind = own.choice("projector_type", {each.projector_type: 0 for each in TOWERS.values()})
    architecture = metadata["general.architecture"]
    fitting = (each for each in TOWERS.values() if each.projector_type == kind)
    if (family := next((each for each in fitting if architecture in each.gguf_architectures), None)) is None:
        raise UnsupportedError(f"{origin} is a tower of the type {kind}, which does not go with a {architecture} model")
    if own.whole("projection_dim") != spec.width:
        raise own.invalid("projection_dim", f"the model's width, {spec.width}: this mmproj is of another model")
    own.ignore(*OF_AN_MMPROJ)
    text = _gguf_text(metadata, origin)
    vision = _in_text(family, _gguf_tokens(family, metadata), text, spec)
    return replace(spec, vision=_with_tower(vision, family, Sections(text, text, own), spec))
