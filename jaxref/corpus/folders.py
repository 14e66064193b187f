"""The files of a folder that belong to a corpus."""

import os
import re
from collections.abc import Iterator

from jaxref.corpus.compressed import without_compression
from jaxref.corpus.files import STANDARD_INPUT
from jaxref.corpus.formats import format_by_name
from jaxref.errors import InputError

# What Windows leaves in folders. Other systems hide theirs behind a dot.
LITTER = ("thumbs.db", "desktop.ini", "__macosx")
PAPERS = re.compile(
    r"(readme|licen[cs]e|citation|copying|notice|changelog|authors|requirements|(check|md5|sha\d*)sums?)"
    r"(\.(md|txt|rst|cff|bib))?|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)
SCRIPTS = (".py", ".pyc", ".ipynb", ".sh", ".bat", ".ps1")
CHECKSUM = re.compile(rb"[0-9a-f]{32,128}( [ *]\S.*)?|(MD5|SHA\d+) ?\(.+\) ?= [0-9a-f]{32,}", re.IGNORECASE)
BESIDE_DATASET_INFO = re.compile(r"state\.json|cache-.*\.arrow")  # what the `datasets` library keeps for itself


def files_of(path: str, seen: set[str]) -> list[str]:
    """The path itself, or all the files below it. The folders in `seen` are left out."""
    if path == STANDARD_INPUT:
        return [path]
    path = os.path.expanduser(path)
    try:
        os.stat(path)
        found = list(_walk(path, set(seen))) if os.path.isdir(path) else [path]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not found:
        raise InputError(f"{path} holds no files to read")
    return found


def papers_among(paths: list[str]) -> set[str]:
    """The files of a folder that come with its data, and hold none. Refuses a file that may be either."""
    present = set(paths)

    def describes(path: str) -> bool:
        folder, name = os.path.split(path)
        saved = os.path.join(folder, "dataset_info.json") in present
        return bool(PAPERS.fullmatch(name) or (saved and BESIDE_DATASET_INFO.fullmatch(name)))

    def ending(*suffixes: str) -> set[str]:
        return {path for path in paths if without_compression(path.lower()).endswith(suffixes)}

    checksums = {path for path in paths if not format_by_name(path) and CHECKSUM.fullmatch(_first_line(path))}
    papers, scripts = set(filter(describes, paths)), ending(*SCRIPTS)
    data = present - papers - scripts - checksums
    records = set(filter(format_by_name, data)) | (data & ending(".npy"))
    has_card = any(_first_line(path) == b"---" for path in papers)  # a dataset's card on the hub opens with YAML
    is_dataset = bool(records or (data and has_card))
    if records:
        doubtful = data - records - ending(".txt")
    else:
        doubtful = scripts if data & ending(".txt") and not is_dataset else set()
    if doubtful:
        raise InputError(
            f"{min(doubtful)} may not be part of its folder's data: name the files to read, "
            "or give --format text to read them all as prose"
        )
    return present - data if is_dataset else checksums if checksums != present else set()


def _first_line(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(1024).strip()
    except OSError:
        return b""


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    """In the order of their names, following links, each folder once."""
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    for name in sorted(os.listdir(folder)):
        if name.startswith(".") or name.lower() in LITTER:
            continue
        path = os.path.join(folder, name)
        os.stat(path)  # a broken link is an error, not a document less
        if os.path.isdir(path):
            yield from _walk(path, seen)
        elif os.path.isfile(path):
            yield path
