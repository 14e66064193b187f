"""How far one model's predictions lie from another's, over a corpus or over the tokens of a base file."""

import heapq
import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxref.boundary.writing import writing
from jaxref.corpus.corpus import Corpus, Document
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.windows import Window, Windowing
from jaxref.errors import InputError
from jaxref.evaluation.distributions import Measures, Side, measure
from jaxref.evaluation.documents import named_windows
from jaxref.evaluation.estimates import Mean, Quantiles
from jaxref.evaluation.scoring import perplexity, require_finite
from jaxref.text.tokenizer import Tokenizer

CONTEXT_TOKENS = 12  # shown before each of the worst positions

Named = Iterable[tuple[Document, Window]]
Advance = Callable[[Window], None]


def compare(
    a: Side, b: Side, named: Named, tokenizer: Tokenizer | None, worst: int, batch: int | None, advance: Advance
) -> dict[str, Any]:
    """KL(a ‖ b) at each scored token, and the statistics of it. Ratios and differences are b's over a's."""
    means = {name: Mean() for name in ("kl", "top1", "a", "b", "difference")}
    kept: list[dict[str, Any]] = []
    ahead, behind = itertools.tee(named)
    with writing(f"a temporary file in {tempfile.gettempdir()}"), tempfile.TemporaryFile() as file:
        quantiles, windows = Quantiles(file), 0
        for found in measure([a, b], (window for _, window in ahead), batch):
            document, window = next(behind)
            require_finite(np.stack([found.loss, found.kl]), document.name)
            values = found.kl[1], found.top[0] == found.top[1], *found.loss, found.loss[1] - found.loss[0]
            for mean, each in zip(means.values(), values, strict=True):
                mean.add(window.kept(each))
            quantiles.add(window.kept(found.kl[1]))
            least = kept[-1]["kl"] if kept and len(kept) == worst else 0
            counted = window.places - window.first_scored
            largest = counted[np.argsort(-found.kl[1, counted])[:worst]].tolist()
            places = [_place(document, window, found, at, tokenizer) for at in largest if found.kl[1, at] > least]
            kept, windows = heapq.nlargest(worst, kept + places, key=lambda place: place["kl"]), windows + 1
            advance(window)
        ratio = perplexity(means["difference"].value)
        estimates = {
            "kl": (means["kl"].value, means["kl"].stderr),
            "kl_median": quantiles.quantile(0.5),
            "kl_p99": quantiles.quantile(0.99),
            "top1": (means["top1"].value, means["top1"].stderr),
            "perplexity_ratio": (ratio, ratio * means["difference"].stderr),
        }
        result: dict[str, Any] = {"tokens": quantiles.count, "windows": windows}
        for name, (value, stderr) in estimates.items():
            result |= {name: value, f"{name}_stderr": stderr if quantiles.count > 1 else math.nan}
        result |= {"kl_max": quantiles.quantile(1)[0], "worst": kept}
    for side in "ab":
        nll = means[side]
        result[side] = {"nll": nll.value, "nll_stderr": nll.stderr, "perplexity": perplexity(nll.value)}
    return result


def require_same_tokens(a: Encoder, b: Encoder) -> None:
    """A divergence between models whose ids mean different tokens would be a number without meaning."""
    if a.spec.vocab != b.spec.vocab:
        raise InputError(f"{a.name} has a vocabulary of {a.spec.vocab}, and {b.name} of {b.spec.vocab}")
    if a is b or not (a.optional_tokenizer and b.optional_tokenizer):
        return
    # The formats spell spaces and fill unused ids in their own ways, so only ordinary tokens' meanings count.
    added = {*a.tokenizer.backend.get_added_tokens_decoder(), *b.tokenizer.backend.get_added_tokens_decoder()}
    size = min(a.tokenizer.backend.get_vocab_size(), b.tokenizer.backend.get_vocab_size())
    for token in range(size):
        texts = [side.tokenizer.backend.id_to_token(token) for side in (a, b)]
        if texts[0] != texts[1] and token not in added and a.tokenizer.decode([token]) != b.tokenizer.decode([token]):
            raise InputError(
                f"the token {token} is {texts[0]!r} in {a.name} and {texts[1]!r} in {b.name}: "
                "give --tokenizer to read the text with one tokenizer all the same"
            )


def stored_windows(
    name: str, stored: Iterable[Window], corpus: Corpus | None, encoder: Encoder, windowing: Windowing
) -> Iterator[tuple[Document, Window]]:
    """A base file's windows. If a corpus is given too, it must begin with the same tokens."""
    own = named_windows(corpus, encoder, windowing) if corpus else None
    for number, window in enumerate(itertools.islice(stored, windowing.max_windows)):
        document, again = next(own, (None, None)) if own else (Document(name, None, ()), window)
        if document is None or again is None or not np.array_equal(again.tokens, window.tokens):
            raise InputError(
                f"window {number} of {name} has other tokens than the text: leave the text out to use the file's own"
            )
        yield document, again


def _place(
    document: Document, window: Window, found: Measures, index: int, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    at = window.first_scored + index
    ids = {"token": int(window.tokens[at]), "top_a": int(found.top[0, index]), "top_b": int(found.top[1, index])}
    before = window.tokens[max(0, at - CONTEXT_TOKENS) : at]
    place = {"kl": float(found.kl[1, index]), "file": document.file, "line": document.line}
    place |= {f"probability_{side}": math.exp(-loss) for side, loss in zip("ab", found.loss[:, index], strict=True)}
    texts = {"context": before} | {f"{name}_text": np.array([token]) for name, token in ids.items()}
    decode = tokenizer.decode if tokenizer else lambda tokens: " ".join(map(str, tokens))
    return place | {"position": window.offset + at} | ids | {name: decode(tokens) for name, tokens in texts.items()}
