"""Tells glibc what to do with large freed buffers. That affects the whole process, so it must be allowed first."""

import ctypes
import functools
import os
import platform
import threading

# The parameters of mallopt.
TRIM_THRESHOLD, TOP_PAD, MMAP_THRESHOLD = -1, -2, -3
_ALLOWED = threading.Event()


def allow_tuning() -> None:
    """For a program that owns its process. Whoever has set glibc's own variables keeps their settings."""
    if _is_glibc() and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        _ALLOWED.set()


@functools.cache
def reuse_freed_memory() -> None:
    """By default they go back to the system, and each block then pays for fresh pages. This takes effect once."""
    _set({TRIM_THRESHOLD: 128 << 20, TOP_PAD: 64 << 20, MMAP_THRESHOLD: 63 << 20})  # a thread's heap holds 64 MiB


def return_freed_memory() -> None:
    """Under a budget they must go back, or each thread's heap would keep weights that were freed."""
    reuse_freed_memory()  # spent now, so that it cannot undo this later
    _set({TRIM_THRESHOLD: 4 << 20, TOP_PAD: 1 << 20, MMAP_THRESHOLD: 4 << 20})


def release_free_pages() -> None:
    """For when work of another kind begins: what one thread's heap has kept is of no use to another thread."""
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _set(parameters: dict[int, int]) -> None:
    if _ALLOWED.is_set():
        for parameter, value in parameters.items():
            ctypes.CDLL(None).mallopt(parameter, value)
