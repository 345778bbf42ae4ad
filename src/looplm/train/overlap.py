"""Refuses an --out among the data, where the same command would not find the same data a second time."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from looplm.data import Sources
from looplm.data.source_settings import split_settings
from looplm.data.sources import Files, open_sources
from looplm.util.errors import LooplmError


def refuse_out_among(sources: Sources, out: Path, run_files: Iterable[str]) -> None:
    """`run_files` are names of what the run will write. A run below a data folder is fine: data leaves runs out."""
    written = [Path(os.path.realpath(out), name) for name in run_files]
    for source in sources if isinstance(sources, list | tuple | Mapping) else [sources]:
        if not isinstance(source, str | os.PathLike):  # `looplm.data` refuses it
            continue
        path = Path(os.path.expanduser(split_settings(os.fspath(source))[0]))
        if os.path.isdir(path) and os.path.isdir(out):
            if path.samefile(out) or _has_data_in(path, out):
                raise LooplmError(f"--out {out} holds data of {source}; give the run a folder of its own")
        elif not os.path.lexists(path) and any(file.full_match(os.path.realpath(path)) for file in written):
            raise LooplmError(f"{source} would match the files that the run writes in {out}; choose another --out")


def _has_data_in(folder: Path, out: Path) -> bool:
    """Whether some of the folder's files would be left out, once `out` is a run's."""
    (files,), _ = open_sources(folder)
    assert isinstance(files, Files)
    subfolders = {parent for path in files.paths for parent in path.parents if parent.is_relative_to(folder)}
    return any(subfolder.samefile(out) for subfolder in subfolders)
