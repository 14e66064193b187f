"""The names of the protocols, apart from `windows` so that `--help` does not import NumPy."""

from enum import StrEnum

DEFAULT_WINDOW = 512


class Protocol(StrEnum):
    WINDOWS = "windows"
    LLAMA_CPP = "llama.cpp"
