"""The config of a plain text model, from that of a release which may be multimodal or quantised."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from jaxref.architectures.registry import OTHER_MODALITIES, family_named
from jaxref.checkpoint.quantised.methods import CONFIG_KEYS
from jaxref.errors import JaxrefError
from jaxref.loading.resizing import Described

OF_THE_RELEASE = re.compile(r"auto_map|_name_or_path|(torch_)?dtype|transformers_version")
SHARED_TOKENS = "bos_token_id", "eos_token_id", "pad_token_id"


def text_model(release: Mapping[str, Any], dtype: str, *, renamed: bool = True) -> Described:
    """Without the other modalities and the quantisation, and if `renamed`, as engines know a model of text alone."""
    model = Described.of(dict(release))
    outer, family = model.settings, family_named(model.spec.family)
    inner = outer.get("text_config") or outer
    config = {key: each for key, each in inner.items() if not (key in CONFIG_KEYS or OTHER_MODALITIES.fullmatch(key))}
    config = {key: value for key, value in config.items() if not OF_THE_RELEASE.fullmatch(key)}
    config |= {"model_type": inner.get("model_type") or family.model_types[0], "dtype": dtype}
    if inner is not outer:
        config = {**family.wrapped_defaults, **config, "tie_word_embeddings": model.spec.head.tied}
        config |= {key: outer[key] for key in SHARED_TOKENS if key in outer and config.get(key) is None}
    if renamed and family.text_type and family.text_type != config["model_type"]:
        plain = {**family.defaults, **_without_sections(config), "model_type": family.text_type, "architectures": None}
        with contextlib.suppress(JaxrefError):
            config = plain if Described.of(plain).spec.blocks == model.spec.blocks else config
    if not re.search(r"CausalLM|LMHead", str(config.get("architectures"))):
        words = re.sub(r"(?:^|_)([a-z])", lambda start: start[1].upper(), config["model_type"].removesuffix("_text"))
        config["architectures"] = [family.text_class or f"{words}ForCausalLM"]
    return Described.of(config)


def _without_sections(config: Mapping[str, Any]) -> dict[str, Any]:
    """For text, a multimodal rope is the plain one."""
    return {
        key: _without_sections(value) if isinstance(value, dict) else "default" if value == "mrope" else value
        for key, value in config.items()
        if not key.startswith("mrope_")
    }
