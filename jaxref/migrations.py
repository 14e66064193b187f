"""Reads what earlier releases stored. Nothing else in jaxref knows that there were any."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from jaxref.architectures.settings import Reading
from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.layers.block import FEED_FORWARD, MIXER, Block
from jaxref.layers.declaration import changed_fields, fields_of
from jaxref.layers.gated_delta import GatedDelta
from jaxref.layers.norm import BLOCKS_NORM, Norm
from jaxref.spec import HeadGate, Spec

# Up to 0.2.0, evaluation records knew a model by its spec's repr, which left out these fields unless they were set.
SHOWN_IF_SET = {
    "Attention": "norm key_scale paired_rows value_dim value_scale value_norm values_from_keys leaves takes clip",
    "Experts": "latent latent_bias epsilon least_sum router_scale router_softcap latent_norms",
    "ChannelDelta": "floor",
    "FeedForward": "gated multipliers limit limits_activated cutoff",
    "GatedDelta": "norm apart most_beta",
    "Head": "bias",
    "LatentAttention": "unturned_dim indexer choice temperature sinks gate",
    "NgramEmbedding": "norm streams",
    "Norm": "gains",
    "Rope": "trailing long_gain",
    "SinkhornConnections": "most_write least_write",
    "Spec": "learned_positions layer_inputs embedding_epsilon",
    "Temperature": "offset",
}
UNKNOWN_THEN = {"limit", "towers", "vision"}  # of a Spec. They change no result of its own layers

# The notes with which releases passed over settings that are now refused, by the key and its value.
RETIRED_NOTES = {
    "norm_topk_prob is True": "norm_topk_prob is not applied: transformers ignores it in DeepSeek-V2",
    "norm_topk_prob is False": (
        "norm_topk_prob is not applied: transformers always renormalises DeepSeek-V4's routing weights"
    ),
    "attn_logit_softcapping is": (
        "attn_logit_softcapping is not applied: transformers and llama.cpp ignore it in Gemma 3"
    ),
    "final_logit_softcapping is": "final_logit_softcapping is not applied: transformers' multimodal Gemma 3 ignores it",
}
MIMO_NOTE = re.compile(r"^(layer_types|mlp_layer_types|rms_norm_eps|rope_parameters|a setting of its own)(?= is )")
MOST_NEW_NOTES = 4  # for one model, since its folder was written
NO_CHANGES: dict[str, Any] = {"overrides": {}, "ignored_keys": []}
UNSTATED_IN_TALLY: dict[str, Any] = {"records_digest": None, "accuracy": {}, "token_accuracy": None, "matches": {}}
SKIPPED_UNSTATED = ("readme", "licen", "citation", "dataset_", "state.json", "cache-")  # by 0.2.0, in a folder
JSON_LINES = re.compile(r".*\.(jsonl|ndjson|jsonlines|json)(\.gz)?", re.IGNORECASE)

Stored = Mapping[str, Any]


class ReleasedReading(Reading):
    """Follows transformers, as the releases did, where a config is now refused."""

    refused = False

    def refuse(self, key: str, error: UnsupportedError) -> None:
        self.refused = True
        self.notes += [note for sign, note in RETIRED_NOTES.items() if sign.startswith(key) and sign in str(error)]


def released_format(run: Stored, paths: Iterable[str]) -> str | None:
    """0.1.0 recorded no format, and read all but JSON Lines as prose. Whether that is still so is checked by counts."""
    if not run or "format" in run or run.get("field"):
        return None
    return None if any(map(JSON_LINES.fullmatch, paths)) else "text"


def record_window(run: Stored, today: int | None) -> int | None:
    """Releases cut long records into windows."""
    return None if run and "record_window" not in run else today


def run_settings(run: Stored, now: Stored, is_same_model: Callable[[Stored], bool]) -> dict[str, Any]:
    """An evaluation's `run.json` in today's terms. What it did not record is taken to be as it is `now`."""
    unknown = {name: now.get(name) for name in ("declared_window", "asked_roundings", "format")}
    settings = unknown | NO_CHANGES | {"columns": {}, "per_token": False} | dict(run)
    if run["format_version"] > 1:
        return settings
    if settings.get("model") != now["model"] and is_same_model(settings):
        settings |= {"model": now["model"]} | _with_remedy(settings, now)
    unmarked = [
        {"file": each["file"], "sha256": each["sha256"]} if each["file"].lower().startswith(SKIPPED_UNSTATED) else each
        for each in now["inputs"]
    ]
    return settings | ({"inputs": now["inputs"]} if settings.get("inputs") == unmarked else {})


def released_texts(spec: Spec, run: Stored, changes: Stored, spec_under: Callable[..., Spec]) -> Iterator[str]:
    """What a release may have hashed for this spec. Its notes were part of that, and some have come or gone since.

    `spec_under(overrides, ignored keys, reading)` describes the model's settings again.
    """
    versions = [spec.notes]
    with contextlib.suppress(JaxrefError):
        own = spec_under(changes["overrides"], changes["ignored_keys"], Reading).notes
        then = spec_under(run["overrides"], run["ignored_keys"], ReleasedReading).notes
        if spec.family == "mimo_v2_flash":
            then = tuple(MIMO_NOTE.sub("what transformers takes in its place", note) for note in then)
        versions.append((*then, *spec.notes[len(own) :]))
    before, _, after = released_text(dataclasses.replace(spec, notes=("\0",))).partition(repr(("\0",)))
    for new in range(MOST_NEW_NOTES + 1):
        for notes in versions:
            yield from (f"{before}{kept}{after}" for kept in itertools.combinations(notes, max(len(notes) - new, 0)))


def bake_manifest(manifest: Stored, now: Stored, describe: Callable[[Stored, Reading], Spec]) -> dict[str, Any]:
    """A `bake.json` in today's terms. Where it states no BOS, the corpus's digest covers that."""
    settings = {"bos": now["bos"]} | NO_CHANGES | dict(manifest)
    with contextlib.suppress(JaxrefError):  # of another base, which is reported as that
        if describe(manifest["base"]["settings"], reading := ReleasedReading()).limit or reading.refused:
            return settings | _with_remedy(settings, now)
    return settings


def bake_readings(manifest: Stored, paths: Iterable[str]) -> list[tuple[str | None, bool | None]]:
    """0.1.0 recorded neither its format nor BOS. Its digest tells which of these it had."""
    if not manifest or manifest.keys() >= {"today", "bos"}:
        return []
    return list(
        itertools.product(dict.fromkeys([released_format(manifest["recipe"], paths), None]), (None, False, True))
    )


def bake_settings(manifest: Stored) -> dict[str, Any]:
    """What a bake began with, in today's terms. Its anchor held it to the base on the corpus, until version 3."""
    if not manifest or manifest["format_version"] >= 3:
        return dict(manifest.get("recipe", {}))
    lacking = {"mix_records": False, "add_end_token": False, "pack": 0, "warm_up": 0.0, "rehearsal": 0}
    own: dict[str, Any] = {"prune": {"weaken": True, "heal_steps": 0}, "lora": {"weaken": False}}
    return lacking | own.get(str(manifest["recipe"].get("recipe")), {}) | manifest["recipe"]


