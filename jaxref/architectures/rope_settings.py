"""Rope in each of its spellings: top-level keys with `rope_scaling`, `rope_parameters`, and GGUF's keys."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from jaxref.architectures.settings import Settings
from jaxref.errors import CheckpointError
from jaxref.layers.rope_scaling import ProportionalScaling
from jaxref.spec import LinearScaling, Llama3Scaling, LongRopeScaling, Rope, Scaling, TableScaling, YarnScaling

Pairing = Literal["halves", "neighbours"]
Spelling = tuple[str, Mapping[str, Any]]
Aliases = Mapping[str, str] | None


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(factor) if factor > 1 else 1.0


def merged_rope(
    settings: Settings,
    *spellings: Spelling,
    prefix: str = "rope_parameters.",
    type_aliases: Aliases = None,
    base_key: str = "rope_theta",
) -> Settings:
    """One set of rope parameters from several spellings, each with the prefix of its keys. Later ones prevail.

    `base_key` is what the base is called at the top of the config.
    """
    merged: dict[str, Any] = {}
    names: dict[str, str] = {}
    for own_prefix, spelling in spellings:
        for own_key in sorted(spelling, key=lambda key: key == "rope_type"):  # which prevails over "type"
            key, value, name = own_key, spelling[own_key], settings.prefix + own_prefix + own_key
            if key in ("type", "rope_type"):
                key, value = "rope_type", (type_aliases or {}).get(str(value), value)
            elif key == base_key and not own_prefix:
                key = "rope_theta"
            elif key == "truncate" and value is None:
                value = False
            if value is None:
                continue
            if key in merged and merged[key] != value:
                settings.note_precedence(name, value, names[key], merged[key])
            merged[key], names[key] = value, name
    return Settings(merged, settings.origin, prefix=settings.prefix + prefix, names=names, reading=settings.reading)


def section_of_rope(settings: Settings, label: str, usual: Mapping[str, Any] | None = None) -> Settings:
    """The parameters under one label of `rope_parameters`. The `usual` labels stand for a config that has none."""
    by_label = settings.within("rope_parameters", None if settings.given("rope_parameters") else usual)
    by_label.ignore(*(usual or ()))  # a type of layer that the model lacks
    prefix = f"rope_parameters.{label}."
    section = merged_rope(settings, (prefix, by_label.section(label)), prefix=prefix)
    section.expect("truncate", True)  # transformers does not look for it under a label
    return section


def rope_parameters(settings: Settings, type_aliases: Aliases = None) -> Settings:
    """In transformers' order of precedence."""
    old, new = settings.section("rope_scaling"), settings.section("rope_parameters")
    top_level = {key: settings.raw(key) for key in ("rope_theta", "partial_rotary_factor")}
    original = {"original_max_position_embeddings": settings.raw("original_max_position_embeddings")}
    prefix = "rope_scaling." if old else "rope_parameters."
    spellings = ("", top_level), (prefix, old or new), ("", original)
    rope = merged_rope(settings, *spellings, prefix=prefix, type_aliases=type_aliases)
    if old and (lost := [key for key in new if new[key] not in (old.get(key), rope.raw(key), None)]):
        settings.reading.hidden_by |= {f"{settings.name('rope_parameters')}.{key}": rope.name(key) for key in lost}
        settings.note(
            f"rope_parameters is not applied, with its {', '.join(lost)}: transformers takes rope_scaling in its place"
        )
    return rope


def ropes_by_layer_type(
    settings: Settings, head_dim: int, bases: tuple[float, float], sliding_base_key: str | None = None
) -> tuple[Rope, Rope]:
    """Those of the full layers and of the sliding ones, with their default `bases`. `rope_scaling` is the first's."""
    if settings.gguf:
        full = read_rope(settings, head_dim)
        return full, Rope(full.dims, _base(settings, "rope.freq_base_swa", bases[1]))
    by_type = settings.within("rope_parameters")

    def rope(layer_type: str, base: float, base_key: str | None, scaling: dict[str, Any]) -> Rope:
        prefix, top_level = f"rope_parameters.{layer_type}.", {base_key: settings.raw(base_key)} if base_key else {}
        spellings = ("", top_level), (prefix, by_type.section(layer_type)), ("rope_scaling.", scaling)
        parameters = merged_rope(settings, *spellings, prefix=prefix, base_key=base_key or "")
        parameters.expect("truncate", True)  # transformers does not look for it under a layer type
        return read_rope(settings, head_dim, base=base, parameters=parameters)

    full = rope("full_attention", bases[0], "rope_theta", settings.section("rope_scaling"))
    return full, rope("sliding_attention", bases[1], sliding_base_key, {})


