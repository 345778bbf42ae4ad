"""Opens the second model that a user gives as `drafter`, and refuses an unfit one before any weight is read."""

import os
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from looplm.checkpoint.drafters import is_block_drafter, open_block_drafter
from looplm.checkpoint.folder import OWN_DRAFTER
from looplm.checkpoint.opening import ModelLike, open_source
from looplm.checkpoint.source import ModelSource, Origin
from looplm.engine import SecondModel, check_drafter
from looplm.model.block_drafter import BlockDrafter
from looplm.model.network import Network
from looplm.util.errors import LooplmError, LooplmWarning

type DrafterLike = ModelLike | Literal[False] | None

_MOST_RENAMED = 0.01  # of a vocabulary: models that share one give its spare ids special tokens of their own
_SMALLEST_IN_INT4 = 300_000_000  # parameters; a smaller drafter loses more right guesses by it than it gains time


class OpenDrafter(NamedTuple):
    model: SecondModel  # without weights yet
    read: Callable[[str], Tensor]
    origin: Origin | None
    is_resized: bool = False  # whether its vocabulary was padded or cut to the target's

    def bits(self, target_bits: int) -> int:
        """A drafter changes no output, so it is quantised, unless the target runs in float32."""
        if target_bits == 32:
            return 32
        return 8 if sum(parameter.numel() for parameter in self.model.parameters()) < _SMALLEST_IN_INT4 else 4


def open_drafter(drafter: DrafterLike, target: ModelSource) -> OpenDrafter | None:
    """None stands for the drafter in the model's own folder, if there is one, and False for none at all."""
    if drafter is False:
        return None
    if drafter is not None:
        return _opened(drafter, target)
    if not target.origin or not (target.folder / OWN_DRAFTER).is_dir():
        return None
    try:
        return _opened(target.folder / OWN_DRAFTER, target)
    except LooplmError as error:  # it was not asked for, and costs only speed
        warnings.warn(f"the model's own drafter is not used, since {error}", LooplmWarning, stacklevel=1)
        return None


def _opened(drafter: ModelLike, target: ModelSource) -> OpenDrafter:
    if not isinstance(drafter, str | os.PathLike | nn.Module):
        raise LooplmError(f"drafter must be a folder, a Hugging Face id or a model, not {drafter!r:.40}")
    name = "given" if isinstance(drafter, nn.Module) else drafter
    if not isinstance(drafter, nn.Module) and is_block_drafter(drafter):
        stored = open_block_drafter(drafter, target.spec)
        opened = OpenDrafter(BlockDrafter(stored.spec), stored.read, stored.origin)
    else:
        source = open_source(drafter)
        if mismatch := _vocabulary_mismatch(source, target):
            raise LooplmError(f"the drafter {name} has another vocabulary than the model: {mismatch}")
        opened = _with_vocab_size(source, target.spec.vocab_size)
    try:
        check_drafter(opened.model, target.spec)
    except LooplmError as error:
        raise LooplmError(f"the drafter {name} cannot be used: {error}") from None
    return opened


def _vocabulary_mismatch(drafter: ModelSource, target: ModelSource) -> str | None:
    if not drafter.tokenizer or not target.tokenizer:
        sizes = drafter.spec.vocab_size, target.spec.vocab_size
        return None if sizes[0] == sizes[1] else "it has {} tokens, and the model has {}".format(*sizes)
    own = drafter.tokenizer.backend.get_vocab()
    wanted = target.tokenizer.backend.get_vocab()
    differing = sum(own.get(token) != index for token, index in wanted.items())
    if differing <= _MOST_RENAMED * len(wanted):
        return None
    return f"{differing} of the model's {len(wanted)} tokens are missing from it, or have other ids"


def _with_vocab_size(source: ModelSource, size: int) -> OpenDrafter:
    """Models of one family pad their vocabulary to different sizes."""

    def read(name: str) -> Tensor:
        value = source.read(name)
        if name == "head.gain":
            return F.pad(value, (0, size - len(value)))
        return F.pad(value, (0, 0, 0, size - len(value))) if name in ("embedding", "head.weight") else value

    network = Network(source.spec.model_copy(update={"vocab_size": size})).eval()
    is_resized = size != source.spec.vocab_size
    return OpenDrafter(network, read if is_resized else source.read, source.origin, is_resized)
