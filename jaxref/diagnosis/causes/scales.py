"""Some value or weight that is a multiple of the model's, and vectors that are dropped, shifted or rounded."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxref.diagnosis.causes.casts import NARROW_TYPES, significant_bits
from jaxref.diagnosis.causes.hypotheses import GENERAL, Change, Dial, Hypothesis, Part, Proposal
from jaxref.diagnosis.engine.faults import Faults, takes_a_factor
from jaxref.hooks.sites import Holds, Site
from jaxref.layers.declaration import Use, Weight
from jaxref.spec import Spec

SLIGHTLY = 1.01
NO_SINK = -1e4

Vectors = Callable[[Weight], bool]  # some of the gains, biases and sinks


def of_attention() -> Dial:
    def at(factor: float) -> Hypothesis:
        change = _at_sites(lambda site: site.holds is Holds.QUERY, factor)
        return Hypothesis("attention_scale", f"attention's scale is {factor:.9g} times the model's", change)

    return Dial(at, 1.0, (SLIGHTLY, 0.25, 4.0))


def of_values(parts: Sequence[Part]) -> Iterator[Dial]:
    """A matrix is scaled by scaling what it reads. What it gives is the same dial, unless it has a bias."""
    for part in parts:
        biased = any(each.use is Use.BIAS for each in part.weights)
        # The first of the ends' sites is the embedding's.
        for site in filter(takes_a_factor, part.sites[part.place is None :]):
            if site.holds is not Holds.QUERY and (biased or site.holds is not Holds.PRODUCT):
                is_head = part.place is None and site.role == part.sound.part.head.role
                matrix = "head's" if is_head else site.role
                subject = f"the {_spoken(matrix)} matrix" if matrix else f"the value at {site.name}"
                yield _dial(subject, functools.partial(_at_sites, _named(site.name)))
    # Behind the norms, dividing the embedding has the same effect on the logits, and is the simpler fault.
    updates = functools.partial(_at_sites, lambda site: site.holds is Holds.UPDATE)
    yield _dial("what each sublayer adds", updates, handicap=GENERAL**2)
    for use, noun in ((Use.GAIN, "the gain of "), (Use.BIAS, ""), (Use.SINKS, "")):
        for name, chosen in _groups(parts, use):
            yield _dial(noun + name, functools.partial(_edited, chosen, 0.0))


def of_embedding(spec: Spec, part: Part, with_head: bool) -> Iterator[Dial]:
    """Its usual faults are far from 1: the model's factor left out, or the root of the width put in."""
    embedding, far = _named(part.sites[0].name), (1 / spec.embedding_scale, spec.width**0.5)
    yield _dial("the embedding", functools.partial(_at_sites, embedding), *far, in_embedding=True)
    if with_head and spec.head.tied:
        change = functools.partial(_at_sites, lambda site: embedding(site) or site.role == spec.head.role)
        yield _dial("the table that the embedding and the head share", change)


def of_expert(parts: Sequence[Part], expert: int) -> Iterator[Dial]:
    def change(name: str, factor: float) -> Change:
        return lambda part: (faults := _at_sites(_named(name), factor)(part)) and faults.replace(expert=expert)

    for site in {site.name: site for part in parts for site in part.sites}.values():
        if takes_a_factor(site) and site.by_route and site.holds is not Holds.OPERAND:
            yield _dial(f"expert {expert}'s value at {site.name}", functools.partial(change, site.name))


def _dial(
    subject: str, change: Callable[[float], Change], *far: float, handicap: float = GENERAL, in_embedding: bool = False
) -> Dial:
    def at(factor: float) -> Hypothesis:
        return Hypothesis(
            "scale", f"{subject} is {factor:.9g} times the model's", change(factor), handicap, in_embedding
        )

    return Dial(at, 1.0, (SLIGHTLY, *far), signed=True, subject=subject)


def _named(name: str) -> Callable[[Site], bool]:
    return lambda site: site.name == name


