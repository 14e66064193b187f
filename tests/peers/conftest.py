"""Fixtures for the tests that hold jaxref to other programs."""

import os
from pathlib import Path

import pytest

from tests.peers import smollm2, to_gguf
from tests.peers.llama_cpp import LlamaCpp

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def llama_cpp(tmp_path_factory):
    install = Path(os.environ.get("JAXREF_LLAMA_CPP") or ROOT / ".llama.cpp")
    if not (install / "bin" / "llama-tokenize").exists():
        pytest.fail(f"no llama.cpp in {install}: run `make test-peers`, or set JAXREF_LLAMA_CPP to its install prefix")
    return LlamaCpp(install, tmp_path_factory.mktemp("llama_cpp"))


@pytest.fixture(scope="session")
def llama_cpp_source():
    source = Path(os.environ.get("JAXREF_LLAMA_CPP_SOURCE") or ROOT / ".llama.cpp-source")
    if not (source / "convert_hf_to_gguf.py").exists():
        pytest.fail(f"no converter in {source}: run `make test-peers`, or set JAXREF_LLAMA_CPP_SOURCE to a checkout")
    return source


@pytest.fixture(scope="session")
def smollm2_gguf(llama_cpp):
    """A function from a type's name ("F16", "Q8_0", "Q4_K_M") to SmolLM2's GGUF file, kept under build/peers."""

    def built(type_name):
        path = ROOT / "build" / "peers" / f"smollm2-{type_name}.gguf"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # A run that is interrupted must not leave half a file under the name that later runs trust.
            unfinished = path.with_suffix(f".{os.getpid()}.part")
            if type_name in to_gguf.FLOAT_TYPES:
                smollm2.write_gguf(unfinished, type_name)
            else:
                llama_cpp.quantize(built("F16"), unfinished, type_name)
            unfinished.replace(path)
        return path

    return built
