"""A dump's images: their pixels, the tower's sites and positions on three axes, shared out among its sequences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.boundary.tokens import check_range, whole_numbers
from jaxref.diagnosis.dumps.dump import Dump, DumpImages, GivenImages
from jaxref.diagnosis.dumps.padding import Padding
from jaxref.diagnosis.dumps.sites import at_site
from jaxref.diagnosis.dumps.values import Values, as_floats, without_batch
from jaxref.errors import InputError, UnsupportedError
from jaxref.kernels.span import Span
from jaxref.loading.vision import vision_of
from jaxref.running.images import patches_for
from jaxref.running.patches import Patches
from jaxref.running.placeholders import has_run, on_grids, placeholder_of, refuse_other_media, require_agreement
from jaxref.running.watching import MERGERS, all_sites, matching
from jaxref.spec import VISION, Spec

ADVICE = (
    "give the processor's outputs as images (in a file, image/NAME), or the engine's embedding, as the first of the "
    "layers or as the site `embedding`"
)


def feature_sites(spec: Spec) -> list[str]:
    """Those of the tower that the text model reads, in the order of `Seen.features`."""
    return [f"{VISION}.merger.out", *(f"{VISION}.deepstack.{level}.out" for level in range(vision_of(spec).deepstack))]


class ImagesApart:
    """Takes all that concerns images out of the arguments of `check`, so that the `rest` are those of text."""

    def __init__(self, spec: Spec, rows: Sequence[Any], given: Mapping[str, Any]) -> None:
        self._spec, self.rest = spec, dict(given)
        self._images, sites = self.rest.pop("images", None), given.get("sites")
        placeholder_of(spec, self._images)
        names = [name for name in sites if str(name).startswith(f"{VISION}.")] if isinstance(sites, Mapping) else []
        self.sites = {name: given["sites"][name] for name in names}
        if names and (others := {name: each for name, each in self.rest.pop("sites").items() if name not in names}):
            self.rest["sites"] = others
        self._axes = _by_axis(rows, given.get("position_ids"))
        if spec.vision or self._axes:
            self._rows = [without_batch("tokens", whole_numbers("tokens", row), 1) for row in rows]
            self._paddings = list(
                map(Padding.of, _by_row(given.get("attention_mask"), len(rows)), map(len, self._rows))
            )
        if self._axes:
            plain = list(map(_counting_tokens, self._axes, self._paddings))
            self.rest["position_ids"] = plain if len(plain) > 1 else plain[0]

    def given_to(self, by_row: Sequence[Sequence[Dump]]) -> list[Dump]:
        """The dumps of each row, which were made of the `rest`, with their images."""
        spec, dumps = self._spec, [(row, dump) for row, own in enumerate(by_row) for dump in own]
        found = [self._placeholders(row) for row in range(len(by_row))] if spec.vision else []
        if not (any(map(np.any, found)) and self._images != {}):
            return self._as_text(dumps)
        before = np.cumsum([0, *map(np.sum, found)])
        firsts = [before[row] + found[row][: _start(dump)].sum() for row, dump in dumps]
        patches, embedded = self._patches(), _embedded_rows(spec, [dump for _, dump in dumps], before[-1])
        # A placeholder alone may be one of some random tokens. If its embedding is all that it needs, that serves.
        serves = embedded and spec.vision and not (spec.vision.deepstack or spec.vision.refusal)
        if not (patches or self.sites or self._axes or serves or any(map(has_run, found))):
            return self._as_text(dumps)
        deepstack = feature_sites(spec)[1:]
        if any(dump.drafts for _, dump in dumps):
            raise UnsupportedError("a drafter is not judged on a sequence that has images: give it one of text alone")
        sites = {name: self._at_site(name, patches, before[-1]) for name in self.sites}
        given = GivenImages(patches, {feature_sites(spec)[0]: embedded} | sites if embedded else sites)
        if not patches and (lacking := [name for name in feature_sites(spec) if name not in given.sites]):
            advice = ADVICE + f", with the sites {', '.join(deepstack)}" * bool(deepstack)
            what = "no image" if len(lacking) == len(feature_sites(spec)) else f"neither pixels nor {lacking[0]}"
            raise InputError(f"the tokens have an image's placeholders, but the dump has {what}: {advice}")
        return [self._with_images(row, dump, given, first) for (row, dump), first in zip(dumps, firsts, strict=True)]

    def _placeholders(self, row: int) -> np.ndarray:
        return np.asarray(self._paddings[row].removed("tokens", self._rows[row]) == self._spec.placeholder)

    def _as_text(self, dumps: list[tuple[int, Dump]]) -> list[Dump]:
        if self._images or self.sites:
            token = vision_of(self._spec).token
            raise InputError(f"the dump has images, but its tokens have none of their placeholders, id {token}")
        for row, dump in dumps:
            require_agreement(self._spec, self._images, dump.tokens, np.True_, ADVICE)
            check_range(dump.tokens, self._spec.vocab)
            if (ids := self._ids(row, dump)) is not None and (ids != np.arange(len(dump.tokens))).any():
                raise InputError("position_ids has three axes that are not those of text, but the tokens have no image")
        return [dump for _, dump in dumps]

    def _patches(self) -> Patches | None:
        time, pairs = max(map(len, self._rows)), list(zip(self._rows, self._paddings, strict=True))
        tokens = np.stack([np.pad(row, (0, time - len(row))) for row in self._rows])
        real = np.array([(np.arange(time) >= each.start) & (np.arange(time) < each.stop) for each in self._paddings])
        refuse_other_media(self._spec, tokens, real)
        require_agreement(self._spec, self._images or {}, tokens, real)
        span = Span.of([padding.removed("tokens", row) for row, padding in pairs], time)
        return patches_for(self._spec, span, self._images) if self._images else None

    def _at_site(self, name: str, patches: Patches | None, tokens: int) -> Values:
        spec, array = self._spec, as_floats(name, self.sites[name])
        if name in feature_sites(spec):
            site = replace(spec.sites_of(None)["embedding"], name=name)
        elif name not in all_sites(spec):
            raise InputError(
                f"sites are given one by one, such as {matching(spec, name, VISION)[0]!r}, not as {name!r}"
            )
        elif patches is None:
            raise InputError(f"{name} can be judged only from the pixels: give the processor's outputs as images")
        else:
            site = all_sites(spec)[name][1]
        rows = tokens if patches is None or name.startswith(MERGERS) else len(patches.places)
        if site.time_axis == 1 and array.ndim == len(site.axes):  # a row for each image, perhaps with its padding
            array = array.reshape(-1, *array.shape[2:])
            if (ids := (self._images or {}).get("image_position_ids")) is not None and len(array) > rows:
                real = (whole_numbers("image_position_ids", ids) != -1).any(axis=-1).ravel()
                array = array[real] if len(real) == len(array) else array
        if len((values := at_site(name, site, array, Padding.of(None, rows))).array) != rows:
            raise InputError(f"{name} must have all its {rows} rows, and has {len(values.array)}")
        return values

    def _ids(self, row: int, dump: Dump) -> np.ndarray | None:
        """The engine's, [3, time], from the sequence's first."""
        if not self._axes:
            return None
        ids = self._axes[row][:, self._paddings[row].start + _start(dump) :][:, : len(dump.tokens)].astype(np.int64)
        return ids - ids[0, 0]

    def _with_images(self, row: int, dump: Dump, given: GivenImages, first: int) -> Dump:
        vision, ids = vision_of(self._spec), self._ids(row, dump)
        where, grids = dump.tokens == vision.token, None
        if vision.rope_axes and where.any():
            grids = _grids_from(given.patches, first, where.sum()) if given.patches else _grids_in(where, ids)
        images = DumpImages(given, slice(first, first + where.sum()), grids)
        if ids is not None:
            shifts = 0 if grids is None else on_grids(Span.of([dump.tokens], len(where)), where[None], grids)[0][0].T
            own = np.broadcast_to(np.arange(len(where)) + np.asarray(shifts), ids.shape)
            if len(wrong := np.flatnonzero((own != ids).any(axis=0))):
                images = replace(images, misplaced=(int(at := wrong[0]), ids[:, at].tolist(), own[:, at].tolist()))
        unbroken = int(np.flatnonzero(where)[-1]) + 1 if vision.sees_ahead and where.any() else 0
        return replace(dump, images=images, unbroken=unbroken)


def _start(dump: Dump) -> int:
    return dump.packed.start if dump.packed else 0


def _by_row(mask: Any, rows: int) -> list[Any]:
    if mask is not None and rows > 1 and (not hasattr(mask, "__len__") or len(mask) != rows):
        raise InputError(f"tokens is a batch of {rows} sequences, and attention_mask must have a row for each")
    return list(mask) if mask is not None and rows > 1 else [mask] * rows


def _by_axis(rows: Sequence[Any], position_ids: Any) -> list[np.ndarray] | None:
    """Each row's [3, time], if they have three axes. transformers may put the count of tokens before those."""
    if position_ids is None:
        return None
    if isinstance(position_ids, list | tuple) and len({np.size(row) for row in rows}) > 1:
        found = [whole_numbers("position_ids", each) for each in position_ids]
    elif (ids := whole_numbers("position_ids", position_ids)).ndim == 3:
        found = list(ids.swapaxes(0, 1))
    else:
        found = [ids] if len(rows) == 1 else list(np.atleast_1d(ids))
    if not all(each.ndim == 2 and len(each) in (3, 4) for each in found):
        return None
    if [each.shape[1] for each in found] != [np.shape(row)[-1] for row in rows]:
        raise InputError("position_ids on three axes must be [3, time] or [3, batch, time], with all the tokens")
    return [each[-3:] for each in found]


