"""Which GGUF file a MODEL argument names, if any: a file, or one in a folder or a Hugging Face repo.

Where there are several, a tag chooses, as in llama.cpp: OWNER/NAME:Q8_0. It may also be a file's name.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

lazy from huggingface_hub import HfApi, HfFileSystem, constants
lazy from huggingface_hub.file_download import repo_folder_name

from looplm.checkpoint.gguf.header import MAGIC, Part
from looplm.checkpoint.locate import BUNDLED, HUB_ID, asking_hub, cached_file, download, is_hub_id
from looplm.util.atomic import Snapshot
from looplm.util.errors import LooplmError
from looplm.util.files import reading

_USUAL_TAGS = ("Q4_K_M", "Q8_0")  # without a tag, the first of these that is there
_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_TYPE = re.compile(r"(?<![^-._])(I?Q\d\w*|TQ\d_\d|BF16|FP?16|FP?32|MXFP4\w*)(?![^-.])", re.IGNORECASE)


class OnDisk(NamedTuple):
    files: Snapshot
    names: list[str]  # of the parts

    @property
    def path(self) -> Path:
        return self.files.folder / self.names[0]

    def parts(self) -> list[Part]:
        return [Part(str(self.files.folder / name), partial(self._open, name)) for name in self.names]

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        path = self.files.path(name)
        with self.files.unchanged(name), reading(path), path.open("rb") as file:
            yield file


class OnHub(NamedTuple):
    repo: str
    names: list[str]

    def cached(self) -> OnDisk | None:
        paths = [path for name in self.names if (path := cached_file(self.repo, name))]
        return _on_disk(paths[0]) if len(paths) == len(self.names) else None

    def download(self) -> OnDisk:
        folders = [download(self.repo, [name]) for name in self.names]
        return _on_disk(folders[0] / PurePosixPath(self.names[0]).name)

    def parts(self) -> list[Part]:
        """Only what is read of them is fetched."""
        return [Part(f"{self.repo}/{name}", partial(self._open, name)) for name in self.names]

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        with asking_hub(self.repo), HfFileSystem(skip_instance_cache=True).open(f"{self.repo}/{name}") as file:
            try:
                yield file
            except ValueError as error:
                raise LooplmError(f"cannot read {self.repo}/{name}: {error}") from error


def by_format[Name, T](model: Name, from_gguf: Callable[[OnDisk | OnHub], T], from_folder: Callable[[Name], T]) -> T:
    """Calls the one that fits the model. Without a tag, safetensors in the same place come first.

    Listing a repo's files costs a request. So one that shows no sign of GGUF is listed only once it fails as a folder.
    """
    found = _find(model)
    if not found:
        try:
            return from_folder(model)
        except LooplmError:
            found = _on_hub(model, None) if is_hub_id(model) and not _suggests_gguf(model) else None
            if not found:
                raise
    return from_gguf(found)


def _find(model: object) -> OnDisk | OnHub | None:
    if not isinstance(model, str | os.PathLike) or model in ("", *BUNDLED):
        return None
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return _in_folder(path, None)
    if os.path.exists(path):
        return _on_disk(path) if _is_gguf(path.name) or _starts_as_gguf(path) else None
    place, _, tag = str(model).rpartition(":")
    if place and tag and os.path.isdir(os.path.expanduser(place)):
        return _in_folder(Path(os.path.expanduser(place)), tag)
    if tag and HUB_ID.fullmatch(place):
        return _on_hub(place, tag)
    if _is_gguf(path.name):
        raise LooplmError(f"no such file: {path} (one on Hugging Face is written owner/name:FILE.gguf)")
    return _on_hub(model, None) if is_hub_id(model) and _suggests_gguf(model) else None


def _suggests_gguf(repo: str) -> bool:
    return "gguf" in repo.lower() or bool(_cached_names(repo))


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _starts_as_gguf(path: Path) -> bool:
    """Ollama's files are named by their hash."""
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    return False


