"""Reads a dump from npz, safetensors, JSON Lines, or any of llama.cpp's three files."""

import contextlib
import itertools
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxref.checkpoint.files import LocalFile
from jaxref.checkpoint.gguf_file import read_header
from jaxref.checkpoint.safetensors_file import read_extents
from jaxref.checkpoint.source import FileSource
from jaxref.diagnosis.dumps.array_names import FORWARD, by_role, reaches_the_head
from jaxref.diagnosis.dumps.batches import SETTINGS, as_dumps, with_settings
from jaxref.diagnosis.dumps.drafts import is_of_a_drafter
from jaxref.diagnosis.dumps.dump import Dump, GradientDump, as_dump
from jaxref.diagnosis.dumps.json_lines import holds_rollouts, read_rollouts
from jaxref.diagnosis.dumps.padding import Padding
from jaxref.diagnosis.dumps.values import Values
from jaxref.diagnosis.precisions import F32_UNIT
from jaxref.errors import InputError, JaxrefError, UnsupportedError
from jaxref.evaluation.base_file import MAGIC, BaseReader, is_base_file
from jaxref.spec import Spec

MOST_WINDOWS = 16  # of a base file. The limits are set for one sequence, and each more is a chance of a false alarm
LARGEST_DUMP = 16 << 30
TOKENS_SUFFIX = "-tokens.bin"


def dump_paths(name: str | os.PathLike[str]) -> tuple[Path, Path | None]:
    """The dump, and if it is a bare array of llama.cpp's, the file of its tokens. Either of those names the pair."""
    path = Path(os.path.expanduser(name))
    if path.name.endswith(TOKENS_SUFFIX):
        path = path.with_name(path.name.removesuffix(TOKENS_SUFFIX) + ".bin")
    tokens = path.parent / (path.stem + TOKENS_SUFFIX)
    return path, tokens if path.suffix == ".bin" and tokens.exists() else None


def read_dumps(
    names: Sequence[str], spec: Spec, bos: Callable[[], int | None], settings: Mapping[str, Any]
) -> tuple[Iterable[Dump], GradientDump | None]:
    """The sequences of all the files, in order."""
    if len(names) == 1:
        return read_dump(names[0], spec, bos, settings)
    dumps = list[Dump]()
    for name in dict.fromkeys(str(dump_paths(name)[0]) for name in names):
        try:
            own, gradients = read_dump(name, spec, bos, settings)
        except InputError as error:
            raise InputError(str(error) if name in str(error) else f"{name}: {error}") from None
        if gradients or is_base_file(name):
            raise InputError(
                f"{name} holds {'gradients' if gradients else 'the windows of a base file'}: check it alone"
            )
        dumps += [
            replace(dump, notes=(*dump.notes, f"Sequence {at} is in {name}."))
            for at, dump in enumerate(own, len(dumps))
        ]
    return dumps, None


def read_dump(
    name: str | os.PathLike[str], spec: Spec, bos: Callable[[], int | None], settings: Mapping[str, Any]
) -> tuple[Iterable[Dump], GradientDump | None]:
    """The file's sequences, and its gradients. `bos` gives what llama-perplexity puts first in each window, if any."""
    path, tokens = dump_paths(name)
    file, greedy = LocalFile(path), settings.get("greedy_from") is not None
    head = file.read(0, min(file.size, 9)).tobytes()
    if tokens:  # llama.cpp's bare arrays can begin with any bytes
        return as_dumps(spec, _bare(LocalFile(tokens), "<i4"), logits=_bare(file, "<f4"), **settings), None
    if head.startswith(MAGIC):
        if any(each is not None for each in settings.values()):
            raise InputError(f"{path} is a base file of llama-perplexity, which chooses no tokens: state no sampling")
        return _from_base_file(BaseReader(str(path)), spec, bos()), None
    if head.startswith(b"PK"):
        arrays = _from_npz(path, spec, greedy=greedy)
    elif head.startswith(b"GGUF"):
        source = FileSource(read_header(file)[1])
        arrays = by_role(path, spec, source.tensors, source.read, greedy=greedy)
        if "logits" not in arrays or not (time := arrays["tokens"].size) or arrays["logits"].size % time:
            raise InputError(f"{path} is damaged: its logits are not a whole row for each token")
        arrays |= {"tokens": arrays["tokens"].ravel(), "logits": arrays["logits"].reshape(time, -1)}
    elif head[8:] == b"{":
        source = FileSource(read_extents(file))
        arrays = by_role(path, spec, source.tensors, source.read, greedy=greedy)
    elif holds_rollouts(str(path)):
        return read_rollouts(str(path), spec, settings), None
    else:
        raise InputError(
            f"{path} is not a dump. Give an npz or safetensors file with tokens and logits; rollouts in JSON Lines; "
            f"a file of llama-results; a base file of llama-perplexity; "
            f"or llama-debug's .bin, with its {TOKENS_SUFFIX} beside it"
        )
    arrays = with_settings(arrays, settings)
    grads = arrays.pop("grads", None)
    if grads and "images" in arrays:
        raise UnsupportedError(f"{path} has gradients and images, which are not judged together: see jaxref.grads")
    mask = arrays.pop("mask", None) if grads else None
    if arrays.keys() & {*FORWARD, *SETTINGS, "log_probs", "top_ids"}:
        dumps = as_dumps(spec, **arrays)
    else:
        dumps = []
        if "positions" in arrays:
            Padding.of(arrays.get("attention_mask"), arrays["tokens"].size).rows_named_by(arrays["positions"], 0)
    if not grads:
        return dumps, None
    # Beside logits, fewer `position_ids` than tokens name the rows of the logits.
    ids = arrays.get("position_ids")
    ids = None if dumps and ids is not None and np.size(ids) < arrays["tokens"].size else ids
    return dumps, GradientDump.of(arrays["tokens"], grads, mask, arrays.get("attention_mask"), ids)


