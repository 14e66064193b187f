"""One sequence or a batch, with how its tokens were chosen, as a dump for each sequence."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.boundary.arrays import as_numpy
from jaxref.boundary.tokens import as_sequence, whole_numbers
from jaxref.diagnosis.dumps.drafts import taken_out
from jaxref.diagnosis.dumps.dump import Dump, as_dump
from jaxref.diagnosis.dumps.images import ImagesApart
from jaxref.diagnosis.dumps.logits import LOOSELY
from jaxref.diagnosis.dumps.packed_rows import unpacked
from jaxref.diagnosis.dumps.padding import Padding
from jaxref.diagnosis.dumps.sampling_rule import Rule
from jaxref.diagnosis.dumps.values import as_floats, without_batch
from jaxref.errors import InputError, UnsupportedError
from jaxref.spec import Spec

SETTINGS = ("greedy_from", "temperature", "top_k", "top_p")
LAYOUT = {"attention_mask", "positions", "position_ids"}
COLDEST, HOTTEST = 1e-3, 1e3


def as_dumps(spec: Spec, tokens: Any, **given: Any) -> list[Dump]:
    """Takes the arguments of `jaxref.check`. A setting is one number, or one for each sequence."""
    given = {name: value for name, value in given.items() if value is not None}
    images = ImagesApart(spec, tokens := sequences_of(tokens), given)
    given, of_row = images.rest, functools.partial(_of_row, spec, in_tower=bool(images.sites))
    if isinstance(given.get("layers"), list | tuple):
        given = {**given, "layers": [_with_batch_first(spec, each, tokens) for each in given["layers"]]}
    if len(tokens) == 1:
        return images.given_to([of_row(0, tokens[0], **given)])
    split = {name: _by_sequence(name, value, len(tokens)) for name, value in given.items()}
    dumps = []
    for number, own in enumerate(tokens):
        try:
            dumps.append(of_row(number, own, **{name: rows[number] for name, rows in split.items()}))
        except InputError as error:
            raise InputError(f"sequence {number}: {error}") from None
    return images.given_to(dumps)


def _with_batch_first(spec: Spec, layer: Any, tokens: Any) -> Any:
    """transformers gives Gemma 3n's streams as [streams, batch, time, width]."""
    leads = getattr(spec.head.hyper, "projected", False)
    if leads and tuple(getattr(layer, "shape", ())) == (spec.streams, len(tokens), np.size(tokens[0]), spec.width):
        return layer.swapaxes(0, 1).swapaxes(1, 2)
    return layer


def sequences_of(tokens: Any) -> Any:
    if isinstance(tokens, list | tuple) and tokens and np.ndim(tokens[0]):  # which may differ in length
        return tokens
    return tokens if (tokens := whole_numbers("tokens", tokens)).ndim == 2 else [tokens]


