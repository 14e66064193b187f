"""Looks for a wrong scale, a missing path or other weights of the tokens. A cause must leave only rounding."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxref.diagnosis.backward.targets import Target
from jaxref.diagnosis.backward.verdicts import Gradients
from jaxref.diagnosis.causes.hypotheses import Cause
from jaxref.diagnosis.findings import factor_in_words
from jaxref.hooks.sites import Holds
from jaxref.kernels.span import pad_time

# Where a backward pass has a term of its own to forget. The others are on the only path to one of these.
CUT_SITES = (Holds.VARIANCE, Holds.PRODUCT, Holds.ACTIVATED, Holds.ROUTE_WEIGHTS, Holds.UPDATE)
STRETCHES, FITTED_ENTRIES = 48, 1 << 16  # of tokens, each of which costs a backward pass; and of all the gradients
NO_WEIGHT, ALIKE = 1e-7, 0.05  # of the largest weight
NOTHING_FITS = (
    "No wrong scale, missing path or weighting of the tokens fits. "
    "Next, give the kernels around {} to `check_function`, with their operands and their outputs' gradients."
)


def find_gradient_cause(judged: Gradients) -> Cause:
    return next(_causes(judged), Cause(None, NOTHING_FITS.format(judged.faulty[0].name)))


def _causes(judged: Gradients) -> Iterator[Cause]:
    faulty = judged.faulty
    if any(judged.findings[target.name].non_finite for target in faulty):
        return
    factor, doubt = _common_factor(judged)
    scaled = abs(factor) > doubt and _fits(judged, judged.targets, factor=factor)
    if scaled and len(faulty) > 1:
        yield _scaled("Every gradient", factor, doubt, _wrong_count(judged, factor, doubt))
    yield from _tied_share(judged)
    if scaled:
        yield _scaled("Every gradient", factor, doubt, _wrong_count(judged, factor, doubt))
    yield from _missing_path(judged)
    if abs(factor) > doubt and _fits(judged, faulty, factor=factor):
        yield _scaled("Each faulty gradient", factor, doubt)
    if not any(target.given.any() for target in faulty):
        yield Cause("missing_path", "The faulty gradients are all zero: the backward pass never reaches them.")
    yield from _loss_weights(judged)


def _scaled(subject: str, factor: float, doubt: float, reason: str = "") -> Cause:
    return Cause("scale", f"{subject} is {factor_in_words(factor, doubt)} times the right one{reason}.", factor=factor)


def _common_factor(judged: Gradients) -> tuple[float, float]:
    """The faulty gradients' scale, in which those with the finer floor count for more, and how far off that may be."""
    findings = [judged.findings[target.name] for target in judged.faulty]
    known = [(1 + each.scale_error, each.smallest_scale) for each in findings if each.smallest_scale]
    if not known:
        return 0.0, 0.0
    factors, doubts = np.array(known).T
    factor = float(np.average(factors, weights=doubts**-2))
    return factor, float(doubts.min() * abs(factor))


def _wrong_count(judged: Gradients, factor: float, doubt: float) -> str:
    counted, tokens = int(np.count_nonzero(judged.loss.shares)), judged.standard.simulator.context
    reasons = {
        counted / (tokens - 1): f"a mean over all {tokens - 1} next tokens, of which the mask counts {counted}",
        counted / tokens: f"a mean over all {tokens} tokens, where the loss has {counted} terms",
        float(counted): f"a sum over the {counted} terms of the loss instead of their mean",
    }
    nearest = min(reasons, key=lambda expected: abs(expected - factor))
    return f", as from {reasons[nearest]}" if abs(nearest - factor) < doubt and nearest != 1 else ""


def _tied_share(judged: Gradients) -> Iterator[Cause]:
    tables = [target for target in judged.faulty if target.place is None and "embedding" in target.roles]
    if not judged.standard.simulator.spec.head.tied or len(tables) < len(judged.faulty):
        return
    heads = judged.run(tables, cut=(None, "embedding"))
    lookups = {name: judged.gauges[name].exact - share for name, share in heads.items()}
    for lacking, shares in (("the tied head's", heads), ("the lookup's", lookups)):
        if _fits(judged, tables, shares):
            yield Cause("missing_path", f"The embedding is also the head, and its gradient lacks {lacking} share.")


def _missing_path(judged: Gradients) -> Iterator[Cause]:
    """Cuts each site of the first faulty place in turn. What lies below may have the same fault, and more."""
    place = judged.faulty[0].place
    own = [target for target in judged.targets if target.place == place]
    for site in reversed(judged.standard.simulator.spec.sites_of(place).values()):
        if site.holds in CUT_SITES:
            cut = judged.run(own, cut=(place, site.name))
            if _fits(judged, own, {name: judged.gauges[name].exact - each for name, each in cut.items()}):
                name = site.name if place is None else f"{place}.{site.name}"
                yield Cause("missing_path", f"The gradients are as if none went back through {name} ({site.meaning}).")


def _loss_weights(judged: Gradients) -> Iterator[Cause]:
    """A gradient is linear in the tokens' weights. They are fitted to some of its entries, and judged by all."""
    loss, count, targets = judged.loss, judged.standard.simulator.context - 1, judged.targets
    own, random = np.asarray(loss.shares)[0, :count], np.random.default_rng(0)
    # Where a stretch has several tokens, the usual mistakes are no sum of stretches.
    usual = [own, own > 0, np.append(own[1:], 0), np.append(0, own[:-1])] * (count > STRETCHES)
    basis = np.array(
        [*usual, *(np.arange(count) * STRETCHES // count == each for each in range(STRETCHES))], np.float64
    )
    most = FITTED_ENTRIES // len(targets)
    entries = {each.name: random.choice(each.given.size, min(each.given.size // 2, most), False) for each in targets}

    def weighted(weights: np.ndarray) -> Any:
        return loss._replace(shares=pad_time(weights[None], loss.shares.shape[1]))

    def sample(gradients: Mapping[str, np.ndarray]) -> np.ndarray:
        """In floors."""
        return np.hstack(
            [
                gradients[name].flat[at].astype(np.float64) * judged.gauges[name].over_floor(np.ones(1))
                for name, at in entries.items()
            ]
        )

    basis = basis[basis.any(axis=1)]
    responses = np.transpose([sample(judged.run(targets, weighted(each))) for each in basis])
    weights = np.linalg.lstsq(responses, sample({each.name: each.given for each in targets}))[0] @ basis
    weights *= np.abs(weights) > NO_WEIGHT * np.abs(weights).max()
    if weights.any() and not Gradients(judged.standard, weighted(weights), targets, judged.forward).faulty:
        worst, alike = int(np.abs(weights - own).argmax()), np.ptp(weights) < ALIKE * np.abs(weights).max()
        words = f"token {worst + 1} has a share of {weights[worst]:.3g} in the loss, instead of {own[worst]:.3g}"
        how = "all alike" if alike else "otherwise"
        yield Cause("loss_weights", f"The gradients fit if the backward pass weighs the tokens {how}: {words}.", "head")


def _fits(
    judged: Gradients, targets: Sequence[Target], lacking: Mapping[str, np.ndarray] | None = None, factor: float = 1
) -> bool:
    mended = (each.given.astype(np.float64) / factor + (lacking[each.name] if lacking else 0) for each in targets)
    return not any(judged.finding(each.name, given).faulty for each, given in zip(targets, mended, strict=True))
