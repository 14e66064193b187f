import json
import signal
import socket
from unittest.mock import create_autospec

import jax
import numpy as np
import pytest
from jax._src.clusters import ClusterEnv

import jaxref
from jaxref.errors import InputError, UnsupportedError
from jaxref.evaluation.hosts import joined
from jaxref.running.devices import choose_dtype
from tests.evaluation.tiny import (
    CONFORMANCE,
    TEXT,
    WINDOW,
    in_windows,
    oracle_logits,
    oracle_losses,
    oracle_nll,
    refusal,
    result,
    with_tokenizer,
)
from tests.loading.test_adapter import adapter_for

PATIENCE = 600  # only so that a fault fails a test instead of hanging it


@pytest.mark.thorough
def test_four_devices_give_the_result_of_one(python, tmp_path):
    ids = np.random.default_rng(0).integers(0, 256, 5 * WINDOW - 3)
    np.save(tmp_path / "ids.npy", ids)
    adapter_for(model := with_tokenizer(tmp_path / "model"), tmp_path / "adapter")
    questions = [{"prompt": TEXT[start : start + 34], "choices": ["a", "bc", "def"][start:]} for start in (0, 1)]
    (tmp_path / "asked.jsonl").write_text("\n".join(map(json.dumps, questions)))
    flags = "--xla_force_host_platform_device_count=4"
    process = python("-m", "tests.evaluation.on_four_devices", tmp_path / "ids.npy", XLA_FLAGS=flags)
    out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, err
    found = json.loads(out)

    for name, case, devices in [("copies", "llama", 4), ("shares", "qwen3_moe", 4), ("streamed", "llama", 1)]:
        assert (found[name]["devices"], found[name]["windows"]) == (devices, 5)
        assert found[name]["nll"] == pytest.approx(oracle_nll(ids, CONFORMANCE / case), rel=0, abs=1e-12)
    in_chunks = np.mean([oracle_losses(window, CONFORMANCE / "qwen3_5") for window in in_windows(ids[:66], 33)])
    assert found["chunks"]["nll"] == pytest.approx(in_chunks, rel=0, abs=1e-12)
    alone = result("eval", model, tmp_path / "asked.jsonl", "--adapter", tmp_path / "adapter", "--batch", 1)
    assert (found["choices"]["devices"], found["choices"]["nll"]) == (4, pytest.approx(alone["nll"], rel=0, abs=1e-12))
    assert found["held"] == 0.25
    assert "--shard-weights" in found["over budget"]
    assert (found["itself"]["kl"], found["itself"]["b"]["devices"]) == (0, 4)
    assert found["itself"]["b"]["nll"] == pytest.approx(oracle_nll(ids), rel=0, abs=1e-12)
    expected = [oracle_logits(ids[:5])[-1], oracle_logits(ids[5:7])[-1]]
    np.testing.assert_allclose(found["decoded"], expected, rtol=0, atol=1e-11)
    expected = [[oracle_logits(row)] for row in ids[:16].reshape(4, 4)]
    np.testing.assert_allclose(found["pmap"], expected, rtol=0, atol=1e-11)


def two_hosts(python, arguments, programs=(("-m", "jaxref"),) * 2, own=((), ())):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = "--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", 2
    hosts = [python(*programs[host], *arguments, *own[host], *cluster, "--process-id", host) for host in range(2)]
    return [(*host.communicate(timeout=PATIENCE), host.returncode) for host in hosts]