def names_in(name: str) -> list[str]:
    """Of the arrays in an npz or safetensors file, none of which is read. Any other file has none."""
    path, tokens = dump_paths(name)
    file = LocalFile(path)
    head = b"" if tokens else file.read(0, min(file.size, 9)).tobytes()
    if head.startswith(b"PK"):
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:  # `read_dump` will say so
            return [member.removesuffix(".npy") for member in archive.namelist()]
    is_safetensors = head[8:] == b"{" and not head.startswith((b"PK", MAGIC, b"GGUF"))
    return list(FileSource(read_extents(file)).tensors) if is_safetensors else []


def holds_drafts(name: str) -> bool:
    return any(is_of_a_drafter(each.rpartition("/")[2]) for each in names_in(name))


def inner_arrays(name: str, spec: Callable[[], Spec]) -> dict[str, Any] | None:
    """Those of a file that has only layers and sites. Of any other file, no array is read."""
    if not (names := names_in(name)) or reaches_the_head(names):
        return None
    if (file := LocalFile(path := dump_paths(name)[0])).read(0, 2).tobytes() == b"PK":
        return _from_npz(path, spec(), greedy=False)
    source = FileSource(read_extents(file))
    return by_role(path, spec(), source.tensors, source.read, greedy=False)


def _from_npz(path: Path, spec: Spec, *, greedy: bool) -> dict[str, Any]:
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
            if (size := sum(member.file_size for member in archive.zip.infolist())) > LARGEST_DUMP:
                advice = "dump fewer positions"
                raise InputError(f"{path} unpacks to {size} bytes, and the limit is {LARGEST_DUMP}: {advice}")
            return by_role(path, spec, archive.files, archive.__getitem__, greedy=greedy)
    except JaxrefError:
        raise
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read as an npz file: {error}") from None


def _bare(file: LocalFile, dtype: str) -> np.ndarray:
    if file.size % 4:
        raise InputError(f"{file.name} is cut short: its {file.size} bytes are not a whole number of 32-bit values")
    return file.read(0, file.size).view(dtype)


def _from_base_file(reader: BaseReader, spec: Spec, bos: int | None) -> Iterator[Dump]:
    shape = reader.geometry
    skipped = (
        f"Only {MOST_WINDOWS} of the file's {shape.windows} windows were judged. "
        f"Run llama-perplexity with --chunks {MOST_WINDOWS} or fewer."
    )
    for number, window in enumerate(itertools.islice(reader.windows(bos), MOST_WINDOWS)):
        decoded, scale, codes = reader.rows(number, shape.window // 2, shape.window - 1 - shape.window // 2)
        dump = as_dump(spec, window.tokens[:-1], Values(decoded, F32_UNIT, True, scale, codes > 0))
        which = [f"This is the report on window {number + 1} of the file's {shape.windows}."] * (shape.windows > 1)
        yield replace(dump, notes=(*dump.notes, *which), unjudged=(skipped,) * (shape.windows > MOST_WINDOWS))
