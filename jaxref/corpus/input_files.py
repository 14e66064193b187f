"""The files that a command reads, so that it can refuse to write over one."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxref.boundary.writing import FileName, require_apart
from jaxref.checkpoint.files import LocalFile, read_json
from jaxref.checkpoint.folders import LocalFolder
from jaxref.checkpoint.gguf_file import PART_NAME
from jaxref.checkpoint.locate import HUB_ID, HUB_URL, Location, ModelName, locate
from jaxref.checkpoint.safetensors_file import INDEX, SINGLE
from jaxref.corpus.files import STANDARD_INPUT
from jaxref.errors import JaxrefError
from jaxref.loading.peft_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from jaxref.loading.skill import FILE_NAME as SKILL_FILE
from jaxref.loading.tokenizer_files import COMPANIONS


def protect_inputs(
    outputs: Iterable[FileName],
    model: ModelName | None,
    *,
    tokenizer: ModelName | None = None,
    skill: Path | None = None,
    adapter: ModelName | None = None,
    texts: Iterable[FileName] = (),
    others: Iterable[FileName] = (),
) -> None:
    """Refuses outputs that would replace an input, or each other. No weight is read, and nothing is fetched."""
    if not (outputs := list(outputs)):
        return
    inputs: list[FileName] = [*(() if model is None else _model_files(model)), *others]
    for other in filter(None, [tokenizer, adapter]):
        inputs += _model_files(other)
    if skill is not None:
        inputs.append(skill / SKILL_FILE if os.path.isdir(os.path.expanduser(skill)) else skill)
    named = list(texts)
    inputs += [text for text in named if text != STANDARD_INPUT]
    require_apart(outputs, inputs, sys.stdin if STANDARD_INPUT in named else None)


def _model_files(model: ModelName) -> Iterator[Path]:
    """Also those that it lacks: a new `model.safetensors` beside shards would be read in their place."""
    name = os.fsdecode(model) if isinstance(model, os.PathLike) else model
    if isinstance(name, str) and not os.path.lexists(os.path.expanduser(name)):
        if remote := HUB_URL.fullmatch(name) or HUB_ID.fullmatch(name):
            from huggingface_hub import constants  # slow to import, and local models do not need it

            yield Path(constants.HF_HUB_CACHE) / "--".join(["models", *remote["repository"].split("/")])
        return
    location = locate(model)
    assert isinstance(location.folder, LocalFolder)
    yield from (location.folder.path / file for file in _names_in(location.folder.path, location))


def _names_in(folder: Path, location: Location) -> Iterator[str]:
    named = location.file or ""
    yield from filter(None, [named])
    if location.is_gguf:
        if part := PART_NAME.fullmatch(named):
            yield from (f"{part[1]}-{number + 1:05}-of-{part[3]}.gguf" for number in range(int(part[3])))
        return
    yield from ("config.json", SINGLE, INDEX, ADAPTER_CONFIG, ADAPTER_WEIGHTS, *COMPANIONS)
    for index in (INDEX, named) if named.endswith(".index.json") else (INDEX,):
        with contextlib.suppress(JaxrefError):  # opening the model reports a damaged index
            shard_of = read_json(LocalFile(folder / index)).get("weight_map")
            if isinstance(shard_of, dict):
                yield from {shard for shard in shard_of.values() if isinstance(shard, str) and "\0" not in shard}