def with_settings(arrays: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A file's, with those of the command line, which must not contradict them."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name in given.keys() & arrays.keys():
        own = as_numpy(name, arrays[name])
        if own.dtype.kind not in "iuf" or not np.allclose(own, given[name], rtol=1e-6, atol=0):
            raise InputError(f"the file's {name} is not the {given[name]:g} of --{name.replace('_', '-')}: give one")
    return {**arrays, **given}


def _by_sequence(name: str, value: Any, count: int) -> list[Any]:
    if name == "sites" and isinstance(value, Mapping):
        rows = {site: _by_sequence(site, each, count) for site, each in value.items()}
        return [{site: each[number] for site, each in rows.items()} for number in range(count)]
    if not isinstance(value, list | tuple):
        value = as_numpy(name, value)
        if name in SETTINGS and value.size == 1:
            return [value] * count
    if name == "layers" and getattr(value, "ndim", 1) > 0:
        return [list(own) for own in zip(*(_by_sequence("each layer", each, count) for each in value), strict=True)]
    if (found := len(value) if getattr(value, "ndim", 1) else 0) != count:
        raise InputError(f"tokens is a batch of {count} sequences, but the first axis of {name} has {found}")
    return [each[None] if isinstance(each, np.ndarray) and each.ndim > 1 else each for each in value]


def _of_row(spec: Spec, row: int, tokens: Any, *, in_tower: bool, mask: Any = None, **arrays: Any) -> list[Dump]:
    """With sites `in_tower`, the tokens need nothing else."""
    greedy_from, *sampling = (_number(name, arrays.pop(name, None)) for name in SETTINGS)
    tokens = without_batch("tokens", whole_numbers("tokens", tokens), 1)
    padding, rule = Padding.of(arrays.get("attention_mask"), len(tokens)), _rule(*sampling)
    starts, position_ids = padding.sequences_in(arrays.get("position_ids"))
    if len(starts) > 1:
        arrays["position_ids"] = position_ids
    drafts, named = taken_out(spec, arrays, padding), "log_probs" in arrays
    if named and arrays.setdefault("logits", values := arrays.pop("log_probs")) is not values:
        raise InputError("give logits or log_probs, not both")
    if (chosen := _of_chosen_tokens(spec, len(tokens), arrays, named=named)) is not None:
        dump = _rollout(spec, tokens, chosen, mask, padding, starts, arrays)
        rule = rule or Rule(1.0, None, 1.0)
    elif mask is not None:
        raise InputError("mask goes with gradients, or with one log-probability for each sampled token")
    elif (greedy_from is not None or drafts or in_tower) and arrays.keys() <= LAYOUT:
        _require_plain_positions(padding, arrays)
        own = as_sequence(padding.removed("tokens", tokens), spec.vocab, spec.placeholder)
        dump = Dump(own, None, padding=padding.start)
    else:
        dump = as_dump(spec, tokens, **arrays)
    if greedy_from is not None:
        if greedy_from % 1 or not padding.start < greedy_from < padding.stop:
            span = f"from {padding.start + 1} to {padding.stop - 1}"
            raise InputError(f"greedy_from must be the first generated token's index, {span}, not {greedy_from:g}")
        dump = replace(dump, greedy_from=int(greedy_from) - padding.start)
    if drafts and (len(starts) > 1 or dump.origin):
        raise UnsupportedError("a draft is judged only for a whole sequence from position 0, and not in a packed row")
    dump = replace(_after(rule, dump) if rule else dump, drafts=drafts)
    return [dump] if len(starts) == 1 else [*unpacked(spec, dump, starts, row)]


def _require_plain_positions(padding: Padding, arrays: Mapping[str, Any]) -> None:
    for name in arrays.keys() & {"positions", "position_ids"}:
        if padding.origin_of(arrays[name]):
            raise InputError(f"{name} must start at 0 where only the chosen tokens are known")
        padding.rows_named_by(arrays[name], 0)


def _number(name: str, value: Any) -> float | None:
    if value is None:
        return None
    array = as_numpy(name, value)
    if array.size != 1 or array.dtype.kind in "bUSOc" or not math.isfinite(number := float(array.ravel()[0])):
        raise InputError(f"{name} must be one finite number for a sequence, not {str(value)[:40]}")
    return number


def _rule(temperature: float | None, top_k: float | None, top_p: float | None) -> Rule | None:
    """A temperature of 0 is a greedy choice, with which engines give the model's own log-probabilities."""
    if temperature and not COLDEST <= temperature <= HOTTEST:
        raise InputError(f"temperature must be 0, or from {COLDEST:g} to {HOTTEST:g}, not {temperature:g}")
    if top_k is not None and (top_k % 1 or top_k < -1):
        raise InputError(f"top_k must be a whole number, with 0 or -1 for no limit, not {top_k:g}")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {top_p:g}")
    if temperature == 0 or (temperature is None and top_k is None and top_p is None):
        return None
    return Rule(temperature or 1.0, int(top_k) if top_k and top_k > 0 else None, top_p or 1.0)


def _after(rule: Rule, dump: Dump) -> Dump:
    if (logits := dump.logits) is None:
        if rule != Rule(1.0, None, 1.0):
            raise InputError("temperature, top_k and top_p say how log-probabilities were taken, and there are none")
        return dump
    logits = replace(logits, temperature=rule.temperature)
    if (rule.top_k or rule.top_p < 1) and logits.array.shape[1] > 1:
        logits = replace(logits, drift=math.inf)  # a cut raises the whole row
    return replace(dump, logits=logits, sampling=rule)


def _of_chosen_tokens(spec: Spec, time: int, arrays: dict[str, Any], *, named: bool) -> np.ndarray | None:
    """The logits, if they are one log-probability for each of the last tokens, and not one row of the vocabulary's."""
    if "logits" not in arrays or "top_ids" in arrays:
        return None
    values = arrays["logits"] = as_floats("logits", arrays["logits"])
    if values.shape[:-1] not in ((), (1,)) or not values.ndim or values.size > time:
        return None
    with np.errstate(all="ignore"):
        is_a_row = values.size == spec.vocab and abs(np.log(np.exp(values, dtype=float).sum())) < LOOSELY
    if not named and ((values > LOOSELY).mean() > 0.25 or values.size == spec.vocab):
        return None
    return None if is_a_row else values.ravel()


def _rollout(
    spec: Spec,
    tokens: np.ndarray,
    values: np.ndarray,
    mask: Any,
    padding: Padding,
    starts: np.ndarray,
    arrays: dict[str, Any],
) -> Dump:
    if others := sorted(arrays.keys() - {"logits", *LAYOUT}):
        raise InputError(f"with {others[0]}, give the sampled tokens as top_ids, [rows, 1], beside their values")
    _require_plain_positions(padding, arrays)
    index = np.arange(len(tokens) - len(values), len(tokens))
    kept = (index > padding.start) & (index < padding.stop) & ~np.isin(index - padding.start, starts)
    if mask is not None:
        mask = without_batch("mask", as_numpy("mask", mask), 1)
        if len(mask) not in (len(values), len(tokens)) or not ((mask == 0) | (mask == 1)).all():
            raise InputError("mask must have a 0 or a 1 for each token, or for each log-probability")
        kept &= mask[-len(values) :] == 1
    if not kept.any():
        raise InputError("no log-probability is left to judge: each is of padding, of a first token, or masked")
    ids, rows = tokens[index[kept], None], index[kept] - padding.start - 1
    if (values[kept] > LOOSELY).mean() > 0.25:
        raise InputError("log-probabilities cannot be above 0, and many of these are: they may be losses or logits")
    dump = as_dump(spec, padding.removed("tokens", tokens), values[kept, None], top_ids=ids, positions=rows)
    return replace(dump, notes=(), padding=padding.start)
