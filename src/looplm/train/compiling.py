"""What makes the plain model fast in training, applied from outside."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from looplm.model.block import Block
from looplm.model.mixers import Attention
from looplm.model.mlp import Dense
from looplm.model.network import Network
from looplm.model.packed_memory import PackedMemory
from looplm.model.rows import Rows
from looplm.model.skipping import SkippingMemory
from looplm.ops.devices import can_compile


class CompileError(Exception):
    """`torch.compile` failed for a reason of this machine's, such as its compiler or a full disk."""


def gains_from_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


@contextmanager
def explaining_failure() -> Iterator[None]:
    try:
        yield
    except (torch._dynamo.exc.TorchDynamoException, OSError) as error:
        cause = " ".join(str(getattr(error, "inner_exception", error)).split())[:300]
        raise CompileError(f"torch.compile failed (TORCHINDUCTOR_CACHE_DIR moves its cache): {cause}") from error


def missing_tools(device: torch.device) -> str | None:
    """What to tell the user, if this machine cannot compile for the device."""
    if can_compile(device):
        return None
    needs = "a C++ compiler" if device.type == "cpu" else "a CUDA card, Triton, a C compiler"
    return f"torch.compile needs {needs} and Python's headers, and this machine lacks one of them"


def compilable(block: Block) -> bool:
    """Experts take shapes that depend on the data, and DeltaNet's time is in products already."""
    return type(block) is Block and isinstance(block.mixer, Attention) and isinstance(block.mlp, Dense)


def compile_blocks(network: Network, deepest: int = 1) -> None:
    """Compile each kind of block once, for every visit at every depth up to `deepest`. Eval mode stays eager."""
    for block in network.modules():
        if isinstance(block, Block) and compilable(block):
            block.forward = functools.partial(_forward, block, deepest)  # type: ignore[method-assign]


def uncompile_blocks(network: Network) -> None:
    for block in network.modules():
        if isinstance(block, Block):
            vars(block).pop("forward", None)


@functools.cache
def _compiled() -> Callable[[Block, Tensor, Rows], Tensor]:
    torch._dynamo.config.recompile_limit = 64  # stages change shapes, and truncation runs loops without gradients
    return torch.compile(Block.forward, dynamic=False)


@functools.cache
def _compiled_for_any_length() -> Callable[[Block, Tensor, Rows], Tensor]:
    """For the tokens that are left in a loop. Once their number has changed, one graph serves every number."""
    return torch.compile(lambda block, x, rows: Block.forward(block, x, rows))


def _forward(block: Block, deepest: int, x: Tensor, rows: Rows) -> Tensor:
    if not block.training or not isinstance(rows.memory, PackedMemory):
        return Block.forward(block, x, rows)
    assert isinstance(block.mixer, Attention)
    if block.mixer.rotary is not None:  # or the first block would be a graph of its own
        block.mixer.rotary.waves(rows)
    # Every visit looks like the first to the compiler, so that all share one graph.
    memory: Any = rows.memory.visits[rows.visit]
    as_first = replace(rows, memory=memory, visit=0, loop_limit=max(deepest, rows.loop_limit))
    forward = _compiled_for_any_length() if isinstance(rows.memory, SkippingMemory) else _compiled()
    return forward(block, x.float(), as_first)