def bake_defaults(manifest: Stored) -> dict[str, Any]:
    """The command that began a bake must resume it, though it left settings to defaults that have changed since."""
    if not manifest or manifest["format_version"] >= 3:
        return {}
    stated = manifest["recipe"]
    changed = "recipe", "shuffle", "anchor", "held_out", "eval_every", "polish_steps", "polish_rate", "adapter_share"
    return {name: value for name, value in bake_settings(manifest).items() if name in changed or name not in stated}


def bake_sampling(manifest: Stored, seed: int) -> dict[str, Any] | None:
    """With these arguments, `generate` draws what `prune` did before version 3, so its bakes end as they would have."""
    random = np.random.default_rng(seed)

    def with_noise(logits: Any) -> Any:
        # As bytes, since JAX calls back on a thread that is not in x64 mode.
        shape, dtype = (len(logits), 1, logits.shape[-1], 1), logits.dtype
        result = jax.ShapeDtypeStruct((*shape[:-1], dtype.itemsize), np.uint8)
        noise = io_callback(lambda: random.gumbel(size=shape).astype(dtype).view(np.uint8), result, ordered=True)
        return logits + jax.lax.bitcast_convert_type(noise, dtype)

    return {"hooks": {"logits": with_noise}} if bake_defaults(manifest) else None


