"""`jaxref eval` as a function, which also takes an edited model and hooks."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from jaxref.boundary.tokens import positive
from jaxref.checkpoint.locate import ModelName
from jaxref.corpus.corpus import Corpus, rows_of
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.files import with_first
from jaxref.corpus.protocols import DEFAULT_WINDOW
from jaxref.corpus.windows import Windowing
from jaxref.errors import CapacityError, InputError
from jaxref.evaluation import evaluating
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.kernels.residues.choice import Product, products
from jaxref.reference import AnyModel, resolve
from jaxref.running.devices import choose_dtype
from jaxref.running.options import Options
from jaxref.running.watching import Hooks


def evaluate(
    model: AnyModel,
    data: ModelName | Iterable[ModelName] | Iterable[Mapping[str, Any]],
    *,
    tokenizer: ModelName | None = None,
    hooks: Hooks | None = None,
    window: int | None = None,
    stride: int | None = None,
    max_windows: int | None = None,
    bos: bool | None = None,
    arithmetic: Arithmetic = EXACT,
    dtype: Any = None,
    batch: int | None = None,
    product: Product | None = None,
    generate: bool = False,
    draft: bool = False,
) -> dict[str, Any]:
    """Scores a corpus, as `jaxref eval` does. It also takes an edited model, and hooks.

    Args:
        model: A folder, a file or a hub id, or a `Model`. Or a `Reference`, which brings its roundings, hooks,
            context and budget.
        data: A path, a list of paths, or records such as `{"text": "Some words."}`.
        tokenizer: The checkpoint whose tokenizer to use. The default is the model's own.
        hooks: As in `jaxref.forward`. A hook sees one window at a time, without its last token.
        window: The tokens in a window. The default is 512.
        stride: Start a window every so many tokens. By default, windows of running text do not overlap.
        max_windows: Score only the first so many windows.
        bos: Whether to open text with the BOS token. By default, the tokenizer decides.
        arithmetic: The roundings to make, as an engine does.
        dtype: "float64" or "float32". The default is float64, and float32 on a TPU.
        batch: Windows at once on each device. The default is what fits.
        product: "auto", "native" or "residues", as in `jaxref.products`.
        generate: Also answer each record greedily, and give the share of exact matches as `exact_match`.
        draft: Also give the acceptance rates of the model's drafter. A model that is named brings its own.

    Returns:
        What `jaxref eval --json` prints, such as `perplexity`, `nll` and `tokens`, and the hooked sites as `hooks`.

    Examples:
        >>> jaxref.evaluate("HuggingFaceTB/SmolLM2-135M-Instruct", [{"text": "The tide was out."}])["documents"]
        1
    """
    first, items = with_first([data] if isinstance(data, str | os.PathLike | Mapping) else rows_of(data))
    if first is None:
        raise InputError("there is no data to score")
    inputs: list[Any] = [list(items) if generate else items] if isinstance(first, Mapping) else list(items)
    if not isinstance(first, Mapping):
        if not all(isinstance(each, str | os.PathLike) for each in inputs):
            raise InputError("data must be paths, or records such as {'text': 'Some words.'}")
        inputs = list(map(os.fspath, inputs))
    own_drafter = draft and isinstance(model, str | os.PathLike)
    setup = resolve(model, "evaluate", ("roundings", "context", "hooks", "budget"), drafter=own_drafter)
    executor, encoder, context = setup.executor, Encoder(setup.executor.weights, tokenizer, bos), setup.context
    size = min(DEFAULT_WINDOW, context or DEFAULT_WINDOW) if window is None else positive("window", window)
    if context and size > context:
        raise CapacityError(f"a window of {size} tokens exceeds the declared context of {context}")
    watch, batch = setup.watching(hooks), None if batch is None else positive("batch", batch)
    declared = bool(window or context)
    windowing = Windowing(window=size, stride=stride, max_windows=max_windows, bos=encoder.bos)
    with products(product), Corpus(inputs) as corpus:
        rounding = setup.rounding(arithmetic)
        options = Options(context or size, choose_dtype(dtype), rounding, watch=watch, declared=declared)
        result = evaluating.evaluate(
            corpus, executor, encoder, windowing, options, batch=batch, generate=generate, draft=draft
        )
        return result | {"hooks": list(watch.patches)}
