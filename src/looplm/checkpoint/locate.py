"""Finds the folder that a MODEL argument names."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

lazy from huggingface_hub import hf_hub_download, snapshot_download
lazy from huggingface_hub.utils import tqdm

from looplm.util.errors import LooplmError

DEMO = Path(__file__).parent.parent / "demo"
_QUIET_SECONDS = 3


def locate(model: str | os.PathLike[str], patterns: Sequence[str]) -> Path:
    """`demo`, a folder, or a Hugging Face id, of which the files that match `patterns` are downloaded."""
    if model == "demo":
        return DEMO
    if not isinstance(model, str | os.PathLike) or model == "":
        raise LooplmError(f"a model is a folder, a Hugging Face id or 'demo', not {model!r:.60}")
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise LooplmError(f"{path} is a file; give the checkpoint's folder")
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        raise LooplmError(f"no such folder: {path} (a model is a folder, a Hugging Face id like owner/name, or 'demo')")
    try:
        return _download(model, list(patterns))
    except Exception as error:  # the client passes on its HTTP library's errors as well as its own
        cause = " ".join(str(error).split())[:300]
        raise LooplmError(f"{model} is not a folder, and Hugging Face did not give it: {cause}") from error


def _download(model: str, patterns: list[str]) -> Path:
    class OnlyIfSlow(tqdm):
        """A snapshot shows its bars even when every file is cached."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": _QUIET_SECONDS})

        def display(self, *arguments: Any, **options: Any) -> Any:
            return self.format_dict["elapsed"] >= _QUIET_SECONDS and super().display(*arguments, **options)

    if len(patterns) == 1:
        return Path(hf_hub_download(model, patterns[0])).parent
    return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=OnlyIfSlow))