def _at_sites(chosen: Callable[[Site], bool], factor: float) -> Change:
    def change(part: Part) -> Faults | None:
        found = [chosen(site) for site in part.sites]
        return part.sound.replace(factors=np.where(found, factor, 1.0) * part.sound.factors) if any(found) else None

    return change


def of_vectors(parts: Sequence[Part]) -> Iterator[Proposal]:
    for name, chosen in _groups(parts, Use.GAIN):
        yield Hypothesis("norm_offset", f"the gain of {name} lacks its 1", _edited(chosen, -1.0, 1.0))
        yield Hypothesis("norm_offset", f"the gain of {name} has a 1 added", _edited(chosen, 1.0, 1.0))
    for name, chosen in _groups(parts, Use.BIAS):
        yield Hypothesis("dropped_bias", f"{name} is dropped", _edited(chosen, 0.0, 0.0))
    for words, term in (("left out", NO_SINK), ("0", 0.0)):
        change = _edited(lambda each: each.use is Use.SINKS, term, 0.0)
        yield Hypothesis("sinks", f"attention's sinks are {words}", change)


def narrow_gains(parts: Sequence[Part]) -> Iterator[Hypothesis]:
    def rounded(chosen: Vectors, bits: int) -> Change:
        def change(part: Part) -> Faults | None:
            found = np.array([chosen(each) for each in part.sound.declared], bool)
            return part.narrowed(vector_bits=bits * found) if found.any() else None

        return change

    for name, chosen in _groups(parts, Use.GAIN):
        for dtype in NARROW_TYPES.values():
            words = f"the gain of {name} is rounded to {np.dtype(dtype).name}"
            yield Hypothesis("precision", words, rounded(chosen, significant_bits(dtype)))


def _edited(chosen: Vectors, term: float, factor: float) -> Change:
    def change(part: Part) -> Faults | None:
        found = np.array([chosen(each) for each in part.sound.declared], bool)
        vectors = np.where(found[:, None], [factor, term], part.sound.vectors)
        return part.sound.replace(vectors=vectors) if found.any() else None

    return change


def _groups(parts: Sequence[Part], use: Use) -> Iterator[tuple[str, Vectors]]:
    """The vectors of one use, with their names: each alone, those that an engine may treat alike, and all."""
    weights = {each.name: (each, part) for part in parts for each in part.weights if each.use is use}
    groups = {frozenset([role]): _spoken_vector(*weights[role]) for role in sorted(weights)}
    noun, kin = {Use.GAIN: "norm", Use.BIAS: "bias"}.get(use, ""), dict[tuple[str, str | None], list[str]]()
    for role, (weight, part) in weights.items():
        kin.setdefault((weight.sublayer, _read_before(weight, part)), []).append(role)
    for roles in kin.values():
        *others, last = (_spoken(role).removesuffix(f" {noun}") for role in roles)
        groups.setdefault(frozenset(roles), f"every {', '.join(others)} and {last} {noun}")
    yield from ((name, functools.partial(_is_among, roles)) for roles, name in groups.items())

    def every(each: Weight) -> bool:
        """Also those of later stages. Some gains are stored whole, whatever the family does with the others."""
        return each.use is use and (use is not Use.GAIN or each.offset is not None)

    if noun:
        yield f"every {noun}", every


def _is_among(roles: frozenset[str], weight: Weight) -> bool:
    return weight.name in roles


def _read_before(vector: Weight, part: Part) -> str | None:
    """What the last matrix before a vector in its sublayer reads. It is the same for the query's and the key's."""
    earlier = part.weights[: part.weights.index(vector)]
    matrices = [each.name for each in earlier if each.is_matrix and each.sublayer == vector.sublayer]
    return next((site.call for site in part.sites if [site.role] == matrices[-1:]), None)


def _spoken_vector(weight: Weight, part: Part) -> str:
    return f"the {'final ' * (part.place is None and weight.use is Use.GAIN)}{_spoken(weight.name)}"


def _spoken(role: str) -> str:
    return role.replace("_", " ")
