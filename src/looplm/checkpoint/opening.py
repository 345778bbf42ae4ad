"""Opens whatever a user gives as a model."""

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from looplm.checkpoint.folder import folder_source
from looplm.checkpoint.gguf.finding import by_format
from looplm.checkpoint.gguf.source import gguf_source
from looplm.checkpoint.memory import memory_source
from looplm.checkpoint.source import ModelSource
from looplm.util.atomic import FilesChangedError

if TYPE_CHECKING:
    from looplm.checkpoint.model import Model

type ModelLike = str | os.PathLike[str] | Model

_PAUSES = (0.01, 0.05, 0.25)  # seconds before each further try


def open_source(model: ModelLike, **options: Any) -> ModelSource:
    """A folder, a GGUF file, a Hugging Face id, "demo" or a loaded model. For `options`, see `with_options`."""
    return read_source(model, lambda source: source, **options)


def read_source[T](model: ModelLike, use: Callable[[ModelSource], T], **options: Any) -> T:
    """Opens the model and calls `use`. If a save lands meanwhile, as in a run that is training, it starts again."""

    def attempt() -> T:
        return use(_source(model).with_options(**options))

    for pause in _PAUSES:
        try:
            return attempt()
        except FilesChangedError:
            time.sleep(pause)
    return attempt()


def _source(model: ModelLike) -> ModelSource:
    if isinstance(model, nn.Module):
        return memory_source(model)
    return by_format(model, gguf_source, folder_source)
