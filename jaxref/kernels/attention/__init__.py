"""Attention. `attend` is its one entry, and `formula.plain` is what every form computes."""

from typing import Any

import jax

from jaxref.kernels.attention import fused, fused_backward, tiled
from jaxref.kernels.attention.formula import as_written, softcap
from jaxref.kernels.attention.late_cache import as_read, through_cache
from jaxref.kernels.attention.operands import UNLIMITED, Heads, Operands, Visibility
from jaxref.kernels.fusing import on_gpu, on_gpu_both_ways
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

    cap = given.softcap

    def whole(arrays: tuple, visibility: Visibility) -> Operands:
        queries, rows, cache, sinks = arrays
        return Operands(queries, rows, cache, visibility, cap, sinks)

    def for_kernels(arrays: tuple, visibility: Visibility, span: Span) -> tuple[tuple, Visibility]:
        own = whole(arrays, visibility)
        keys, values, visibility = own.by_position(span)
        return (own.queries, keys, values, own.sinks), visibility

    def in_one_kernel(arrays: tuple, visibility: Visibility, span: Span, totals: bool = True) -> fused.Attended:
        (queries, keys, values, sinks), visibility = for_kernels(arrays, visibility, span)
        return fused.attend(queries, keys, values, visibility, cap, sinks, with_totals=totals)

    def alone(arrays: tuple, visibility: Visibility, span: Span) -> Heads:
        return in_one_kernel(arrays, visibility, span, totals=False).heads

    def backward(arrays: tuple, attended: fused.Attended, gradient: Heads, *integers: Any) -> tuple:
        own, pull_back, visibility = jax.vjp(lambda arrays: for_kernels(arrays, *integers), arrays, has_aux=True)
        queries, keys, values, sinks = own
        return pull_back(fused_backward.gradients(queries, keys, values, visibility, cap, sinks, attended, gradient))[0]

    def in_tiles(arrays: tuple, visibility: Visibility, span: Span) -> Heads:
        return tiled.attend(whole(arrays, visibility), unwatched)

    arrays = given.queries, given.rows, given.cache, given.sinks
    if not fused_backward.handles(given):
        return on_gpu(alone, in_tiles, arrays, given.visibility, at.span)
    return on_gpu_both_ways(alone, (in_one_kernel, backward), in_tiles, arrays, given.visibility, at.span)
