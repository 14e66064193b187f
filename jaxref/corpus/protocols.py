"""The choices that flags offer, apart from the code behind them so that `--help` does not import NumPy."""

from enum import StrEnum

DEFAULT_WINDOW = 512


class Protocol(StrEnum):
    WINDOWS = "windows"
    LLAMA_CPP = "llama.cpp"


class Format(StrEnum):
    AUTO = "auto"
    TEXT = "text"
    IDS = "ids"
    JSON = "json"
    CSV = "csv"
    UNQUOTED = "unquoted"
    PARQUET = "parquet"
    ARROW = "arrow"


class Dtype(StrEnum):
    FLOAT64 = "float64"
    FLOAT32 = "float32"
