"""Joins the processes of a run on several hosts. All read the same text and reach the same result; the first writes."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src.clusters import ClusterEnv  # no public function says which coordinator JAX would find
from jax.experimental import multihost_utils

from jaxref.errors import InputError, JaxrefError

PATIENCE = 300  # seconds, as is JAX's default
LOST = "a host has died or cannot be reached, so the run has ended. With --out, the same command resumes it"


@contextlib.contextmanager
def joined(coordinator: str | None, processes: int | None, process_id: int | None, detect: bool) -> Iterator[None]:
    """Enter it before any other use of JAX. A cluster is given in full, or left for JAX to `detect`.

    With neither there is no cluster, and nothing looks for one.
    """
    given = [part is not None for part in (coordinator, processes, process_id)]
    if any(given) and not all(given) and not detect:
        raise InputError("give --coordinator, --processes and --process-id together, or --distributed")
    if coordinator is not None:
        host, _, port = coordinator.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise InputError(f"--coordinator must be HOST:PORT, not {coordinator!r}")
    if processes is not None and not 0 <= (process_id or 0) < processes:
        raise InputError(f"--process-id must be from 0 to one less than --processes, which is {processes}")
    if coordinator is None and not detect:
        yield
        return
    _initialize(coordinator, processes, process_id, detect)
    # Gloo and NCCL announce their connections on standard output, which is for the result alone.
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not any(sign in str(error) for sign in ("Gloo", "NCCL", "UNAVAILABLE", "DEADLINE_EXCEEDED")):
            raise
        raise JaxrefError(f"{LOST} ({_first_line(error)})") from None
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _initialize(coordinator: str | None, processes: int | None, process_id: int | None, detect: bool) -> None:
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    # In jax 0.12, hosts whose programs differ only in their source locations wait for each other for ever.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        address = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
        if not address:
            address, *_ = ClusterEnv.auto_detect_unset_distributed_params(
                None, processes, process_id, None, None, PATIENCE
            )
        if address is None:
            raise ValueError("none was found")
        method = None if detect else "deactivate"
        # The coordinator has no authentication, and by default JAX has it listen on every interface.
        jax.distributed.initialize(
            address, processes, process_id, cluster_detection_method=method, coordinator_bind_address=address
        )
    except (ValueError, RuntimeError) as error:
        advice = "give --coordinator, --processes and --process-id" if detect else "check --coordinator"
        raise InputError(f"cannot join a cluster ({_first_line(error)}): {advice}") from None


def is_first() -> bool:
    return jax.process_index() == 0


def from_first(work: Callable[[], Any]) -> Any:
    """Does `work` on the first host. Every host gets its result, through JSON, or raises its refusal."""
    if jax.process_count() == 1:
        return work()
    try:
        answer = {"result": work()} if is_first() else {}
    except JaxrefError as error:
        answer = {"refusal": str(error)}
    data = np.frombuffer(json.dumps(answer).encode(), np.uint8).astype(np.int32)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    data = multihost_utils.broadcast_one_to_all(data if is_first() else np.zeros(size, np.int32))
    answer = json.loads(np.asarray(data, np.uint8).tobytes())
    if "refusal" in answer:
        raise InputError(answer["refusal"])
    return answer["result"]


def require_agreement(settings: dict[str, Any]) -> None:
    """Hosts that differ would mix two runs, or wait for each other for ever."""
    if jax.process_count() == 1:
        return
    digests = [hashlib.sha256(json.dumps(value).encode()).digest() for value in settings.values()]
    every = multihost_utils.process_allgather(np.array([np.frombuffer(digest, np.int32) for digest in digests]))
    agreed = (every == every[0]).all(axis=(0, 2))
    if differing := [name for name, same in zip(settings, agreed, strict=True) if not same]:
        raise InputError(f"the hosts were not given the same {', '.join(differing)}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
