from pathlib import Path

import jax
import pytest

MAPPINGS = Path("/proc/self/maps")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def quick_compiling():
    """Halves XLA's time, for tests of logic. The conformance and arithmetic cases are compiled as users' runs are."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def compilations():
    """A list that gains the name of each program that XLA is asked for."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def _release_programs():
    """Each compiled kernel is a memory mapping, and Linux gives a process about 65,000."""
    yield
    if MAPPINGS.exists() and MAPPINGS.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