def _on_disk(path: Path) -> OnDisk:
    files = Snapshot(path.parent)
    names = _part_names(path.name)
    _require_parts(str(path), names, [name for name in names if files.has(name)])
    return OnDisk(files, names)


def _in_folder(folder: Path, tag: str | None) -> OnDisk | None:
    name = _choose(str(folder), [path.name for path in folder.glob("*")], tag)
    return _on_disk(folder / name) if name else None


def _on_hub(repo: str, tag: str | None) -> OnHub | None:
    if not tag and (cached_file(repo, "model.safetensors") or cached_file(repo, "model.safetensors.index.json")):
        return None
    try:
        with asking_hub(repo):
            # `list_repo_files` would try again for half a minute, where there is no network.
            files = HfApi().model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT).siblings
        listed = [file.rfilename for file in files or ()]
    except LooplmError:
        listed = _cached_names(repo)
        if tag and not _tagged(listed, tag):
            raise
    name = _choose(repo, listed, tag)
    if not name:
        return None
    _require_parts(f"{repo}/{name}", _part_names(name), listed)
    return OnHub(repo, _part_names(name))


def _cached_names(repo: str) -> list[str]:
    with suppress(OSError, ValueError):  # an unreadable cache, or no valid id
        snapshots = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model")).glob("snapshots/*")
        names = {path.relative_to(each).as_posix() for each in snapshots for path in each.rglob("*.gguf")}
        return [name for name in names if cached_file(repo, name)]
    return []


def _choose(place: str, listed: list[str], tag: str | None) -> str | None:
    """The name of a model's file, or of its first part."""
    models = sorted({_part_names(name)[0] for name in listed if _names_a_model(name)})
    if not tag and (not models or any(name.endswith(".safetensors") for name in listed)):
        return None
    if not models:
        raise LooplmError(f"{place} has no GGUF file, so there is no {tag!r:.60} to choose")
    if not tag and len(models) == 1:
        return models[0]
    matches = [_tagged(models, each) for each in ([tag] if tag else _USUAL_TAGS)]
    found = next(filter(None, matches), [])
    if len(found) == 1:
        return found[0]
    choices = _tags(found or models)
    cause = f"has no {tag!r:.60}" if tag and not found else "has several GGUF files"
    raise LooplmError(f"{place} {cause}; write {place}:{choices[0]}, or choose from {', '.join(choices):.600}")


def _names_a_model(path: str) -> bool:
    name = PurePosixPath(path).name.lower()
    is_image_encoder = "mmproj" in name
    is_statistics = "imatrix" in name and not _TYPE.search(name)  # a model that was quantised with them has a type
    return _is_gguf(name) and not (is_image_encoder or is_statistics or name.startswith("._"))  # macOS leaves ._NAME


def _tagged(names: list[str], tag: str) -> list[str]:
    """Those whose whole name is the tag; or else whose name ends in it; or else has it, as NAME-Q4_0-imat.gguf does."""
    word = re.escape(_stem(tag))
    for pattern in (rf"^{word}$", rf"(?<![^-._/]){word}$", rf"(?<![^-._/]){word}[-.]"):
        if found := [name for name in names if re.search(pattern, _stem(name), re.IGNORECASE)]:
            return found
    return []


def _tags(names: list[str]) -> list[str]:
    """Their types, if those tell them apart."""
    types = [found[0] for name in names if (found := _TYPE.search(_stem(name)))]
    return types if len({each.upper() for each in types}) == len(names) else names


def _stem(name: str) -> str:
    split = _SPLIT.fullmatch(name)
    if split:
        return split["stem"]
    return name[: -len(".gguf")] if _is_gguf(name) else name


def _part_names(name: str) -> list[str]:
    """Of all parts, given any."""
    split = _SPLIT.fullmatch(name)
    if not split:
        return [name]
    count = int(split["count"])
    return [f"{split['stem']}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)] or [name]


def _require_parts(model: str, names: list[str], present: list[str]) -> None:
    missing = [name for name in names if name not in present]
    if missing and len(names) > 1:
        raise LooplmError(f"{model} is split into {len(names)} files, and {missing[0]} is missing")
