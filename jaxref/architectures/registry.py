"""The families that jaxref knows: one for each file in `families`."""

import operator
import pkgutil
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from jaxref.architectures import families
from jaxref.architectures.family import Family
from jaxref.architectures.gguf_settings import architecture_settings
from jaxref.architectures.nearest import ORIGIN, nearest
from jaxref.architectures.settings import Reading, Settings
from jaxref.architectures.vision import with_vision_of_config, with_vision_of_gguf
from jaxref.checkpoint.quantised.methods import CONFIG_KEYS
from jaxref.checkpoint.source import TensorInfo
from jaxref.errors import UnsupportedError
from jaxref.spec import Spec

FAMILIES: dict[str, Family] = {
    name: import_module(f"{families.__name__}.{name}").FAMILY for _, name, _ in pkgutil.iter_modules(families.__path__)
}
# In a multimodal wrapper, these do not concern the text model.
OTHER_MODALITIES = re.compile(
    r"(vision|audio)_config|vision_feature_\w+|vision_soft_tokens_per_image|mm_tokens_per_image|language_model_only"
    r"|multimodal_projector_bias|projector_hidden_act|spatial_merge_size"
    r"|projection_(hidden_size|layer_norm_eps)|ignore_index|use_unified_vision_chunk|video_placeholder"
    r"|image_seq_length|(image|patch)_token_len|projector_(hidden_size|bias)|(out|merged)_hidden_size"
    r"|audio_soft_tokens_per_image|downsample_factor|adapter_layer_norm_eps|understand_projector_stride"
)


def family_named(name: str) -> Family:
    if name not in FAMILIES:
        raise UnsupportedError(f"the family {name!r} is not handled; handled: {', '.join(FAMILIES)}")
    return FAMILIES[name]


def _family_by(settings: Settings, key: str) -> Family:
    names_of = operator.attrgetter("gguf_architectures" if settings.gguf else "model_types")
    known = {name: family for family in FAMILIES.values() for name in names_of(family)}
    return known[settings.choice(key, known)]


def spec_from_config(config: Mapping[str, Any], origin: str = "config.json", reading: Reading | None = None) -> Spec:
    family, settings = settings_of_config(config, origin, reading)
    return with_vision_of_config(_described(family, settings), config, origin, family.media)


def settings_of_config(
    config: Mapping[str, Any], origin: str, reading: Reading | None = None
) -> tuple[Family, Settings]:
    outer = Settings(config, origin, reading=reading)
    if isinstance(kind := outer.raw("model_type"), str) and not any(
        kind in each.model_types for each in FAMILIES.values()
    ):
        raise outer.unsupported("model_type", nearest(config, FAMILIES.values(), _tried))
    family = _family_by(outer, "model_type")
    if outer.given("text_config"):
        family = _wrapped_family(outer, family)
        settings = _text_settings(outer, family)
    else:
        settings = Settings(config, origin, defaults=family.defaults, reading=outer.reading, spellings=family.spellings)
    for section in (outer, settings):
        section.ignore(*CONFIG_KEYS)  # the source has dealt with them
        section.expect("is_causal", True)
    settings.ignore(*family.harmless)
    for key, value in family.fixed.items():
        settings.expect(key, value)
    return family, settings


def _tried(config: Mapping[str, Any], reading: Reading) -> None:
    family, settings = settings_of_config(config, ORIGIN, reading)
    if not (settings.prefix or settings.given("num_hidden_layers") or settings.given("layers_block_type")):
        raise settings.replacing(num_hidden_layers=None).invalid("num_hidden_layers", "stated")  # not left to a default
    family.describe(settings)


def _wrapped_family(outer: Settings, usual: Family) -> Family:
    wrapper, inner = outer.raw("model_type"), outer.section("text_config").get("model_type")
    return next((each for each in FAMILIES.values() if wrapper in each.wrappers and inner in each.model_types), usual)


def _text_settings(outer: Settings, family: Family) -> Settings:
    config, tied = outer.section("text_config"), outer.flag("tie_word_embeddings")
    if outer.given("tie_word_embeddings") and family.wrapper_owns_head and (tied or not family.text_model_may_tie_head):
        config["tie_word_embeddings"] = tied
    defaults = {**family.defaults, **family.wrapped_defaults}
    settings = Settings(
        config,
        outer.origin,
        prefix="text_config.",
        defaults=defaults,
        reading=outer.reading,
        spellings=family.spellings,
    )
    settings.expect("model_type", *family.model_types)
    for key in family.wrapper_repeats:
        outer.yields_to(key, settings.name(key), settings.raw(key))
    outer.ignore(*filter(OTHER_MODALITIES.fullmatch, outer.keys()))
    return settings


def spec_from_gguf(
    metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo], origin: str, reading: Reading | None = None
) -> Spec:
    return with_vision_of_gguf(_described(*settings_of_gguf(metadata, tensors, origin, reading)), metadata, origin)


def settings_of_gguf(
    metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo], origin: str, reading: Reading | None = None
) -> tuple[Family, Settings]:
    identity = {key: metadata.get(key) for key in ("general.type", "general.architecture")}
    general = Settings(identity, origin, gguf_tensors=tensors, reading=reading)
    general.expect("general.type", "model")
    family = _family_by(general, "general.architecture")
    # The converter files Granite 4 under the older architectures if it has no Mamba layer, and keeps its other keys.
    if family.name in ("granite", "granitemoe") and f"{identity['general.architecture']}.ssm.conv_kernel" in metadata:
        family = FAMILIES["granitemoehybrid"]
    return family, architecture_settings(metadata, tensors, origin, general.reading)


def _described(family: Family, settings: Settings) -> Spec:
    spec = family.describe(settings)
    settings.reading.refuse_unknown(settings.origin)
    return spec
