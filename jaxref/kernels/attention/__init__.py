"""Attention. `attend` is its one entry, and `formula.plain` is what every form computes."""

from jaxref.kernels.attention import fused, tiled
from jaxref.kernels.attention.formula import as_written, softcap
from jaxref.kernels.attention.late_cache import as_read, through_cache
from jaxref.kernels.attention.operands import UNLIMITED, Heads, Operands, Visibility
from jaxref.kernels.fusing import on_gpu
from jaxref.kernels.span import Span
from jaxref.kernels.watcher import Watcher, unwatched

__all__ = ["UNLIMITED", "Operands", "Visibility", "as_read", "attend", "softcap"]
WHOLE_SITES = "scores", "pattern", "compressed_scores", "compressed_pattern"  # which only the plain form ever holds


def attend(given: Operands, at: Watcher) -> Heads:
    form = as_written if at.whole.watched(*WHOLE_SITES) else _fast
    return at("attended", through_cache(form, given, at), operands=given)


def _fast(given: Operands, at: Watcher) -> Heads:
    if at.watched("scores") or not fused.handles(given):
        return tiled.attend(given, at.by_tile)

    def whole(arrays: tuple, visibility: Visibility) -> Operands:
        queries, rows, cache, sinks = arrays
        return Operands(queries, rows, cache, visibility, given.softcap, sinks)

    def in_one_kernel(arrays: tuple, visibility: Visibility, span: Span) -> Heads:
        own = whole(arrays, visibility)
        return fused.attend(own.queries, *own.by_position(span), own.softcap, own.sinks)

    def in_tiles(arrays: tuple, visibility: Visibility, span: Span) -> Heads:
        return tiled.attend(whole(arrays, visibility), unwatched)

    arrays = given.queries, given.rows, given.cache, given.sinks
    return on_gpu(in_one_kernel, in_tiles, arrays, given.visibility, at.span)
