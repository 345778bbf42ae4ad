"""The models on disk: downloads in the Hugging Face cache, and what looplm's own cache holds for any model.

Only those two caches are ever changed. It imports no torch.
"""

import os
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path

from huggingface_hub import CachedRepoInfo, HFCacheInfo, scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from looplm.checkpoint.locate import BUNDLED
from looplm.engine.stored import StoredFile, forget_folder, remembered_folders, stored_files
from looplm.util.errors import LooplmError


@dataclass(frozen=True)
class Entry:
    name: str  # an id, a folder, or the name of a stored file whose model is not known
    folders: list[Path]  # a download has one for each revision. A GGUF file counts as one.
    stored: list[StoredFile] = field(default_factory=list)
    download: HFCacheInfo | None = None  # the cache, as if it held this model alone

    @property
    def download_bytes(self) -> int:
        return self.download.size_on_disk if self.download else 0

    @property
    def total_bytes(self) -> int:
        return self.download_bytes + sum(file.size for file in self.stored)


def list_models() -> list[Entry]:
    files = stored_files()
    downloads = _downloads(files)
    downloaded = {folder for entry in downloads for folder in entry.folders}
    folders = [_folder_entry(folder, files) for folder in remembered_folders() if folder not in downloaded]
    entries = downloads + [entry for entry in folders if entry.stored]
    claimed = {file for entry in entries for file in entry.stored}
    entries += [Entry(file.path.name, [], [file]) for file in files if file not in claimed]
    return sorted(entries, key=lambda entry: entry.name.casefold())


def find_model(model: str) -> Entry:
    """By the name that `list_models` gives it, or by any path to its folder."""
    entries = {entry.name: entry for entry in list_models()}
    path = Path(os.path.expanduser(model))
    is_path = model not in BUNDLED and bool(model) and os.path.exists(path)
    if model in entries and not is_path:
        return entries[model]
    entry = _folder_entry(Path(os.path.realpath(path)), stored_files())
    if model and entry.stored:
        return entry
    if is_path or model in BUNDLED:
        raise LooplmError(f"nothing is stored for {model}, and its folder is never deleted")
    similar = get_close_matches(model, entries, n=1)
    hint = f"did you mean {similar[0]}?" if similar else "`looplm models list` shows what is"
    raise LooplmError(f"{model!r:.200} is not on disk; {hint}")


def remove_model(entry: Entry, only_copies: bool = False) -> int:
    """Returns the bytes that this frees."""
    files = [file for file in entry.stored if file.is_weights_copy or not only_copies]
    freed = sum(file.size for file in files)
    try:
        for file in files:
            file.path.unlink(missing_ok=True)
        if not only_copies:
            for folder in entry.folders:
                forget_folder(folder)
            if entry.download:
                freed += _remove_download(entry.download)
    except OSError as error:
        raise LooplmError(f"cannot remove {error.filename}: {error.strerror}") from error
    return freed


def _remove_download(cache: HFCacheInfo) -> int:
    (repo,) = cache.repos
    deletion = cache.delete_revisions(*(revision.commit_hash for revision in repo.revisions))
    replace(deletion, repos=frozenset([repo.repo_path])).execute()  # even if no revision is whole
    if os.path.lexists(repo.repo_path):  # the client only logs a failure
        raise LooplmError(f"cannot remove all of {repo.repo_path}")
    return deletion.expected_freed_size + cache.incomplete_size_on_disk


def _downloads(files: list[StoredFile]) -> list[Entry]:
    try:
        cache = scan_cache_dir()
    except CacheNotFound:
        return []
    except (OSError, ValueError) as error:
        raise LooplmError(f"cannot read the Hugging Face cache: {error}") from error
    return [_download_entry(repo, cache, files) for repo in cache.repos if repo.repo_type == "model"]


def _download_entry(repo: CachedRepoInfo, cache: HFCacheInfo, files: list[StoredFile]) -> Entry:
    """The client deletes a revision from whichever model has it, and a fork has the same ones. So it sees only one."""
    incomplete = frozenset(file for file in cache.incomplete_files if file.file_path.is_relative_to(repo.repo_path))
    size = repo.size_on_disk + sum(file.size_on_disk for file in incomplete)
    alone = replace(cache, repos=frozenset([repo]), incomplete_files=incomplete, size_on_disk=size)
    folders = [revision.snapshot_path.resolve() for revision in repo.revisions]
    downloaded = [file.file_path for revision in repo.revisions for file in revision.files]
    folders += [path.resolve() for path in downloaded if path.suffix.lower() == ".gguf"]
    return Entry(repo.repo_id, folders, [file for file in files if any(map(file.is_made_from, folders))], alone)


def _folder_entry(folder: Path, files: list[StoredFile]) -> Entry:
    name = next((name for name, own in BUNDLED.items() if own.resolve() == folder), str(folder))
    return Entry(name, [folder], [file for file in files if file.is_made_from(folder)])
