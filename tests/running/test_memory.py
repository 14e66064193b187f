"""The default budget follows the memory that there is."""

import os

import pytest

from jaxref.running import budget, memory

GIB = 1 << 30
MACHINE = {"proc/meminfo": f"MemFree: 5 kB\nMemAvailable:   {250 << 20} kB\n"}
JOB, OLD = "sys/fs/cgroup/jobs/memory", "sys/fs/cgroup/memory/memory"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 0.7 * 256),
        (MACHINE, 0.7 * 256),
        ({"proc/meminfo": f"MemAvailable: {50 << 20} kB"}, 0.8 * 50),
        (MACHINE | {"sys/fs/cgroup/memory.max": "max"}, 0.7 * 256),
        (MACHINE | {"sys/fs/cgroup/memory.max": 10 * GIB}, 0.7 * 10),
        (MACHINE | {f"{OLD}.limit_in_bytes": 10 * GIB, f"{OLD}.usage_in_bytes": 5 * GIB}, 0.8 * 5),
        (
            MACHINE
            | {"proc/self/cgroup": "0::/jobs/mine\n", f"{JOB}.max": 40 * GIB, f"{JOB}.current": 39 * GIB}
            | {f"{JOB}.stat": f"anon 1\ninactive_file {6 * GIB}\nactive_file {3 * GIB}\n"},
            0.8 * 10,
        ),
    ],
)
def test_on_a_host(files, expected, tmp_path, monkeypatch):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(memory, "SYSTEM", tmp_path)
    monkeypatch.setattr(memory, "accelerator_memory", lambda: None)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": GIB, "SC_PHYS_PAGES": 256}.get)
    assert budget.default_budget() == pytest.approx(expected * GIB)


@pytest.mark.parametrize(("in_use", "expected"), [(0, 0.7 * 60), (30, 0.8 * 30)])
def test_on_an_accelerator_it_leaves_room_for_what_is_there(in_use, expected, monkeypatch):
    class Card:
        def memory_stats(self):
            return {"bytes_limit": 60 * GIB, "bytes_in_use": in_use * GIB}

    monkeypatch.setattr(memory.jax, "local_devices", lambda: [Card()])
    assert budget.default_budget() == pytest.approx(expected * GIB)
