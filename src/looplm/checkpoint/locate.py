"""Finds the folder that a MODEL argument names."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeGuard

lazy from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
lazy from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
lazy from huggingface_hub.utils.tqdm import tqdm

from looplm.util.errors import LooplmError
from looplm.util.hub import limit_timeouts
from looplm.util.progress import showing_progress

DEMO = Path(__file__).parent.parent / "demo"
BUNDLED = {"demo": DEMO, "demo-sudoku": DEMO.with_name("demo-sudoku")}
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_HUB_ANSWERS = {
    401: "Hugging Face has no such model, or refuses access to it (401); if it is private, run `hf auth login`",
    403: "Hugging Face refuses access to it (403); accept its terms there, and run `hf auth login`",
    404: "Hugging Face has no such model, or the model has no config.json (404)",
}


class NotOnHubError(LooplmError):
    """The hub was reached, and has no such file."""


def locate(model: str | os.PathLike[str], patterns: Sequence[str]) -> Path:
    """A bundled model, a folder, or a Hugging Face id, of which the files that match `patterns` are downloaded."""
    if isinstance(model, str) and model in BUNDLED:
        return BUNDLED[model]
    if not isinstance(model, str | os.PathLike) or model == "":
        raise LooplmError(f"a model is a folder, a GGUF file, a Hugging Face id or 'demo', not {model!r:.60}")
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise LooplmError(f"{path} is a file, and not a GGUF file; give the checkpoint's folder")
    similar = _similar_checkpoint(path)
    hint = f"; did you mean {similar}?" if similar else ""
    if not isinstance(model, str) or not HUB_ID.fullmatch(model):
        usage = " (a model is a folder, a GGUF file, a Hugging Face id like owner/name, or 'demo')"
        raise LooplmError(f"no such folder: {path}{hint or usage}")
    if _is_slip(model):
        raise LooplmError(f"no such folder: {path}{hint} To use the Hugging Face id, first run `hf download {model}`")
    return download(model, patterns)


def is_hub_id(model: object) -> TypeGuard[str]:
    """Whether `locate` would ask the hub."""
    if not isinstance(model, str) or not HUB_ID.fullmatch(model):
        return False
    return not os.path.exists(model) and not _is_slip(model)


def _is_slip(model: str) -> bool:
    """Whether an id is more likely a mistyped path, which must not fetch a stranger's model of that name."""
    return bool(_similar_checkpoint(Path(model))) and not cached_file(model, "config.json")


def download(model: str, patterns: Sequence[str]) -> Path:
    """The folder that holds the files. A single pattern is a file's name."""
    with asking_hub(model):
        return _download(model, list(patterns))


@contextmanager
def asking_hub(model: str) -> Iterator[None]:
    limit_timeouts()
    try:
        yield
    except LooplmError:
        raise
    except Exception as error:  # the client passes on its HTTP library's errors as well as its own
        kind = NotOnHubError if _status(error) == 404 else LooplmError
        raise kind(f"{model} is not a folder, and {_explain(error)}") from error


def _similar_checkpoint(path: Path) -> str | None:
    """A checkpoint beside the missing folder, with nearly its name."""
    if not os.path.isdir(path.parent):
        return None
    names = [config.parent.name for config in path.parent.glob("*/config.json")]
    return next((str(path.parent / name) for name in get_close_matches(path.name, names, n=1)), None)


def cached_file(model: str, name: str) -> Path | None:
    try:
        path = try_to_load_from_cache(model, name)
    except OSError, ValueError:  # an unreadable cache, or no valid id
        return None
    return Path(path) if isinstance(path, str) else None


def _explain(error: BaseException) -> str:
    if any(isinstance(cause, OfflineModeIsEnabled) for cause in _causes(error)):
        return "is not in the Hugging Face cache, while HF_HUB_OFFLINE is set"
    if status := _status(error):
        return _HUB_ANSWERS.get(status, f"Hugging Face answered with status {status}; try again later")
    return f"Hugging Face did not give it: {' '.join(str(error).split()):.300}"


def _status(error: BaseException) -> int | None:
    """The client reports most of the hub's answers as a lost connection, with the answer as the cause."""
    return next((cause.response.status_code for cause in _causes(error) if isinstance(cause, HfHubHTTPError)), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _download(model: str, patterns: list[str]) -> Path:
    counters = []

    class Counter(tqdm):
        """The client's own bars are several, and show even when every file is cached."""

        monitor_interval = 0  # or tqdm would start a thread that never ends

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})
            if options.get("unit") == "B":  # a snapshot counts both what is received and what is written
                counters.append(self)

        def display(self, *_: Any, **__: Any) -> None:
            pass

    def measure() -> tuple[float, float]:
        total = max((counter.total or 0 for counter in counters), default=0)
        received = max((counter.n for counter in counters), default=0)
        return min(received, total), total

    with showing_progress(f"Downloading {model}", measure, is_download=True):
        if len(patterns) == 1:
            return Path(hf_hub_download(model, patterns[0], tqdm_class=Counter)).parent
        return Path(snapshot_download(model, allow_patterns=patterns, tqdm_class=Counter))
