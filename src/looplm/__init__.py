"""looplm: a toolkit for looped (recurrent-depth) transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from looplm.errors import LooplmError, LooplmWarning

if TYPE_CHECKING:
    from looplm.checkpoint.model import Model, build, load
    from looplm.llm import LLM
    from looplm.results import Result
    from looplm.spec import PRESETS, ModelSpec

__all__ = ["LLM", "PRESETS", "LooplmError", "LooplmWarning", "Model", "ModelSpec", "Result", "build", "load"]

# Imported on first use, so that `looplm --help` does not wait for torch.
_HOMES = {
    "LLM": "llm",
    "Model": "checkpoint.model",
    "ModelSpec": "spec",
    "PRESETS": "spec",
    "Result": "results",
    "build": "checkpoint.model",
    "load": "checkpoint.model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'looplm' has no attribute {name!r}")
    return getattr(import_module(f"looplm.{_HOMES[name]}"), name)
