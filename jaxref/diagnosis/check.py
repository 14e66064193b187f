"""`jaxref.check`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxref.diagnosis.drafts.check import CheckWithDrafts
from jaxref.diagnosis.dumps.batches import as_dumps
from jaxref.diagnosis.dumps.depth import INNER, depth_of
from jaxref.diagnosis.dumps.drafts import has_drafts
from jaxref.diagnosis.precisions import Precision
from jaxref.diagnosis.reports.forward import Report
from jaxref.hooks.modes import Activations, KVStorage, StateStorage
from jaxref.loading.first_layers import first_layers
from jaxref.loading.opening import spec_of
from jaxref.reference import AnyModel, Setup, resolve
from jaxref.running.executor import Executor
from jaxref.running.provenance import assumptions


def check(
    model: AnyModel,
    tokens: Any,
    logits: Any = None,
    layers: Any = None,
    *,
    precision: Precision | str,
    top_ids: Any = None,
    sites: Mapping[str, Any] | None = None,
    draft_logits: Any = None,
    attention_mask: Any = None,
    positions: Any = None,
    position_ids: Any = None,
    log_probs: Any = None,
    mask: Any = None,
    temperature: Any = None,
    top_k: Any = None,
    top_p: Any = None,
    greedy_from: Any = None,
    images: Mapping[str, Any] | None = None,
    activations: Activations | str | None = None,
    kv: KVStorage | str | None = None,
    state: StateStorage | str | None = None,
    cause: bool = True,
) -> Report:
    """Says whether an engine differs from float64 by rounding alone or by a fault, and if by a fault, where.

    Any one of `logits`, `layers`, `sites`, `log_probs` and `greedy_from` is enough. Each array has a row for every
    token, or only for the last ones, and may be of NumPy, torch, JAX or MLX. A batch gets one pooled verdict. Its
    arrays have a first axis of sequences (the second, in `layers`), or are lists, whose sequences may differ in length.

    Args:
        model: From `jaxref.load`, or a name. Or a `Reference` without hooks or flips, which brings its roundings,
            context and budget, and is left as it is.
        tokens: The ids that the engine read, [time].
        logits: Its logits or log-probabilities, [rows, vocab]. An entry of -inf is unknown.
        layers: Its residual stream after each block, [layers, rows, width], or transformers' `hidden_states`. With
            these, the report finds smaller faults and names the layer. Without logits, they may be only the first ones.
        precision: What the engine computes in: "f32", "f16", "bf16", "tf32", "llama.cpp", "llama.cpp-blas" or
            "llama.cpp-no-blas".
        top_ids: [rows, k]. `logits` is then [rows, k] too, and holds the log-probabilities of these ids. They are
            the likeliest tokens, and perhaps the one that came next.
        sites: Values inside the blocks, by the names and in the shapes of `jaxref.sites`. The report names the first
            one that is wrong.
        draft_logits: Its drafter's, [time - 1, vocab] as from `jaxref.draft`, or the last rows of those. The model must
            have been loaded with the drafter, unless it is named and has its own.
        attention_mask: [time]: 0 for padding at either end, which is left out.
        positions: [rows]: for each row of `logits`, the index of its token, if they are not the last ones.
        position_ids: [time]: the positions that the engine gave the tokens, if they start above 0 with nothing before
            them, or if the row is packed, with a 0 where each sequence starts. The report still counts from the row's
            first token.
        log_probs: [n]: the log-probability that the engine gave to each of the last n tokens, as in a rollout. In
            another shape it stands for `logits`.
        mask: [time] or [n]: 0 for the tokens whose `log_probs` mean nothing, such as a tool's output.
        temperature: By which the logits were divided before the log-probabilities were taken.
        top_k: How many tokens the sampler kept. 0 and -1 mean all.
        top_p: The share of the probability that it kept.
        greedy_from: The index of the first token that the engine chose greedily. All the later ones were too.
        images: The processor's outputs, as in `jaxref.forward`. In their place, `layers` may begin with the engine's
            embedding, and then `position_ids` is [3, time] for a model whose rope has three axes.
        activations: How the engine further rounds what its matrices read, such as "fp8".
        kv: How it rounds its cache, such as "q8_0".
        state: How it rounds its recurrent memories.
        cause: On a fault, also search for its cause.

    Returns:
        The report, which prints as text. Its verdict is "inconclusive" if too little could be judged.

    Examples:
        >>> report = jaxref.check(model, tokens, out.logits, out.hidden_states, precision="bf16")
        >>> report.verdict, report.first_layer, report.cause
        ('fault', 11, 'attention_scale')
    """
    arrays = {"logits": logits, "log_probs": log_probs, "layers": layers, "top_ids": top_ids, "sites": sites}
    layout = {"attention_mask": attention_mask, "positions": positions, "position_ids": position_ids, "mask": mask}
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "greedy_from": greedy_from}
    given = {name: value for name, value in (arrays | layout | sampling).items() if value is not None}
    given |= {} if images is None else {"images": images}
    drafts = has_drafts(given := given | ({} if draft_logits is None else {"draft_logits": draft_logits}))
    depth = _depth(model, given | {"tokens": tokens}) if given.keys() <= INNER and not drafts else None
    executor, arithmetic, context, *_ = _setup(model, depth, drafter=drafts)
    modes = {"activations": activations, "kv": kv, "state": state}
    arithmetic = replace(arithmetic, **{name: mode for name, mode in modes.items() if mode is not None})
    dumps = as_dumps(executor.spec, tokens, **given)
    if depth:
        notes = [f"Of the model: {note}." for note in assumptions(executor.spec)]
        dumps = [replace(each, notes=(*each.notes, *notes)) for each in dumps]
    steps = CheckWithDrafts(executor, dumps, precision, arithmetic, context)
    return steps.with_cause(steps.verdict()) if cause else steps.verdict()


def _depth(model: AnyModel, arrays: Mapping[str, Any]) -> int | None:
    if isinstance(model, str | os.PathLike):
        spec = spec_of(model)
    elif "layers" in arrays:
        spec = _setup(model, None).executor.spec
    else:
        return None  # it is open already
    return depth_of(spec, arrays, lambda layers: _setup(model, layers).executor)


def _setup(model: AnyModel, layers: int | None, *, drafter: bool = False) -> Setup:
    """Of the model's first so many `layers`, or of all."""
    if isinstance(model, str | os.PathLike):
        return resolve(model, "check", layers=layers, drafter=drafter)
    setup = resolve(model, "check", ("roundings", "context", "budget"))
    whole = setup.executor
    return (
        setup._replace(executor=Executor(first_layers(whole.weights, layers), budget=whole.budget)) if layers else setup
    )
