"""The files of a folder that belong to a corpus."""

import os
import re
from collections.abc import Iterator

from jaxref.errors import InputError
from jaxref.text.files import STANDARD_INPUT
from jaxref.text.formats import format_by_name

# What Windows leaves in folders. Other systems hide theirs behind a dot.
LITTER = ("thumbs.db", "desktop.ini", "__macosx")
PAPERS = re.compile(r"(readme|licen[cs]e|citation)(\.(md|txt|rst|cff))?|dataset_(infos?|dict)\.json", re.IGNORECASE)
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
    """The files of a folder that describe its records, and hold none. A folder of prose has no such files."""
    present = set(paths)

    def describes(path: str) -> bool:
        folder, name = os.path.split(path)
        saved = os.path.join(folder, "dataset_info.json") in present
        return bool(PAPERS.fullmatch(name) or (saved and BESIDE_DATASET_INFO.fullmatch(name)))

    papers = set(filter(describes, paths))
    data = present - papers
    return papers if data and (any(map(format_by_name, data)) or any(map(_is_card, papers))) else set()


def _is_card(path: str) -> bool:
    """A dataset's card on the hub opens with YAML."""
    try:
        with open(path, "rb") as file:
            return file.readline(8).strip() == b"---"
    except OSError:
        return False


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
