"""Starts real servers on loopback, with their telemetry, cloud features and update checks off."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from jaxref.diagnosis.servers.connection import Connection
from jaxref.errors import InputError

ROOT = Path(__file__).resolve().parents[2]
HOST, LONGEST_START = "127.0.0.1", 600
OFFLINE = dict.fromkeys(
    ["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK", "DO_NOT_TRACK", "OLLAMA_NO_CLOUD"],
    "1",
)


def installed(variable, folder, program):
    path = Path(os.environ.get(variable) or ROOT / folder) / "bin" / program
    if not path.exists():
        pytest.fail(f"there is no {path}: run `make test-peers`, or set {variable} to an install prefix")
    return path


@contextlib.contextmanager
def started(*command, ready="/health", **variables):
    """Yields the server's URL and environment once `ready` answers. It has an empty home, and PORT is a free port."""
    with socket.create_server((HOST, 0)) as free:
        port = str(free.getsockname()[1])
    url, command = f"http://{HOST}:{port}", [port if each == "PORT" else str(each) for each in command]
    with tempfile.TemporaryDirectory() as home, open(Path(home) / "log", "wb") as log:
        environment = OFFLINE | {"PATH": os.environ["PATH"], "HOME": home, "HF_HUB_CACHE": home, "OMP_NUM_THREADS": "1"}
        environment |= {name: value.replace("PORT", port) for name, value in variables.items()}
        # In a group of its own, so that the processes which it starts end with it.
        with subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True) as process:
            try:
                deadline = time.monotonic() + LONGEST_START
                while not _answers(url, ready):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(f"{command[0]} did not start:\n{Path(log.name).read_text()[-1500:]}")
                    time.sleep(0.5)
                yield url, environment
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _answers(url, path):
    try:
        Connection(url, 10).ask(path)
    except InputError:
        return False
    return True


@contextlib.contextmanager
def llama_server(model, *options):
    program = installed("JAXREF_LLAMA_CPP", ".llama.cpp", "llama-server")
    options = "--host", HOST, "--port", "PORT", "--offline", "-c", 4096, "-np", 4, "-t", 1, *options
    with started(program, "-m", model, *options) as (url, _):
        yield url


@contextlib.contextmanager
def ollama(model):
    program = installed("JAXREF_OLLAMA", ".ollama", "ollama")
    settings = {"OLLAMA_HOST": f"{HOST}:PORT", "OLLAMA_NUM_PARALLEL": "3", "OLLAMA_CONTEXT_LENGTH": "1024"}
    with started(program, "serve", ready="/api/version", **settings) as (url, environment):
        recipe = Path(environment["HOME"]) / "Modelfile"
        recipe.write_text(f"FROM {model}\nPARAMETER num_thread 1\n")
        subprocess.run([program, "create", "smol", "-f", recipe], env=environment, check=True, capture_output=True)
        yield url


@contextlib.contextmanager
def llama_cpp_python(model):
    python = installed("JAXREF_LLAMA_CPP_PYTHON", ".llama-cpp-python", "python")
    options = "--host", HOST, "--port", "PORT", "--n_ctx", 1024, "--n_threads", 1, "--n_threads_batch", 1
    with started(python, "-m", "llama_cpp.server", "--model", model, *options, ready="/v1/models") as (url, _):
        yield url


@contextlib.contextmanager
def mlx_lm(model):
    with started(sys.executable, "-m", "mlx_lm", "server", "--model", model, "--host", HOST, "--port", "PORT") as found:
        yield found[0]


@contextlib.contextmanager
def transformers_serve(model):
    options = "--host", HOST, "--port", "PORT", "--device", "cpu", "--dtype", "bfloat16"
    with started(sys.executable, "-m", "transformers.cli.transformers", "serve", model, *options) as (url, _):
        yield url