def bake_cuts_records(manifest: Stored) -> bool:
    return bool(manifest) and "longest_record" not in manifest["recipe"]


def _with_remedy(then: Stored, now: Stored) -> dict[str, Any]:
    """A config that is now refused needs further changes, in order to stay the model that it was."""
    overrides, ignored = then["overrides"], then["ignored_keys"]
    only_more = now["overrides"] | overrides == now["overrides"] and {*ignored} <= {*now["ignored_keys"]}
    return {name: now[name] for name in NO_CHANGES} if only_more else {}


def released_text(part: Any, block_norm: Norm | None = None) -> str:
    """A spec as 0.1.0 and 0.2.0 wrote it out, in order to hash it."""
    if isinstance(part, Block):
        return _written("Block", _block_fields(part), part.norm)
    if isinstance(part, HeadGate):
        return repr(part.per)
    if isinstance(part, dict):
        return _written("SecondMixer", part, block_norm)
    if isinstance(part, tuple):
        return f"({', '.join(released_text(each, block_norm) for each in part)}{',' * (len(part) == 1)})"
    if not dataclasses.is_dataclass(part) or isinstance(part, type):
        return repr(part)
    stated_its_norm = type(part) is GatedDelta and part.apart  # in OLMo, where it may happen to equal the block's
    for field in dataclasses.fields(part):
        if field.default == BLOCKS_NORM and getattr(part, field.name) == block_norm and not stated_its_norm:
            part = dataclasses.replace(part, **{field.name: BLOCKS_NORM})
    optional = {name for kind in type(part).__mro__ for name in SHOWN_IF_SET.get(kind.__name__, "").split()}
    unset = optional - changed_fields(part).keys() | (UNKNOWN_THEN if isinstance(part, Spec) else set())
    return _written(
        type(part).__name__, {name: each for name, each in fields_of(part).items() if name not in unset}, block_norm
    )


def _written(kind: str, fields: Mapping[str, Any], block_norm: Norm | None) -> str:
    return f"{kind}({', '.join(f'{name}={released_text(value, block_norm)}' for name, value in fields.items())})"


def _block_fields(block: Block) -> dict[str, Any]:
    mixer, ffn, ngram, ssm, layer_input = map(block.sublayer, (MIXER, FEED_FORWARD, "ngram", "ssm", "layer_input"))
    first = mixer or ffn or block.sublayers[0]
    fields: dict[str, Any] = {"mixer": block.mixer, "feed_forward": block.feed_forward, "norm": block.norm}
    fields |= {"output_norms": first.output_norm is not None, "residual_scale": (ffn or first).scale}
    fields |= {"hyper": first.join.hyper, "ngram": ngram and dataclasses.replace(ngram.layer, streams=1)}  # type: ignore[type-var]
    scales = ssm and {"input_scales": (first.input_scale, ssm.input_scale), "output_scales": (first.scale, ssm.scale)}
    if_set = {
        "input_norms": False if first.join.norm is None else None,
        "parallel": ffn and ffn.beside,
        "second_mixer": {"layer": ssm.layer, **scales} if ssm and scales else None,
        "layer_input": layer_input and layer_input.layer,
        "scaled_output": block.sublayers[-1].rescales or None,
    }
    return fields | {name: value for name, value in if_set.items() if value is not None}
