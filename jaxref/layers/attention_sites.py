"""The sites that every kind of attention has."""

from collections.abc import Iterable

from jaxref.layers.declaration import Declarations, Feature, Holds, Site, site


def window_site(window: int) -> Site:
    return site("window", "how many keys a query sees, its own among them", Holds.WINDOW).given(window=window)


def softmax_sites(
    heads: int, value_dim: int, masks: Iterable[Feature], cap: float | None = None, group_size: int | None = None
) -> Declarations:
    """The `masks` decide which keys are seen. With a `group_size`, there are compressed keys too."""
    axes: dict = {"batch": None, "heads": heads, "time": None}
    meaning = "scale q · k after any softcap, before the mask"
    yield site("scores", meaning, Holds.SCORES, **axes, keys=None).given(softcap=cap)
    if group_size:
        scores = site("compressed_scores", "the same for compressed keys", **axes, groups=None)
        yield scores.given(group_size=group_size, steps=2)
    yield site("pattern", "the softmax. Column j is position j", Holds.PATTERN, **axes, keys=None).given(
        features=tuple(masks)
    )
    if group_size:
        pattern = site("compressed_pattern", "the rest of it. Column j is group j", **axes, groups=None)
        yield pattern.given(group_size=group_size)
    yield site("attended", "the values, weighted by the pattern", Holds.ATTENDED, heads=heads, dim=value_dim)