def rope_of_type(
    settings: Settings, kind: str, size: int, usual: Mapping[str, Any], fraction: float | None = None
) -> Rope:
    """That of one type of layer, in a family whose `rope_parameters` must be given by type, or else are the `usual`."""
    if settings.gguf and kind == "sliding_attention":
        dims = settings.whole("rope.dimension_count_swa", size, most=size)
        if dims % 2 or (fraction is None and dims != size):
            raise settings.invalid("rope.dimension_count_swa", "even" if fraction else f"that of a head, {size}")
        return Rope(dims, _base(settings, "rope.freq_base_swa", usual[kind]["rope_theta"]))
    if settings.gguf:
        return read_rope(settings, size)
    section = section_of_rope(settings, kind, usual)
    base = section.number("rope_theta")
    if section.raw("rope_type") != "proportional":
        return read_rope(settings, size, fraction=fraction, parameters=section)
    turning = int(section.number("partial_rotary_factor", 1.0, zero=True) * size // 2)
    if size % 2 or turning > size // 2:
        raise section.invalid("partial_rotary_factor", f"at most 1, of a head whose {size} channels make pairs")
    return Rope(size, base, scaling=ProportionalScaling(turning, section.number("factor", 1.0)))


def read_rope(
    settings: Settings,
    head_dim: int,
    *,
    base: float = 10000.0,
    pairing: Pairing = "halves",
    fraction: float | None = None,
    parameters: Settings | None = None,
) -> Rope:
    """`fraction` is the default part of a head that turns, in a family that allows a part."""
    if settings.gguf:
        return _gguf_rope(settings, head_dim, pairing)
    rope = parameters or rope_parameters(settings)
    if fraction is None:
        rope.expect("partial_rotary_factor", 1)
    dims = int(head_dim * rope.number("partial_rotary_factor", fraction or 1.0))
    if dims % 2 or not 0 < dims <= head_dim:
        raise CheckpointError(f"{settings.origin}: rope cannot turn {dims} of a head's {head_dim} channels in pairs")
    base = _base(rope, "rope_theta", base)
    scaling, gain = _scaling(settings, rope, dims)
    # For text, all three sections of a multimodal rope have the same position.
    rope.ignore("mrope_section", "mrope_interleaved", "original_max_position_embeddings", "finetuned")
    return Rope(dims, base, pairing, scaling, gain)


def _base(settings: Settings, key: str, default: float) -> float:
    if (base := settings.number(key, default)) <= 1:
        raise settings.invalid(key, "greater than 1")
    return base


def _scaling(settings: Settings, rope: Settings, dims: int) -> tuple[Scaling | None, float]:
    kind = rope.choice("rope_type", ("default", "linear", "llama3", "yarn", "longrope", "dynamic"), "default")
    if kind == "dynamic" and rope.optional_number("factor"):
        # Past the context, its base grows with each token, so that the keys in a cache and a whole text disagree.
        rope.idle_up_to("factor", settings.whole("max_position_embeddings"))
    if kind in ("default", "dynamic"):
        return None, 1.0
    if kind == "linear":
        return LinearScaling(rope.number("factor")), 1.0
    context = settings.whole("max_position_embeddings")
    original = rope.whole("original_max_position_embeddings", context, least=2)
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high < low:
            raise rope.invalid("high_freq_factor", f"at least low_freq_factor, {low}")
        return Llama3Scaling(rope.number("factor"), low, high, original), 1.0
    factor = rope.number("factor", context / original)
    if kind == "longrope":
        gain = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
        short, long = rope.numbers("short_factor", dims // 2), rope.numbers("long_factor", dims // 2)
        return LongRopeScaling(short, long, original), rope.number("attention_factor", gain)
    if rope.optional_number("attn_factor"):
        settings.note("YaRN's attn_factor is not applied: transformers reads only attention_factor")
    turning, all_dims = rope.optional_number("mscale"), rope.optional_number("mscale_all_dim")
    gain = yarn_gain(factor, turning) / yarn_gain(factor, all_dims) if turning and all_dims else yarn_gain(factor)
    fast, slow = rope.optional_number("beta_fast") or 32.0, rope.optional_number("beta_slow") or 1.0
    return YarnScaling(factor, original, fast, slow, rope.flag("truncate", True)), rope.number("attention_factor", gain)


def _gguf_rope(settings: Settings, head_dim: int, pairing: Pairing) -> Rope:
    dims = settings.whole("rope.dimension_count", head_dim, most=head_dim)
    if dims % 2:
        raise settings.invalid("rope.dimension_count", "even")
    settings.ignore("rope.scaling.finetuned")
    original = settings.whole("rope.scaling.original_context_length", settings.whole("max_position_embeddings"))
    gain = settings.number("rope.scaling.attn_factor", 1.0)
    kind = settings.choice("rope.scaling.type", ("linear", "none", "yarn", "longrope"), "linear")
    factor = settings.optional_number("rope.scaling.factor") or settings.optional_number("rope.scale_linear") or 1.0

    scaling: Scaling | None = None
    if kind == "yarn":
        settings.expect("rope.scaling.yarn_ext_factor", 1, -1)
        fast = settings.number("rope.scaling.yarn_beta_fast", 32.0)
        slow = settings.number("rope.scaling.yarn_beta_slow", 1.0)
        scaling = YarnScaling(factor, original, fast, slow, settings.flag("rope.scaling.yarn_truncate", True))
        gain *= yarn_gain(factor)
        if not settings.given("rope.scaling.yarn_truncate"):
            settings.note("GGUF cannot say whether YaRN's ramp is truncated; it is, as in llama.cpp")
        # The converter writes this for attention_factor, which transformers applies, and for attn_factor, which not.
        if stated := settings.optional_number("rope.scaling.yarn_attn_factor"):
            settings.note(
                f"yarn_attn_factor is not applied, as in llama.cpp; if the model's config had it as attention_factor, "
                f"set {settings.name('rope.scaling.attn_factor')} to {stated / yarn_gain(factor):.9g}"
            )
    elif kind != "none" and factor != 1:
        scaling = LinearScaling(factor)

    # The tables themselves are tensors: `with_constants` fills them in.
    long = "rope_factors_long.weight" in settings.tensors or "rope_factors_short.weight" in settings.tensors
    if long or kind == "longrope" or "rope_freqs.weight" in settings.tensors:
        if scaling is not None:
            raise settings.unsupported("rope.scaling.factor", "the file also has a table of rope factors")
        scaling = LongRopeScaling((), (), original) if long or kind == "longrope" else TableScaling(())
    return Rope(dims, _base(settings, "rope.freq_base", 10000.0), pairing, scaling, gain)
