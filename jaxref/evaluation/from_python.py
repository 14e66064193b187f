"""`jaxref eval` as a function, which also takes an edited model and hooks."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from jaxref.boundary.tokens import positive
from jaxref.checkpoint.locate import ModelName
from jaxref.errors import InputError
from jaxref.evaluation import evaluating
from jaxref.held import subject_of
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.model import Model
from jaxref.running.devices import choose_dtype
from jaxref.running.options import Options
from jaxref.running.watching import Hooks, Watch
from jaxref.text.corpus import Corpus, rows_of
from jaxref.text.files import with_first
from jaxref.text.protocols import DEFAULT_WINDOW
from jaxref.text.windows import Windowing


def evaluate(
    model: Model | ModelName,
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
) -> dict[str, Any]:
    """Scores a corpus, as `jaxref eval` does. It also takes an edited model, and hooks.

    Args:
        model: A folder, a file or a hub id, or a `Model`.
        data: A path, a list of paths, or records such as `{"text": "Some words."}`.
        tokenizer: The checkpoint whose tokenizer to use. A `Model` holds none, so for text it needs this.
        hooks: As in `jaxref.forward`. A hook sees one window at a time, without its last token.
        window: The tokens in a window. The default is 512.
        stride: Start a window every so many tokens. By default, windows of running text do not overlap.
        max_windows: Score only the first so many windows.
        bos: Whether to open text with the BOS token. By default, the tokenizer decides.
        arithmetic: The roundings to make, as an engine does.
        dtype: "float64" or "float32". The default is float64, and float32 on a TPU.
        batch: Windows at once on each device. The default is what fits.

    Returns:
        What `jaxref eval --json` prints, such as `perplexity`, `nll` and `tokens`, and the hooked sites as `hooks`.

    Examples:
        >>> name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> jaxref.evaluate(jaxref.load(name), [{"text": "The tide was out."}], tokenizer=name)["documents"]
        1
    """
    first, items = with_first([data] if isinstance(data, str | os.PathLike | Mapping) else rows_of(data))
    if first is None:
        raise InputError("there is no data to score")
    inputs: list[Any] = [items] if isinstance(first, Mapping) else list(items)
    if not isinstance(first, Mapping):
        if not all(isinstance(each, str | os.PathLike) for each in inputs):
            raise InputError("data must be paths, or records such as {'text': 'Some words.'}")
        inputs = list(map(os.fspath, inputs))
    subject, size = (
        subject_of(model, tokenizer, bos, {}),
        positive("window", DEFAULT_WINDOW if window is None else window),
    )
    watch, batch = Watch.of(subject.spec, hooks), None if batch is None else positive("batch", batch)
    options = Options(size, choose_dtype(dtype), arithmetic, watch=watch, declared=window is not None)
    windowing = Windowing(window=size, stride=stride, max_windows=max_windows, bos=subject.bos)
    with Corpus(inputs) as corpus:
        return evaluating.evaluate(corpus, subject, windowing, options, batch=batch) | {"hooks": list(watch.patches)}
