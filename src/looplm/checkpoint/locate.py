"""Finds the folder that a MODEL argument names."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from looplm.errors import LooplmError

DEMO = Path(__file__).parent.parent / "demo"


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
    from huggingface_hub import hf_hub_download, snapshot_download  # slow to import, and a folder does not need it

    try:
        if len(patterns) == 1:  # a snapshot would show a progress bar even when the file is cached
            return Path(hf_hub_download(model, patterns[0])).parent
        return Path(snapshot_download(model, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except Exception as error:  # the client passes on its HTTP library's errors as well as its own
        cause = " ".join(str(error).split())[:300]
        raise LooplmError(f"{model} is not a folder, and Hugging Face did not give it: {cause}") from error
