import gc
import os
import tempfile
from pathlib import Path

import jax
import pytest

import jaxref

MAPPINGS = Path("/proc/self/maps")
OPTIMISED_FOLDERS = ("peers", "package")
# XLA splits a program to compile its parts on several cores, but each worker has one. That costs a quarter of its time.
IN_ONE_PART = "--xla_cpu_parallel_codegen_split_count=1"


def _set_for_subprocesses_too(option, value):
    jax.config.update(option, value)
    os.environ[option.upper()] = str(value)


def pytest_addoption(parser):
    parser.addoption("--product", default="auto", help="the form of float64 products, in the tests' own process")


def pytest_configure(config):
    """Most of the suite's time is XLA's, so the workers and their subprocesses share what they compile."""
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        folder = tempfile.TemporaryDirectory(prefix="jaxref-programs-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        _set_for_subprocesses_too("jax_compilation_cache_dir", folder.name)
    _set_for_subprocesses_too("jax_persistent_cache_min_compile_time_secs", 0)
    _set_for_subprocesses_too("jax_traceback_in_locations_limit", 0)
    if IN_ONE_PART not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{IN_ONE_PART} {flags}".strip()


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all the imported modules again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Tests of logic skip most of XLA's optimisations, which halves its time. The others compile as users' runs do."""
    optimised = item.get_closest_marker("optimised") or item.path.parent.name in OPTIMISED_FOLDERS
    quick = not optimised or "quick_compiling" in item.fixturenames
    if not quick and jax.config.read("jax_disable_most_optimizations"):
        jax.clear_caches()  # in memory, jit does not tell the two kinds of program apart
    _set_for_subprocesses_too("jax_disable_most_optimizations", quick)


@pytest.fixture(autouse=True)
def _product(request):
    with jaxref.products(request.config.getoption("product")):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def quick_compiling():
    """Asks for quick compiling where it is not the default. `pytest_runtest_setup` looks for it."""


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