@pytest.mark.parametrize("dies", [0, 1])
@pytest.mark.thorough
def test_a_host_that_dies_ends_the_run_and_it_resumes(python, model, text, tmp_path, dies):
    arguments = "eval", model, text, "--window", WINDOW, "--batch", 1, "--out", tmp_path / "out", "--json"
    programs = [("-m", "jaxref")] * 2
    programs[dies] = "-m", "tests.evaluation.dying", "SIGKILL", 3
    ends = two_hosts(python, (*arguments, "--shard-weights"), programs)
    out, err, status = ends[1 - dies]
    assert ends[dies][2] == -signal.SIGKILL
    assert (status, out) == (2, "")
    assert "a host has died" in err and "Traceback" not in err

    if dies:
        ends = two_hosts(python, arguments)
        assert [status for _, _, status in ends] == [0, 0]
        first, second = (json.loads(out) for out, _, _ in ends)
        assert first == second and (first["hosts"], first["devices"]) == (2, 2)
    else:
        first = result(*arguments[:-1])
    assert first["resumed_windows"] in (2, 4) and first["windows"] == 5
    assert first["nll"] == pytest.approx(oracle_nll(TEXT.encode()), rel=0, abs=1e-12)


@pytest.mark.thorough
def test_hosts_that_disagree_are_refused(python, model, text):
    for out, err, status in two_hosts(python, ("eval", model, text), own=[("--window", 40), ("--window", 41)]):
        assert (status, out) == (2, "")
        assert "the hosts were not given the same window" in err


@pytest.mark.parametrize("given", ["by flag", "by variable", "by a cluster"])
def test_the_coordinator_listens_only_on_its_own_address(monkeypatch, given):
    """JAX is stood in for, so nothing listens and nothing is looked for."""
    address, asked = "first-host.invalid:1234", {}

    def initialize(*_, **options):
        asked.update(options)
        raise RuntimeError("stopped")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    found = address if given == "by a cluster" else None
    monkeypatch.setattr(
        ClusterEnv,
        "auto_detect_unset_distributed_params",
        create_autospec(ClusterEnv.auto_detect_unset_distributed_params, return_value=(found, 2, 0, None)),
    )
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", address * (given == "by variable"))
    cluster = joined(address, 2, 0, False) if given == "by flag" else joined(None, None, None, True)
    with pytest.raises(InputError, match="stopped"), cluster:
        pass
    assert asked["coordinator_bind_address"] == address


def test_nothing_looks_for_a_cluster_unasked(model, text, monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("it looked for a cluster"))
    assert result("eval", model, text, "--window", WINDOW)["hosts"] == 1


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--devices 0", "--devices must be"),
        ("--devices 999", "--devices must be"),
        ("--processes 2", "together"),
        ("--coordinator 127.0.0.1 --processes 2 --process-id 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --processes 2 --process-id 2", "--process-id must be"),
    ],
)
def test_impossible_devices_and_clusters_are_refused(model, text, flags, named):
    assert named in refusal("eval", model, text, *flags.split())


def test_float32_is_close_and_audited(model, text):
    exact = result("eval", model, text, "--window", WINDOW)
    narrow = result("eval", model, text, "--window", WINDOW, "--dtype", "float32")
    assert (exact["dtype"], exact["audit"], narrow["dtype"]) == ("float64", None, "float32")
    assert 0 < abs(narrow["nll"] - exact["nll"]) < 1e-5
    audit, windows = narrow["audit"], in_windows(TEXT.encode())
    expected = np.concatenate([oracle_losses(windows[number]) for number in audit["windows"]])
    assert (len(audit["windows"]), audit["tokens"]) == (2, len(expected))
    assert audit["nll_float64"] == pytest.approx(expected.mean(), rel=0, abs=1e-12)
    assert audit["difference"] == pytest.approx(audit["nll"] - expected.mean(), rel=0, abs=1e-12)
    assert 0 < abs(audit["difference"]) <= audit["max_token_difference"] < 1e-4
    assert result("eval", model, text, "--window", WINDOW, "--dtype", "float32", "--audit", 0)["audit"] is None


def test_a_tpu_takes_float32_by_default_and_float64_from_residues(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert choose_dtype(None) == np.float32
    assert choose_dtype("float64") == np.float64
    with jaxref.products("native"), pytest.raises(UnsupportedError, match="no float64 products"):
        choose_dtype("float64")
