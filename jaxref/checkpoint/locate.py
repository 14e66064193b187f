"""From what a user calls a model to its folder."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

from jaxref.checkpoint.files import LocalFile
from jaxref.checkpoint.folders import Folder, LocalFolder
from jaxref.errors import CheckpointError, InputError, UnsupportedError

ModelName = str | os.PathLike[str]

_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
HUB_ID = re.compile(rf"{_REPOSITORY}(?::(?P<file>.+))?", re.ASCII)
HUB_URL = re.compile(
    rf"(?:https?://(?:www\.)?)?(?:huggingface\.co|hf\.co)/{_REPOSITORY}"
    r"(?:/(?P<view>tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/(?P<file>[^?#]+))?|:(?P<tag>[^?#]+))?/?(?:[?#].*)?",
    re.ASCII,
)
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
FILE_SUFFIXES = (".gguf", ".safetensors", ".json", *PICKLE_SUFFIXES)
NOT_A_MODEL = re.compile(r"^\.|mmproj|^imatrix|imatrix\.gguf$")  # GGUFs that are kept beside one
DRAFT = re.compile(r"(mtp|dflash|eagle3|dspark)-")  # llama.cpp's lower-case names for draft models
PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)
STORED_TYPE = re.compile(r"[-._](UD-)?(I?Q\d\w*|B?F(16|32)|MXFP4\w*)(?=\.gguf$)", re.IGNORECASE)
TAG = re.compile(r"[\w.-]+", re.ASCII)
# JSON files that lie beside a config, and stand for their folder.
COMPANIONS = re.compile(
    r".*(tokenizer|generation_config|processor_config|\.index\.).*|(vocab|tekken|added_tokens|special_tokens_map)\.json"
)


@dataclass(frozen=True)
class Location:
    folder: Folder
    file: str | None = None  # the file that was named, if one was
    is_gguf: bool = False

    @property
    def config_name(self) -> str:
        named = self.file or ""
        return named if named.endswith(".json") and not COMPANIONS.fullmatch(named) else "config.json"


def locate(model: ModelName, *, headers_only: bool = False) -> Location:
    """A folder; a GGUF, config or shard; `owner/repo`, with `:file.gguf` or `:Q4_K_M`; or a hub URL.

    A local path wins.
    """
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise InputError(f"a model is a folder, a file or a hub id, not {model!r}")
    name = os.fsdecode(model)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return _in_folder(path)
    if os.path.lexists(path):
        return _checked(Location(LocalFolder(path.parent), path.name, _is_gguf(path)))

    remote = HUB_URL.fullmatch(name) or HUB_ID.fullmatch(name)
    mistyped_path = remote and remote.re is HUB_ID and not remote["file"] and name.endswith(FILE_SUFFIXES)
    if not isinstance(model, str) or not remote or mistyped_path:
        raise CheckpointError(f"{name} does not exist. A model is a folder, a file, or a hub id such as owner/repo")
    return _checked(_on_hub(remote, headers_only))


def at_revision(model: ModelName, revision: object) -> ModelName:
    """The name of a hub model's branch, tag or commit. A local model has none, and stays as it is."""
    if revision in (None, "", "main") or not isinstance(model, str) or os.path.lexists(os.path.expanduser(model)):
        return model
    if not (remote := HUB_ID.fullmatch(model)):
        raise InputError(f"a revision goes with a hub id such as owner/repo, not with {model}")
    if remote["file"] and not remote["file"].lower().endswith(FILE_SUFFIXES):
        raise InputError(f"with a revision, name the file in full, since only main has tags: not {model}")
    view, file = ("blob", f"/{quote(remote['file'])}") if remote["file"] else ("tree", "")
    return f"hf.co/{remote['repository']}/{view}/{quote(str(revision), safe='')}{file}"


def _on_hub(remote: re.Match[str], headers_only: bool) -> Location:
    from jaxref.checkpoint.hub import HubFolder, list_files  # slow to import, and local models do not need it

    parts = {key: unquote(part) if remote.re is HUB_URL else part for key, part in remote.groupdict("").items()}
    named = parts["file"] or parts.get("tag", "")
    if (
        not parts.get("view")
        and TAG.fullmatch(named)
        and named.strip(".")
        and not named.lower().endswith(FILE_SUFFIXES)
    ):
        named = _tagged(parts["repository"], named, list_files(parts["repository"]))
    path = PurePosixPath(named)
    if path.is_absolute() or ".." in (*path.parts, *parts.get("revision", "").split("/")):
        raise CheckpointError(f"{remote[0]} points outside its repository")
    subfolder, file = (path, "") if parts.get("view") == "tree" else (path.parent, path.name)
    revision = parts.get("revision") or None
    folder = HubFolder(parts["repository"], revision, subfolder=str(subfolder), headers_only=headers_only)
    return Location(folder, file or None, file.lower().endswith(".gguf"))


def _tagged(repository: str, tag: str, paths: list[str]) -> str:
    """The GGUF that has `tag` as a whole word of its path, in any case. Of several, llama.cpp would take the first."""
    names = {path: PurePosixPath(path).name.lower() for path in paths}
    models = _first_parts(
        path
        for path, name in names.items()
        if name.endswith(".gguf") and not NOT_A_MODEL.search(name) and not DRAFT.search(PurePosixPath(path).name)
    )
    found = list(filter(re.compile(rf"(^|[-./]){re.escape(tag)}[-./]", re.IGNORECASE).search, models))
    if len(found) == 1:
        return found[0]
    if not models:
        raise CheckpointError(f"{repository}:{tag} names a GGUF model, and none was found in {repository}")
    problem = "fits several GGUF models" if found else "fits no GGUF model"
    raise CheckpointError(f"{repository}:{tag} {problem}, so name one after the colon: {', '.join(found or models)}")


def _first_parts(ggufs: Iterable[str]) -> list[str]:
    """One file for each model, since the parts of a split file are one model."""
    return sorted({PART.sub("-part", name): name for name in sorted(ggufs, reverse=True)}.values())


def is_only_model(file: str, names: Iterable[str]) -> bool:
    """Whether a folder with these files holds no other GGUF model than this one, in whatever types."""
    models = (name for name in names if name.lower().endswith(".gguf") and not NOT_A_MODEL.search(name.lower()))
    return len({STORED_TYPE.sub("", PART.sub("", name)) for name in (file, *models)}) == 1


def _checked(location: Location) -> Location:
    file = location.file or ""
    if not location.is_gguf and file.endswith(PICKLE_SUFFIXES):
        raise UnsupportedError(f"{file} holds pickled weights, which can run code: convert them to safetensors")
    if file and not location.is_gguf and not file.endswith(FILE_SUFFIXES):
        raise CheckpointError(f"{file} is not a model: expected a GGUF file, a safetensors file or a config.json")
    return location


def _is_gguf(path: Path) -> bool:
    # Some tools keep a GGUF under its hash, with no suffix.
    file = LocalFile(path)
    return path.suffix.lower() == ".gguf" or file.read(0, min(4, file.size)).tobytes() == b"GGUF"


def _in_folder(path: Path) -> Location:
    try:
        names = sorted(os.listdir(path))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    ggufs = [name for name in names if name.lower().endswith(".gguf") and not NOT_A_MODEL.search(name)]
    if not ggufs or ("config.json" in names and any(".safetensors" in name for name in names)):
        return Location(LocalFolder(path))
    if len(_first_parts(ggufs)) > 1:
        raise CheckpointError(f"{path} holds several GGUF models, so name one: {', '.join(ggufs)}")
    return Location(LocalFolder(path), ggufs[0], is_gguf=True)
