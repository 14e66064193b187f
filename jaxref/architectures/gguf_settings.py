"""GGUF metadata as a family's settings. Ollama's own spellings become llama.cpp's, so that a family reads only one."""

import re
from collections.abc import Mapping
from typing import Any

from jaxref.architectures.settings import Reading, Settings
from jaxref.checkpoint.source import TensorInfo
from jaxref.errors import CheckpointError

# Outside the architecture's prefix: where the file came from, its tokenizer, and the parts that we do not run.
HARMLESS_SPACES = re.compile(r"(general|tokenizer|quantize|split|imatrix|training|mradermacher|clip|vision|mm)\.")
# Within it. For text, every section of a multimodal rope has the same position.
HARMLESS_KEYS = re.compile(
    r"(vision|audio|mm)\..*|(rope\.)?mrope_(sections?|interleaved)|rope\.(dimension_sections|section_order)"
    r"|n_deepstack_layers"  # which images enter
    r"|attention\.layer_norm_epsilon"  # the converter copies it from a config, also for families with no LayerNorm
)
OLLAMA_SPELLINGS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "attention.head_dim": "attention.key_length",
    "norm_top_k_prob": "expert_weights_norm",
}
UNPREFIXED = "xielu."  # settings of a model that the converter writes outside its prefix
KEY_HEADS, RECURRENT = "attention.head_count_kv", "attention.recurrent_layers"
MAY_BE_BY_LAYER = ("attention.head_count", KEY_HEADS, "expert_used_count")
GEMMA3_1B_LAYERS, GEMMA3_SCALED_LAYERS, GEMMA3_SCALED_CONTEXT = 26, (34, 48, 62), 131072


def architecture_settings(
    metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo], origin: str, reading: Reading
) -> Settings:
    architecture = metadata["general.architecture"]
    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    unprefixed = {key: key for key in metadata if not key.startswith(prefix) and not HARMLESS_SPACES.match(key)}
    reading.given += unprefixed
    unprefixed = {key: key for key in unprefixed if key.startswith(UNPREFIXED)}
    own |= {key: metadata[key] for key in unprefixed}
    from_ollama = _from_ollama(own, metadata, tensors)
    hybrid = "ssm.conv_kernel" in own or "shortconv.l_cache" in own
    names = unprefixed | _respell(own, prefix, origin) | _collapse_lists(own, prefix, origin, hybrid=hybrid)
    if architecture == "gemma3" and from_ollama:
        _complete_gemma3(own, reading.notes)
    if architecture == "gptoss" and "rope.scaling.type" not in own:
        own["rope.scaling.type"] = "yarn"
        reading.notes.append("the file does not name its rope scaling; it is YaRN, as in Ollama")
    settings = Settings(own, origin, prefix=prefix, gguf_tensors=tensors, names=names, reading=reading)
    settings.ignore(*filter(HARMLESS_KEYS.fullmatch, own))
    settings.expect("tensor_data_layout", "reference", "Meta AI original pth")
    settings.expect("pooling_type", 0)
    return settings


def _from_ollama(own: Mapping[str, Any], metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> bool:
    """A file does not name its writer. These are the traits by which Ollama knows its own."""
    return (
        any(key.startswith(("mm.", "vision.", "rope.local.", "rope.global.")) for key in own)
        or any(name.startswith(("v.", "mm.")) for name in tensors)
        or any(f"tokenizer.ggml.add_{token}_token" in metadata for token in ("padding", "unknown"))
        or "attention.layer_norm_rms_epsilon" not in own
    )


def _respell(own: dict[str, Any], prefix: str, origin: str) -> dict[str, str]:
    """Gives the names that the file has for the keys that were moved."""
    names = {}
    for theirs, usual in OLLAMA_SPELLINGS.items():
        if (value := own.pop(theirs, None)) is None:
            continue
        if own.get(usual) is None:
            own[usual], names[usual] = value, prefix + theirs
        elif own[usual] != value:
            raise CheckpointError(f"{origin}: {prefix}{theirs} and {prefix}{usual} disagree")
    return names


def _collapse_lists(own: dict[str, Any], prefix: str, origin: str, *, hybrid: bool) -> dict[str, str]:
    """A count may be listed for each layer. In a hybrid, a layer with no key heads is a recurrent one."""
    names = {}
    for key in MAY_BE_BY_LAYER:
        counts = own.get(key)
        if not isinstance(counts, list) or not all(type(count) is int for count in counts):
            continue
        if hybrid and key == KEY_HEADS and 0 in counts:
            recurrent, stated = [count == 0 for count in counts], own.get(RECURRENT)
            if stated is None:
                own[RECURRENT], names[RECURRENT] = recurrent, prefix + key
            elif not isinstance(stated, list) or stated[: len(counts)] != recurrent:
                raise CheckpointError(f"{origin}: {prefix}{key} and {prefix}{RECURRENT} disagree")
            counts = [count for count in counts if count]
        elif len(counts) != own.get("block_count"):
            continue
        if len(set(counts)) <= 1:
            own[key] = counts[0] if counts else None
    return names


def _complete_gemma3(own: dict[str, Any], notes: list[str]) -> None:
    """What Ollama supplies, or corrects, when it loads one of its Gemma 3 files."""
    own.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
    own.setdefault("rope.freq_base", 1e6)
    layers, context, window = (own.get(key) for key in ("block_count", "context_length", "attention.sliding_window"))
    if type(context) is not int:
        return
    slides = type(window) is int and window < context
    scaled = context >= GEMMA3_SCALED_CONTEXT or (slides and layers in GEMMA3_SCALED_LAYERS)
    if scaled and "rope.scaling.factor" not in own and own.get("rope.scaling.type", "linear") == "linear":
        own["rope.scaling.factor"] = 8.0
        notes.append("this Gemma 3 file from Ollama has no rope scaling; it is linear by 8, as in Ollama")
    if slides and layers == GEMMA3_1B_LAYERS and own.get("final_logit_softcapping") == 30:
        del own["final_logit_softcapping"]
        notes.append("this Gemma 3 1B file from Ollama has a final softcap that the model lacks; it is not applied")