def _counting_tokens(axes: np.ndarray, padding: Padding) -> np.ndarray:
    """The position_ids of text. An image's may repeat, but only a sequence's first token has 0 on every axis."""
    index = np.arange(padding.time) - padding.start
    begins = np.maximum.accumulate(np.where((index > 0) & (index < padding.length) & ~axes.any(axis=0), index, 0))
    return (index - begins + np.where(begins, 0, axes[0, padding.start])).clip(0)


def _embedded_rows(spec: Spec, dumps: Sequence[Dump], count: int) -> Values | None:
    """Of all the placeholders, if the engine's embedding has them."""
    parts = list[Values]()
    for dump in dumps:
        if embedding := dump.embedding or dump.sites.get("embedding"):
            where = dump.tokens[-len(embedding.array) :] == spec.placeholder
            parts.append(Values(embedding.array[where], embedding.unit))
    rows = [each.array for each in parts]
    return replace(parts[0], array=np.concatenate(rows)) if sum(map(len, rows)) == count else None


def _grids_from(patches: Patches, first: int, count: int) -> np.ndarray:
    ends = np.cumsum(patches.grids.prod(axis=1))
    if not np.isin([first, first + count], [0, *ends]).all():
        raise InputError("position_ids starts a sequence in the middle of an image")
    return patches.grids[(ends > first) & (ends <= first + count)]


def _grids_in(where: np.ndarray, ids: np.ndarray | None) -> np.ndarray:
    """The rows and columns of each image, from the positions that the engine gave it."""

    def of_runs() -> Iterator[Any]:
        for start, stop in np.flatnonzero(np.diff(where, prepend=False, append=False)).reshape(-1, 2):
            if ids is None and stop > start + 1:
                raise InputError("without the pixels, this model's images need position_ids of the shape [3, time]")
            grid = np.ones(2, int) if ids is None else np.ptp(ids[1:, start:stop], axis=1) + 1
            if grid.prod() != stop - start:
                raise InputError(
                    f"the position_ids of the image at token {start} span {grid[0]} rows and {grid[1]} columns, "
                    f"but it has {stop - start} tokens"
                )
            yield grid

    return np.array(list(of_runs()))
