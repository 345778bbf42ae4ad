"""Writing a command's output: never over what a user has, and never half of it."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from looplm.util.errors import LooplmError


def require_unused(out: Path, folder: bool) -> None:
    if os.path.lexists(out) and not (folder and out.is_dir() and not any(out.iterdir())):
        raise LooplmError(f"{out} exists already, and is never overwritten; choose another --out")


@contextmanager
def creating(out: Path, folder: bool) -> Iterator[Path]:
    """A path to fill, which becomes `out` once it is whole. `out` must be new, or an empty folder."""
    try:
        require_unused(out, folder)
        target = out.resolve()
        partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.mkdir()
        try:
            yield partial if folder else partial / target.name
            require_unused(out, folder)
            if folder and not target.exists():
                partial.rename(target)
            else:  # an existing folder stays, since it may be someone's working directory
                for file in list(partial.iterdir()):
                    file.rename(target / file.name if folder else target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise LooplmError(f"cannot write {out}: {getattr(error, 'strerror', None) or error}") from error
